"""Makes a whole program faster: one stage for each hot spot, under one run that has the budget and the verdict."""

"""Plans: graphs of stages, each of which is an ordinary run, under one run that gives the verdict."""

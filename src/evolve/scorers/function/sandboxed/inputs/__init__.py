"""Makes and selects the inputs on which a candidate is compared with the original."""

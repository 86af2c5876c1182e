"""The optimiser: algebraic laws, constant folding, CSE and dead-code elimination."""

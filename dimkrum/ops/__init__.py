"""The primitives that rules are made of. Each takes a `Matrix` and runs on the best back end for it."""

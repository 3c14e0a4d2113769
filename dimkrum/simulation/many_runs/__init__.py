"""Many runs: grids of them, their order, and the processes that do them."""

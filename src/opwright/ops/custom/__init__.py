"""Hand-written kernels in place of compiled ones, under autograd and inside traced graphs."""

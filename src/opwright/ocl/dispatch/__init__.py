"""Routing each of PyTorch's operators to the compiler's table, a user's kernel or the host."""

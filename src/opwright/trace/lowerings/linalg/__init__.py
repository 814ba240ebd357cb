"""Products, matrices and pairwise distances."""

"""Adding steps to graphs: traced arithmetic, and calls of other graphs."""

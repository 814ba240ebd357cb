"""Ready-made operators, each written with `@op`."""

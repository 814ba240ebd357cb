"""Reading and writing at indices that are themselves data."""

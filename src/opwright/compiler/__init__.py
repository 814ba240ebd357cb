"""A program and a target in, something to call out."""

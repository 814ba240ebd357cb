"""Gradient graphs: derived, written by hand, or with their activations recomputed."""

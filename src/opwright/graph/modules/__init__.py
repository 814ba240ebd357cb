"""Graphs whose variables have names, and the modules that build them."""

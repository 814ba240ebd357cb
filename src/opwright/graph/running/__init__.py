"""Compiling a finished program for a device, and running it. Nothing here adds to a graph."""

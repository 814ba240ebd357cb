"""Finding the Python state that a body reads, so that a change in it is noticed."""

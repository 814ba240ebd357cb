"""`opwright selftest`: a session hands the jobs of two tables, one at a time, to a worker in another process."""

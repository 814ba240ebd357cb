"""What every back end needs while a program runs: launch plans, the disk cache and the counters."""

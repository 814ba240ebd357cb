"""The kernel IR: what the planner makes, the scheduler rewrites and the code generator lowers."""

"""Running a recurrence: one sweep over its steps also does the work before and after it that each step can do."""

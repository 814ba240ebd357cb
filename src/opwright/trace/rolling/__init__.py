"""Loop rerolling: a long Python loop in a body becomes one loop over time, of which a single step is lowered.

In the order in which they run:

- `tape` holds the calls that a body makes. A call that is like an earlier one is noted, and not lowered.
- `appends` and `writes` turn `out = cat([out, y])` and `out[t] = y` at each step into one join after the loop.
- `periods` guesses where the tape repeats, from hashes.
- `repetitions` proves that it does, by comparing every call, operand and number.
- `progressions` and `staircases` give the formulas that those numbers are compared with.
- `rewriting` makes each repetition one call. The search then starts again, for the loops around them.
- `replay` lowers what is left. A step gets a symbolic position, whose guards must hold at every step.
"""

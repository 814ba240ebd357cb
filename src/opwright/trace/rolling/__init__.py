"""Loop rerolling: a long Python loop in a body becomes one loop over time, of which a single step is lowered.

tape        the calls that a body makes. A call that is like an earlier one is noted, and not lowered.
writes      `out[t] = y` at each step becomes one `stack`, and `out[t - 1]` the value that was written
periods     where the tape may repeat: a guess, from hashes
repetitions that it does repeat: an exact comparison of every call, operand and number
rewriting   each repetition becomes one call, and the search starts again for the loops around it
replay      what is left is lowered, each step with a symbolic position, whose guards must hold at every step
"""

"""One lock for everything that builds IR or code. Warm calls never take it."""

import os
import threading

COMPILING = threading.RLock()

# A child forked in the middle of a compile would otherwise inherit a lock that nobody will release.
os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)

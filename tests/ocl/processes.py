"""Running a script in a process of its own, for what is decided once or could end the process."""

import os
import subprocess
import sys
import textwrap


def run_script(source, **environment):
    """Its standard output, once it has exited cleanly."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout

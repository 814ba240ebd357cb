"""Marks that skip what a host lacks, and the settings that tests need on each."""

import os
import sys

import pytest

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's shell, file modes, links, pipes or limits")
needs_windows = pytest.mark.skipif(sys.platform != "win32", reason="about Windows' access lists and open files")

_LOOPBACK = {"darwin": "lo0", "linux": "lo"}.get(sys.platform)
GLOO_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": _LOOPBACK} if _LOOPBACK else {}

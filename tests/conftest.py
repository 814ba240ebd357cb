import os
import tempfile

import pytest
import torch

# Set before any kernel is compiled, and inherited by the processes that tests start.
_CACHE = tempfile.TemporaryDirectory(prefix="opwright-tests-")
os.environ["OPWRIGHT_CACHE_DIR"] = _CACHE.name
os.environ.pop("OPWRIGHT_EAGER", None)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)

import pytest
import torch


@pytest.fixture(autouse=True)
def _no_fallbacks(monkeypatch):
    """A test that means to use the host says so."""
    monkeypatch.setenv("OPWRIGHT_FALLBACK", "error")
    torch.ocl.reset_fallbacks()

"""Declaring the operators that stand for communication in PyTorch's graphs."""

from collections.abc import Callable
from typing import Any

import torch

Rule = Callable[..., Any]


def define_operator(name: str, schema: str, run: Rule, fake: Rule, setup_context: Rule, backward: Rule) -> None:
    """It becomes `torch.ops.opwright_distributed.<name>`."""
    qualified = f"opwright_distributed::{name}"
    torch.library.define(qualified, schema)
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    torch.library.register_autograd(qualified, backward, setup_context=setup_context)
    # The other ranks wait for this one's part, so the call must stay in the graph even where its result is unused.
    torch.fx.has_side_effect(getattr(torch.ops.opwright_distributed, name).default)

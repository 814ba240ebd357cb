"""`opwright tune`."""

import contextlib
from argparse import Namespace

import torch

from opwright import config
from opwright.cli.errors import UsageError
from opwright.cli.loading import load
from opwright.cli.rehearsal import Rehearsal
from opwright.cli.tensors import random_tensors
from opwright.compiler.tuning.requests import Search, searching
from opwright.ops import eager
from opwright.ops.reports.columns import aligned, format_time
from opwright.trace.trees import tensors_of


def command(options: Namespace) -> str:
    """Search for faster schedules of an op on this machine, and keep them."""
    if eager.is_requested():
        raise UsageError("OPWRIGHT_EAGER is set, so there would be no kernels to tune. Unset it.")
    named, rows = load(options.op), [["", "kernels", "tried", "left", "refused", "default", "tuned", "speed-up"]]
    with named.reporting_errors(options.settings):
        tensors = random_tensors(options.shape, options.dtype, options.device)
        args, kwargs = named.arguments(tensors, options.settings, "Each --shape makes one tensor")
        op = named.op._with_empty_caches()
        with Rehearsal(op, args, kwargs) as rehearsal, searching(search := Search(options.seconds / 3, again=True)):
            with torch.no_grad():
                op(*args, **kwargs)
            rehearsal.restore()
            titles = ["inference"] * len(search.outcomes)
            results = [result for result in tensors_of(op(*args, **kwargs)) if result.requires_grad]
            titles += ["forward"] * (len(search.outcomes) - len(titles))
            if results:
                search.seconds *= 1 if "forward" in titles else 2
                upstream = [torch.randn(r.shape, dtype=r.dtype).to(r.device) for r in results]
                with contextlib.suppress(NotImplementedError):  # the op declares that it has no gradient
                    torch.autograd.backward(results, upstream)
            titles += ["backward"] * (len(search.outcomes) - len(titles))
    if not titles:
        raise UsageError(f"{named.name} runs no kernels for these shapes, so there is nothing to tune.")
    for title, outcome in zip(titles, search.outcomes, strict=True):
        counts = outcome.kernels, outcome.tried, outcome.untried, outcome.refused
        times = outcome.seconds_before, outcome.seconds_after
        title = "forward" if "forward" not in titles and title == "inference" else title
        rows.append([title, *map(str, counts), *map(format_time, times), f"{times[0] / times[1]:.2f}x"])
    advice = " Give more --seconds to try those that are left." * any(outcome.untried for outcome in search.outcomes)
    return f"{named.name} on {options.device}\n\n{aligned(rows)}\n\nThe winners are in {config.tuning_file()}.{advice}"

"""`opwright bench`."""

import contextlib
import functools
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from opwright.cli.errors import UsageError
from opwright.cli.loading import load
from opwright.cli.rehearsal import Rehearsal
from opwright.cli.tensors import dtype_name, random_tensors
from opwright.cli.timing import Contender, median_seconds, with_backward
from opwright.ops import eager
from opwright.ops.reports.columns import aligned, format_bytes, format_time


@dataclass(frozen=True)
class _Figures:
    seconds: float
    compile_seconds: float
    peak_bytes: int


def command(options: Namespace) -> str:
    """Time an op beside the same code in PyTorch."""
    if eager.is_requested():
        raise UsageError("OPWRIGHT_EAGER is set, so there would be no kernels to time. Unset it.")
    named = load(options.op)
    with named.reporting_errors(options.settings), contextlib.ExitStack() as stack:
        tensors = random_tensors(options.shape, options.dtype, options.device)
        args, kwargs = named.arguments(tensors, options.settings, "Each --shape makes one tensor")
        rehearsal = stack.enter_context(Rehearsal(named.op, args, kwargs))
        contenders = [
            Contender("Opwright", functools.partial(named.op, *args, **kwargs)),
            # Forced, so that the ops which the body calls run in PyTorch too.
            Contender("eager", functools.partial(eager.run_eagerly, named.op._body, args, kwargs), eager.forced),
        ]
        if options.compile:
            compiled = torch.compile(named.op.reference)
            contenders.append(Contender("torch.compile", functools.partial(compiled, *args, **kwargs)))
        wait = functools.partial(torch.get_device_module(options.device).synchronize, options.device)
        contenders = [
            replace(c, call=rehearsal.repeatable(c.call), wait=wait, prepare=rehearsal.restore) for c in contenders
        ]
        with torch.no_grad():
            results = {"forward": _measured(contenders, options)}
        leaves = [tensor for tensor in tensors if tensor.requires_grad]
        start = time.perf_counter()
        if leaves and (training := with_backward(contenders, leaves)):
            wait()
            first_call = time.perf_counter() - start
            results["forward + backward"] = _measured(training, options, first_call)

    inputs = ", ".join(f"{dtype_name(tensor.dtype)}{list(tensor.shape)}" for tensor in tensors)
    threads = torch.get_num_threads()
    rows = [["", "Opwright", *(cell for rival in contenders[1:] for cell in (rival.name, "speed-up"))]]
    notes = []
    for title, figures in results.items():
        pairs = list(zip(contenders, figures, strict=True))
        compiling = (f"{c.name} {f.compile_seconds:.2f} s" for c, f in pairs if c.name != "eager")
        notes.append(f"compile time, {title}: {', '.join(compiling)}")
        notes.append(f"peak memory, {title}: {', '.join(f'{c.name} {format_bytes(f.peak_bytes)}' for c, f in pairs)}")
        ours, *rivals = (each.seconds for each in figures)
        rows.append(
            [title, format_time(ours), *(cell for t in rivals for cell in (format_time(t), f"{t / ours:.2f}x"))]
        )
    heading = (
        f"{named.name}({inputs}) on {options.device}, {threads} thread{'s' * (threads != 1)}, "
        f"median of {options.rounds} round{'s' * (options.rounds != 1)}"
    )
    return "\n".join([heading, *sorted(notes, key=lambda note: note.startswith("peak")), "", aligned(rows)])


def _measured(contenders: Sequence[Contender], options: Namespace, already: float = 0.0) -> list[_Figures]:
    """Compile time is what a first call takes beyond a later one. The op's own may have been timed `already`."""
    firsts = [already if already and not n else contender.seconds(1) for n, contender in enumerate(contenders)]
    medians = median_seconds(contenders, options.rounds)
    return [
        _Figures(median, max(0.0, first - median), contender.peak_bytes(options.device))
        for contender, first, median in zip(contenders, firsts, medians, strict=True)
    ]

"""`opwright explain`."""

from argparse import Namespace

from opwright.cli.loading import load
from opwright.cli.tensors import unallocated_tensors


def command(options: Namespace) -> str:
    """Print the kernels that an op compiles to, forward and backward."""
    named = load(options.op)
    with named.reporting_errors(options.settings):
        tensors = unallocated_tensors(options.shape, options.dtype, options.device)
        args, kwargs = named.arguments(tensors, options.settings, "Each --shape makes one tensor")
        if options.source:
            return named.op.source(*args, target=options.source, **kwargs)
        return named.op.explain(*args, **kwargs)

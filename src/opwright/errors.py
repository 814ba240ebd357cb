"""The errors that Opwright itself raises. Bad shapes and dtypes raise the types that PyTorch raises."""

FREED_STORAGE = "an op was given a tensor whose storage has been freed or shrunk. Restore it first."


class OpwrightError(Exception):
    """Base class of Opwright's own errors."""


class TraceError(OpwrightError):
    """An op's body does something that cannot be compiled."""


class CheckError(OpwrightError):
    """`check` found a value or a gradient that differs from the reference."""

"""Judging a result by an exact one, and by how far PyTorch's own is from that."""

import torch

from opwright.errors import CheckError

# An element may be off by this many times PyTorch's own error, plus this many epsilons of itself, plus some of
# the typical element, which allows for cancellation.
_EAGER_ERRORS, _OWN_EPSILONS, _TYPICAL_EPSILONS = 4, 8, 16


def require_close(subject: str, ours: torch.Tensor, exact: torch.Tensor, usual: torch.Tensor | None) -> None:
    """`usual` is PyTorch's result at the same dtype, if it has one."""
    usual = exact.to(ours.dtype) if usual is None else usual
    if (ours.shape, ours.dtype) != (usual.shape, usual.dtype):
        raise CheckError(
            f"{subject} is {ours.dtype}{list(ours.shape)}, but PyTorch gives {usual.dtype}{list(usual.shape)}"
        )
    if ours.is_complex():  # the last index is then 0 for a real part, and 1 for an imaginary one
        ours, exact, usual = (torch.view_as_real(tensor.resolve_conj()) for tensor in (ours, exact, usual))
    # Overflow, casts and near-ties depend on the dtype, so PyTorch's answer at that dtype is right too.
    excess = _excess(ours, exact, usual) if ours.is_floating_point() else ((ours != exact) & (ours != usual)).double()
    if wrong := int(excess.count_nonzero()):
        worst = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape)) if excess.ndim else ()
        raise CheckError(
            f"{subject} is wrong in {wrong} of {excess.numel()} elements. The worst is at index {list(worst)}: "
            f"got {ours[worst].item()!r}, where the float64 reference gives {exact[worst].item()!r} "
            f"and PyTorch gives {usual[worst].item()!r}."
        )


def _excess(ours: torch.Tensor, exact: torch.Tensor, usual: torch.Tensor) -> torch.Tensor:
    """By how many tolerances each element is off, or zero where it is within one."""
    info = torch.finfo(ours.dtype)
    rounded, (ours, exact, usual) = exact.to(ours.dtype).double(), (t.double() for t in (ours, exact, usual))
    finite = exact.nan_to_num(0, 0, 0).abs()
    errors = (usual - exact).abs().nan_to_num(0, 0, 0)
    # The bulk sets the scale, so that a few huge elements cannot hide errors in all the others.
    typical = _typical(finite)
    # PyTorch's worst error counts up to a point: beyond it, it is a flipped comparison and not rounding.
    scales = (finite + typical).clamp(min=info.tiny)
    worst = (errors / scales).max().clamp(max=max(info.eps, 1e-4)) if errors.numel() else 0
    tolerance = info.eps * (_OWN_EPSILONS * finite + _TYPICAL_EPSILONS * typical) + info.tiny * info.eps
    if info.bits == 64:  # the reference is then no more exact than we are
        tolerance = tolerance * 64 + 1e-13
    tolerance = tolerance + _EAGER_ERRORS * errors.clamp(min=2 * _typical(errors)).maximum(worst * scales)
    if finite.numel() and finite.max() <= max(errors.max().item(), 1e-12):  # it all cancels, and only noise is left
        tolerance = tolerance + _EAGER_ERRORS * errors.max() + 64 * torch.finfo(torch.float32).eps

    def distance(reference: torch.Tensor) -> torch.Tensor:
        same = (ours == reference) | (ours.isnan() & reference.isnan())
        return ((ours - reference).abs() / tolerance).nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)

    nearest = distance(exact).minimum(distance(usual)).minimum(distance(rounded))
    return nearest.masked_fill(nearest <= 1, 0)


def _typical(magnitudes: torch.Tensor) -> float:
    nonzero = magnitudes[magnitudes > 0]
    return nonzero.kthvalue((2 * len(nonzero) + 2) // 3).values.item() if len(nonzero) else 0.0

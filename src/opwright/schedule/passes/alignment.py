"""Offsets that are always a multiple of some length."""

from collections import defaultdict

from opwright.ir.index import ZERO, Index, Least, Quotient, Size, index, product, total
from opwright.ir.node import Node
from opwright.ir.sizes import Sizes


def exact_quotient(offset: Index, length: int, sizes: Sizes) -> Index | None:
    """`offset / length`, with the same strides along its axes. None unless that is whole for any value of them."""
    factors: dict[tuple[Node, ...], Index] = defaultdict(lambda: ZERO)
    for atoms, coefficient in offset.terms:
        varying = tuple(atom for atom in atoms if not is_of_sizes(atom))
        factors[varying] += product(index(atom) for atom in atoms if is_of_sizes(atom)) * coefficient
    if not all(sizes.equal(factor % length, 0) for factor in factors.values()):
        return None
    return total(product(map(index, atoms)) * (factor // length) for atoms, factor in factors.items())


def is_of_sizes(node: Node) -> bool:
    """Whether it is known when the kernel is bound, unlike a loop's counter."""
    is_arithmetic = isinstance(node, Index | Quotient | Least)
    return type(node) is Size or (is_arithmetic and not node.axes and all(map(is_of_sizes, node.children)))

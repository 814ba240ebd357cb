"""Converting the linear layers of a whole model."""

from collections import defaultdict

from torch import Tensor, nn

from opwright.sparse.layer import StaticSparseLinear
from opwright.sparse.pruning import BlockSize, block_shape, check_density

# These treat a child's weight as a dense tensor, and never call the child.
_READ_DENSE_WEIGHTS = tuple(
    getattr(nn, name) for name in ("MultiheadAttention", "LinearCrossEntropyLoss") if hasattr(nn, name)
)


def sparsify(model: nn.Module, block_size: BlockSize, density: float) -> list[str]:
    """Replaces the model's `nn.Linear` layers with pruned `StaticSparseLinear` ones, and returns their names.

    A layer stays dense if the block does not divide it, if it is a subclass or its weight is computed, or if a module
    that stays dense needs its weight. Shared layers, weights and biases stay shared.
    """
    block = block_shape(block_size)
    check_density(density)
    if isinstance(model, nn.Linear):
        raise TypeError(
            "sparsify cannot replace the model itself. Use StaticSparseLinear.from_linear(linear, block_size, density)."
        )
    replacements: dict[nn.Module, StaticSparseLinear] = {}
    values: dict[Tensor, nn.Parameter] = {}
    for linear in _convertible(model, block):
        layer = replacements[linear] = StaticSparseLinear.from_linear(linear, block, density)
        layer.values, layer.bias = values.setdefault(linear.weight, layer.values), linear.bias
    # Only now does the model change, so an error above leaves it whole.
    places = [(name, module) for name, module in model.named_modules(remove_duplicate=False) if module in replacements]
    for name, module in places:
        model.set_submodule(name, replacements[module])
    return [name for name, _ in places]


def _convertible(model: nn.Module, block: tuple[int, int]) -> list[nn.Linear]:
    owners: dict[Tensor, set[nn.Module]] = defaultdict(set)
    needed_dense: set[nn.Module] = set()
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners[parameter].add(module)
        if isinstance(module, _READ_DENSE_WEIGHTS):
            needed_dense.update(module.children())
    candidates = [module for module in model.modules() if type(module) is nn.Linear and _fits(module, block)]
    allowed = set(candidates) - needed_dense
    return [linear for linear in candidates if owners[linear.weight] <= allowed]


def _fits(linear: nn.Linear, block: tuple[int, int]) -> bool:
    """`torch.nn.utils.prune` and its like keep the class, but compute the weight or the bias from other parameters."""
    is_plain = isinstance(linear.weight, nn.Parameter) and isinstance(linear.bias, nn.Parameter | None)
    return is_plain and linear.weight.shape[0] % block[0] == 0 and linear.weight.shape[1] % block[1] == 0

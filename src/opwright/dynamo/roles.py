"""Which nodes of a graph go into kernels, and how they may be fused."""

import math
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Graph, Node

from opwright.backends.selection import has_back_end, why_not
from opwright.dynamo import nodes
from opwright.dynamo.draws import operator_of
from opwright.dynamo.inlining import RUN
from opwright.dynamo.nodes import SymbolicLayout, aten, is_alias, is_part, name_of, results_of, value_of
from opwright.dynamo.recipe import Recipe, carried, fused_for
from opwright.dynamo.torch_internals import example_of
from opwright.errors import TraceError
from opwright.ops.kernel_pair import REPLACED
from opwright.ops.tensor_kinds import draw_seed
from opwright.trace.aten import is_lowered

_PRODUCTS = frozenset("mm addmm bmm baddbmm addbmm mv addmv _int_mm _trilinear _cdist_forward _cdist_backward".split())
_SELECTIONS = frozenset("sort topk kthvalue median nanmedian mode".split())
_UNTAGGED_POINTWISE = frozenset("_to_copy convert_element_type copy native_dropout native_dropout_backward".split())
_UNINITIALISED = frozenset("empty empty_like empty_strided empty_permuted new_empty new_empty_strided".split())


class Role(Enum):
    PYTORCH = auto()  # also the graph's inputs and output, and arithmetic on sizes
    VIEW = auto()
    POINTWISE = auto()
    FUSABLE = auto()  # reductions, gathers, windows and the rest
    PRODUCT = auto()  # it reads its operands many times over
    UPDATE = auto()  # the final value of an input that the function changed in place


def roles_of(graph: Graph) -> tuple[dict[Node, Role], dict[Node, str]]:
    """With the reason for each operator that is left to PyTorch."""
    roles: dict[Node, Role] = {}
    reasons = {}
    symbols = set(nodes.symbol_nodes(graph))
    for node in graph.nodes:
        if node.op != "call_function" or nodes.is_number(node) or node.target is draw_seed:
            roles[node] = Role.PYTORCH
        elif is_part(node):
            roles[node] = roles[node.all_input_nodes[0]]
        elif reason := _refusal(node, roles, symbols):
            roles[node], reasons[node] = Role.PYTORCH, reason
        else:
            roles[node] = _role(node)
    return roles, reasons


def is_compiled(node: Node) -> bool:
    """Whether an operator that updates nothing would go into a kernel."""
    return _refusal(node, {}, set(nodes.symbol_nodes(node.graph))) is None


def is_product(node: Node) -> bool:
    name = name_of(node)
    if name == "bmm" and any(1 in nodes.shape_of(x)[1:] for x in node.all_input_nodes):
        return False  # thin products, as `einsum` and decoding make them, are better fused with their operands
    return name in _PRODUCTS or "convolution" in name or "attention" in name


def is_pointwise(node: Node) -> bool:
    return nodes.has_tag(node, torch.Tag.pointwise) or name_of(node) in _UNTAGGED_POINTWISE


def _role(node: Node) -> Role:
    if node.target is aten.copy_.default:
        return Role.UPDATE
    if is_alias(node):
        return Role.VIEW
    return Role.PRODUCT if is_product(node) else Role.POINTWISE if is_pointwise(node) else Role.FUSABLE


def _refusal(node: Node, roles: dict[Node, Role], symbols: set[Any]) -> str | None:
    is_update = node.target is aten.copy_.default
    if not (is_update or node.target is RUN or is_lowered(operator_of(node.target))):
        return "it is not in the operator table"
    if name_of(node) in _UNINITIALISED or node.target is aten.view.dtype:
        return "it computes nothing"
    results = results_of(node)
    tensors, integers, floats = nodes.by_kind(node.all_input_nodes)
    if len(tensors) + len(integers) + len(floats) < len(node.all_input_nodes) or not results:
        return "it works on more than tensors and numbers"
    if not all(map(_is_plain, [*tensors, *results])) or not (results == [node] or all(map(is_part, results))):
        return "it works on more than dense tensors"
    sizes = [size for x in [*tensors, *results] for size in (*value_of(x).shape, *value_of(x).stride())]
    if None in map(example_of, [*sizes, *map(value_of, integers + floats)]):
        return "its sizes depend on data"
    if is_alias(node) and not is_update:
        return None
    device = value_of(results[0]).device
    if not has_back_end(device):
        return f"there is no back end for {device.type}{why_not(device)}"
    if (node.target, device.type) in REPLACED:
        return "a kernel is registered for it"
    if any(value_of(x).device != device and (value_of(x).ndim or not value_of(x).is_cpu) for x in tensors + results):
        return "it spans two devices"
    if is_update:
        return _update_refusal(node, roles)
    if not all(_can_allocate(result, symbols) for result in results):
        return "its result has a layout that only PyTorch can give it"
    if _has_faster_library(node, device):
        return "PyTorch's library is faster"
    recipe = Recipe.of([*tensors, *integers, *floats], list(dict.fromkeys([node, *results])), results)
    kinds = (tuple((nodes.example_shape(x), value_of(x).dtype) for x in group) for group in (tensors, results))
    numbers = (tuple(example_of(value_of(x)) for x in group) for group in (integers, floats))
    return _trace_refusal(recipe, device, *kinds, *numbers)


def _is_plain(node: Node) -> bool:
    value = value_of(node)
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested


def _can_allocate(node: Node, symbols: set[Any]) -> bool:
    """A region's result has the declared strides, but starts its storage and holds nothing between its elements."""
    tensor, reach = value_of(node), 1
    for stride, extent in sorted(zip(map(example_of, tensor.stride()), nodes.example_shape(node), strict=True)):
        if extent > 1 and stride < reach and 0 not in nodes.example_shape(node):
            return False
        reach += stride * (extent - 1)
    is_whole = reach <= math.prod(nodes.example_shape(node)) and example_of(tensor.storage_offset()) == 0
    return SymbolicLayout.of(node).symbols <= symbols and (is_whole or not _has_storage_read(node))


def _has_storage_read(node: Node) -> bool:
    return any("as_strided" in name_of(user) or (is_alias(user) and _has_storage_read(user)) for user in node.users)


def _update_refusal(node: Node, roles: dict[Node, Role]) -> str | None:
    """A kernel writes over an input only if every other use of that memory is in plain sight."""
    target, source = node.args[:2]
    assert isinstance(target, Node) and isinstance(source, Node)
    is_like = nodes.shape_of(source) == nodes.shape_of(target) and value_of(source).dtype == value_of(target).dtype
    if target.op != "placeholder" or not is_like or any(user.op != "output" for user in node.users):
        return "it is not a plain update of an input"
    return "the input is also read through its storage" if _has_hidden_alias(target, node, roles) else None


def _has_hidden_alias(node: Node, update: Node, roles: dict[Node, Role]) -> bool:
    """Among the nodes before the update, which are those that have roles."""
    aliases = [user for user in node.users if user is not update and user in roles and is_alias(user)]
    return any(roles[alias] is not Role.VIEW or _has_hidden_alias(alias, update, roles) for alias in aliases)


def _has_faster_library(node: Node, device: torch.device) -> bool:
    """On an OpenCL device, PyTorch's operators are this compiler's kernels anyway."""
    if device.type == "cuda" and name_of(node) in _SELECTIONS:
        return True
    if device.type == "ocl" or not is_product(node):
        return False
    if name_of(node) == "_int_mm":  # the libraries have instructions for dot products of bytes
        return True
    if "convolution" in name_of(node):
        weight = node.args[2 if "backward" in name_of(node) else 1]
        return nodes.example_shape(weight)[1] > 1  # type: ignore[arg-type]
    return device.type == "cpu" and value_of(node.all_input_nodes[0]).dtype is torch.bfloat16


@lru_cache(maxsize=4096)
def _trace_refusal(
    recipe: Recipe, device: torch.device, operands: Any, results: Any, integers: Any, floats: Any
) -> str | None:
    """The table takes an operator only with some dtypes and settings, and tracing is the one way to find out."""
    tensors, destinations = (
        [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in kinds] for kinds in (operands, results)
    )
    try:
        fused_for(recipe, True).describe((tensors, list(map(carried, integers)), list(floats), destinations), device)
    except (TraceError, NotImplementedError) as error:
        return str(error)
    return None

"""The entry point: AOTAutograd makes forward and backward graphs, and each is cut into regions."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from opwright.compiler.lock import COMPILING, rare_collections
from opwright.dynamo.decompositions import decompositions
from opwright.dynamo.grouping import Group, grouped
from opwright.dynamo.nodes import is_alias, name_of
from opwright.dynamo.preparation import prepare
from opwright.dynamo.region import LOG
from opwright.dynamo.rewriting import rewritten
from opwright.dynamo.roles import roles_of
from opwright.dynamo.torch_internals import private, taking_a_list
from opwright.ops import eager
from opwright.torch_internals import plain_pytorch


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Every `mode` of `torch.compile` gives the same kernels."""
    if options:
        raise ValueError(f"the opwright back end has no options, but got {sorted(options)}. Leave them out.")
    compile_both_graphs = private("aot_autograd")(
        fw_compiler=_compile_aten,
        partition_fn=private("min_cut"),
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    with COMPILING, rare_collections():
        return compile_both_graphs(module, inputs)


def _compile_aten(module: GraphModule, inputs: Sequence[Any]) -> Callable[[list[Any]], Any]:
    if eager.is_requested():
        return taking_a_list(lambda arguments: module(*arguments))
    prepare(module.graph)
    with plain_pytorch():
        roles, reasons = roles_of(module.graph)
    groups = grouped(module.graph, roles)
    if LOG.isEnabledFor(logging.INFO):
        _report(groups, reasons)
    return taking_a_list(rewritten(module, groups, roles))


def _report(groups: Sequence[Group], reasons: Mapping[Node, str]) -> None:
    regions = Counter(" ".join(filter(None, map(name_of, group.nodes))) for group in groups if group.is_region)
    for operators, count in regions.items():
        LOG.info("%d x region: %s", count, operators)
    left = Counter(
        (str(node.target), reason) for node, reason in reasons.items() if not is_alias(node) or node.is_impure()
    )
    for (operator, reason), count in left.items():
        LOG.info("%d x left to PyTorch: %s, because %s", count, operator, reason)

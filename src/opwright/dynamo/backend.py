"""The entry point: AOTAutograd makes forward and backward graphs, and each is cut into regions."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from opwright.compiler.lock import COMPILING, rare_collections
from opwright.dynamo.aliasing import checking_overlap, separated
from opwright.dynamo.decompositions import decompositions
from opwright.dynamo.grouping import Group, grouped
from opwright.dynamo.nodes import is_alias, name_of
from opwright.dynamo.partition import partition
from opwright.dynamo.preparation import prepare
from opwright.dynamo.region import LOG
from opwright.dynamo.rewriting import rewritten
from opwright.dynamo.roles import roles_of
from opwright.dynamo.seeding import give_seeds
from opwright.dynamo.torch_internals import allowing_random_checkpoints, private, taking_a_list, updated_inputs
from opwright.ops import eager
from opwright.torch_internals import plain_pytorch


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Every `mode` of `torch.compile` gives the same kernels."""
    if options:
        raise ValueError(f"the opwright back end has no options, but got {sorted(options)}. Leave them out.")
    count, updated = len(inputs), dict[int, bool]()

    def compile_forward(forward: GraphModule, examples: Sequence[Any]) -> Callable[[list[Any]], Any]:
        updated.update(updated_inputs(count))
        return _compile_aten(forward, examples)

    compile_both_graphs = private("aot_autograd")(
        fw_compiler=compile_forward,
        bw_compiler=_compile_aten,
        partition_fn=partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    with COMPILING, rare_collections(), allowing_random_checkpoints(module.graph):
        if any(isinstance(x, list | tuple | dict) for x in inputs):  # compiled autograd's, which hold gradients
            return compile_both_graphs(module, inputs)
        compiled = compile_both_graphs(module, separated(module, inputs))
    return checking_overlap(compiled, module, inputs, updated)


def _compile_aten(module: GraphModule, inputs: Sequence[Any]) -> Callable[[list[Any]], Any]:
    if eager.is_requested():
        return taking_a_list(lambda arguments: module(*arguments))
    prepare(module.graph)
    with plain_pytorch():
        give_seeds(module.graph)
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

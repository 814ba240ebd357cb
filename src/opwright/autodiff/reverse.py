"""Reverse-mode differentiation of a graph of definitions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from opwright.autodiff.convolutions import operand_flows
from opwright.autodiff.flows import Flow, differentiable_loads, merge, pull_back
from opwright.autodiff.recurrences import Exit, active_in_order, adjoint_states, has_next_step, state_sources
from opwright.autodiff.reducers import term_flow
from opwright.ir.convolutions import Convolution
from opwright.ir.definitions import (
    Carry,
    Define,
    Definition,
    GradientRule,
    Load,
    RuleResult,
    Scan,
    Scatter,
    define_reduction,
    defined,
    is_local,
    loads_in,
)
from opwright.ir.expressions import FALSE, TRUE, Expr, NotNegative, const
from opwright.ir.index import ONE, ZERO, Axis, Shape, axes_of, index, indices_of, substitute, volume
from opwright.ir.inlining import under_mask
from opwright.ir.inversion import invert
from opwright.ir.node import Node, postorder, rewrite
from opwright.ir.primitives import cast, select, where
from opwright.ir.recurrences import Recurrence, RecurrenceResult, State, with_values
from opwright.ir.reductions import MAX, SUM, Reduce

Domain = tuple[Axis, ...]


def gradients(
    outputs: Sequence[Definition],
    cotangents: Sequence[Definition | None],
    inputs: Sequence[Definition],
    rounds: bool = True,
) -> list[Definition | None]:
    """The gradient for each of `inputs`, in its own type if `rounds`, or None if no cotangent reaches it."""
    sweep = _swept(outputs, cotangents, inputs)
    found = [sweep.totals.get(tensor) for tensor in inputs]
    return [
        defined(tensor.shape, cast(flow.masked, tensor.dtype) if rounds else flow.masked) if flow else None
        for tensor, flow in zip(inputs, found, strict=True)
    ]


def intermediate_gradients(
    outputs: Sequence[Definition], cotangents: Sequence[Definition | None], inputs: Sequence[Definition]
) -> dict[Definition, Definition]:
    """For the tensors between `inputs` and `outputs`, the definitions that `gradients` gives their cotangents."""
    totals = _swept(outputs, cotangents, inputs).totals
    return {tensor: flow.value.source for tensor, flow in totals.items() if isinstance(flow.value, Load)}


def _swept(
    outputs: Sequence[Definition], cotangents: Sequence[Definition | None], inputs: Sequence[Definition]
) -> "_ReverseSweep":
    sweep = _ReverseSweep(outputs, inputs)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if cotangent is not None:
            sweep.send_whole(output, cotangent)
    sweep.run()
    return sweep


def depend_on(outputs: Sequence[Definition], inputs: Sequence[Definition]) -> list[bool]:
    """Whether each output has a gradient with respect to any of `inputs`."""
    active = _ReverseSweep(outputs, inputs).active
    return [output in active for output in outputs]


def _differentiable_sources(node: Node) -> Sequence[Node]:
    match node:
        case GradientRule():
            return [tensor for tensor in (*node.arguments, *node.results) if tensor.dtype.is_float]
        case RuleResult() if node.dtype.is_float:
            return [node.rule]
        case Define() if node.dtype.is_float:
            body = node.body.body if isinstance(node.body, Reduce) else node.body
            return [load.source for load in differentiable_loads(body)]
        case Convolution():
            return node.sources
        case RecurrenceResult() if node.dtype.is_float:
            return state_sources(node)
        case Scan() if node.dtype.is_float:
            return [load.source for load in differentiable_loads(node.body)]
        case Scatter() if node.dtype.is_float and node.reducer is SUM:
            return [node.initial, *(load.source for load in differentiable_loads(node.value))]
    return ()


class _ReverseSweep:
    def __init__(self, outputs: Sequence[Definition], inputs: Sequence[Definition]) -> None:
        sources = cache(_differentiable_sources)
        wanted = set(inputs)
        self.active: dict[Node, None] = {}  # in order of computation
        reached = postorder(outputs, sources)
        if any(isinstance(node, RecurrenceResult) for node in reached):
            self.active = active_in_order(reached, wanted, sources)
        else:
            for node in reached:
                if node in wanted or any(source in self.active for source in sources(node)):
                    self.active[node] = None
        # Flows that arrive by the same access are added up before any sum over the axes that it lacks.
        self.arrivals: dict[Definition, dict[tuple[Domain, Load], list[Flow]]] = defaultdict(dict)
        self.totals: dict[Definition, Flow] = {}
        self._open_adjoints = 0

    def send(self, domain: Domain, load: Load, flow: Flow) -> None:
        self.arrivals[load.source].setdefault((domain, load), []).append(flow)

    def send_whole(self, tensor: Definition, cotangent: Definition, live: Expr = TRUE) -> None:
        """The cotangent is zero wherever it is not `live`."""
        if tensor in self.active:
            load = Load(tensor, indices_of(tensor.shape), TRUE)
            self.send(
                axes_of(tensor.shape), load, Flow(cast(cotangent.element, tensor.dtype.compute), live, live is not TRUE)
            )

    def run(self) -> None:
        for node in reversed(self.active):
            if isinstance(node, GradientRule):
                self._apply_rule(node)
            elif isinstance(node, Exit):
                self._open_adjoint(node.recurrence)
            elif isinstance(node, Recurrence):
                self._close_adjoint(node)
            elif isinstance(node, Definition) and node in self.arrivals:
                arrivals = self.arrivals.pop(node)
                each = [_transposed(*key, merge(flows)) for key, flows in arrivals.items()]
                # A scatter across the steps must not start from an adjoint's state, which is known one step at a time.
                flow = merge(each if self._open_adjoints else _chained(node.shape, each))
                # Naming each cotangent keeps bodies small, and lets the planner store it if that pays.
                flow = self.totals[node] = Flow(defined(node.shape, flow.value).element, flow.live, flow.zeroed)
                self._pass_on(node, flow)

    def _pass_on(self, node: Definition, flow: Flow) -> None:
        if isinstance(node, Define) and isinstance(node.body, Reduce):
            self._pull(axes_of(node.shape) + node.body.over, node.body.body, term_flow(node, flow))
        elif isinstance(node, Define):
            self._pull(axes_of(node.shape), node.body, flow)
        elif isinstance(node, Scan):
            self._pass_through_scan(node, flow)
        elif isinstance(node, Convolution):
            for operand, passed in operand_flows(node, flow):
                if operand in self.active:
                    self.send(axes_of(operand.shape), Load(operand, indices_of(operand.shape), TRUE), passed)
        elif isinstance(node, Scatter):
            self._pull(axes_of(node.shape), node.initial.element, flow)
            gathered = defined(node.shape, flow.masked).at(node.indices, node.mask)
            self._pull(axes_of(node.domain), node.value, Flow(gathered, node.mask))

    def _pass_through_scan(self, scan: Scan, flow: Flow) -> None:
        """With s[t] the slope of step t in its carry, the whole cotangent G[t] = g[t] + G[t + 1] s[t + 1] is a scan."""
        shape, domain = scan.shape, axes_of(scan.shape)
        carry = Load(Define(shape, scan.previous), indices_of(shape), TRUE)
        step, axis = scan.step(carry), domain[scan.along]
        backwards = {axis: axis.extent - 1 - axis}
        body = substitute(defined(shape, flow.masked).element, backwards)
        for passed in pull_back(step, Flow(Carry(scan.dtype)), lambda load: load is carry).values():
            follows = NotNegative.build(index(axis) - 1)
            body = body + where(follows, under_mask(substitute(passed.masked, {axis: axis.extent - axis}), follows), 0)
        whole = substitute(Scan(shape, scan.along, body, const(0, scan.dtype)).element, backwards)
        for load, arrived in pull_back(step, Flow(whole), lambda x: x is not carry and x.source in self.active).items():
            self.send(domain, load, arrived)

    def _open_adjoint(self, recurrence: Recurrence) -> None:
        self._open_adjoints += 1
        for position, state in adjoint_states(recurrence, self.active).items():
            is_returned = recurrence.finals[position] in self.totals
            live = TRUE if is_returned else has_next_step(recurrence, state)
            self.send_whole(recurrence.opened[position], state, live)

    def _close_adjoint(self, recurrence: Recurrence) -> None:
        self._open_adjoints -= 1
        states = adjoint_states(recurrence, self.active)

        def cotangents(results: Sequence[Definition]) -> tuple[Definition, ...]:
            flows = {k: self.totals.get(results[k], Flow(const(0, state.dtype))) for k, state in states.items()}
            return tuple(defined(results[k].shape, flow.masked) for k, flow in flows.items())

        nexts, starts = cotangents(recurrence.histories), cotangents(recurrence.finals)
        adjoint = Recurrence(tuple(states.values()), nexts, starts, recurrence.length, not recurrence.is_reversed)
        self._replace_states(dict(zip(adjoint.states, adjoint.histories, strict=True)))
        for position, final in zip(states, adjoint.finals, strict=True):
            self.send_whole(recurrence.starts[position], final)

    def _replace_states(self, values: Mapping[State, Definition]) -> None:
        pending = [flows for arrivals in self.arrivals.values() for flows in arrivals.values()]
        flows = [*self.totals.values(), *(flow for flows in pending for flow in flows)]
        exprs = [expr for flow in flows for expr in (flow.value, flow.live)]
        new = rewrite(exprs, given=with_values([load.source for load in loads_in(exprs)], values), enter=is_local)

        def replaced(flow: Flow) -> Flow:
            return Flow(new[flow.value], new[flow.live], flow.zeroed)

        self.totals = {tensor: replaced(flow) for tensor, flow in self.totals.items()}
        for flows in pending:
            flows[:] = map(replaced, flows)

    def _pull(self, domain: Domain, expr: Expr, flow: Flow) -> None:
        for load, arrived in pull_back(expr, flow, lambda load: load.source in self.active).items():
            self.send(domain, load, arrived)

    def _apply_rule(self, rule: GradientRule) -> None:
        flows = [self.totals.get(RuleResult(rule, position)) for position in range(len(rule.results))]
        if not any(flows):
            return
        given = {}
        for placeholder, result, flow in zip(rule.cotangents, rule.results, flows, strict=True):
            value = flow.masked if flow else const(0, placeholder.dtype)
            given[placeholder] = defined(placeholder.shape, cast(value, placeholder.dtype))
            if flow:  # the results were computed from detached arguments, so this reaches captured tensors alone
                self.send_whole(result, given[placeholder])
        known = rewrite(filter(None, rule.gradients), given={**given, **{tensor: tensor for tensor in rule.arguments}})
        for argument, gradient in zip(rule.arguments, rule.gradients, strict=True):
            if gradient is not None:
                self.send_whole(argument, known[gradient])


def _chained(shape: Shape, flows: list[Flow]) -> list[Flow]:
    """Each scatter adds to the one before it, and the first to the other flows, so that one buffer serves them all."""
    others, scatters, live = [], [], FALSE
    for flow in flows:
        scatter = flow.value.source if isinstance(flow.value, Load) and flow.zeroed else None
        if isinstance(scatter, Scatter) and flow.value is scatter.element and _adds_to_zeros(scatter, shape):
            scatters.append(scatter)
        else:
            others.append(flow)
        live |= flow.live
    if not scatters:
        return others
    chain = defined(shape, merge(others).masked) if others else scatters[0].initial
    for scatter in scatters:
        chain = Scatter(chain, *scatter.fields[1:])
    return [Flow(chain.element, live, True)]


def _adds_to_zeros(scatter: Scatter, shape: Shape) -> bool:
    return scatter.reducer is SUM and scatter.initial is Define(shape, const(0, scatter.dtype))


def _transposed(domain: Domain, load: Load, flow: Flow) -> Flow:
    """The cotangent of a whole tensor, from that of one load of it at each point of `domain`."""
    shape = load.source.shape
    if load.mask is TRUE and domain == axes_of(shape) and load.indices == indices_of(shape):
        return flow
    if ZERO in (load.source.numel, volume(domain)):
        return Flow(const(0, flow.value.dtype))
    inverse = invert(load.indices, shape, [axis for axis in domain if axis.extent is not ONE])
    if inverse is None:
        moving = frozenset().union(*(position.axes for position in load.indices), load.mask.axes)
        kept = tuple(axis for axis in domain if axis in moving)
        alike = tuple(axis for axis in domain if axis not in moving)  # their updates all go to one place
        extents, terms = (tuple(axis.extent for axis in side) for side in (kept, alike))
        renamed = dict(zip(kept, indices_of(extents), strict=True))
        indices = tuple(substitute(position, renamed) for position in load.indices)

        def scattered(value: Expr) -> Expr:
            start, reducer = Define(shape, const(0, value.dtype)), SUM if value.dtype.is_float else MAX

            def update(free: Shape, bound: Shape) -> Expr:
                return substitute(value, dict(zip(kept + alike, free + bound, strict=True)))

            summed = define_reduction(reducer, extents, terms, update).element if alike else substitute(value, renamed)
            return Scatter(start, reducer, extents, indices, summed, substitute(load.mask, renamed)).element

        return Flow(scattered(flow.masked), TRUE if flow.live is TRUE else scattered(flow.live), True)

    reached = inverse.mask & inverse.of(load.mask)
    live = TRUE if flow.live is TRUE else reached & inverse.of(flow.live)
    if not inverse.over and live is not TRUE and not flow.zeroed:
        return Flow(inverse.of(flow.value), live)
    value = select(reached, inverse.of(flow.masked), 0)
    if inverse.over:
        value = defined(shape, Reduce.build(SUM, inverse.over, value)).element
        if not live.axes.isdisjoint(inverse.over):
            live = defined(shape, Reduce.build(MAX, inverse.over, live)).element
    return Flow(value, live, True)

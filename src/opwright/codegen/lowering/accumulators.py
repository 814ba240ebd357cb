"""The registers that a reduction runs in."""

from contextlib import nullcontext
from functools import partial
from itertools import product

from opwright.codegen.loop_ir.builder import Builder, literal
from opwright.codegen.loop_ir.nodes import Local, MultiplyAccumulate, Register
from opwright.codegen.lowering.scopes import FIRST, Copy, Scopes, across, restrict
from opwright.codegen.lowering.teamwork import State, Teamwork
from opwright.codegen.lowering.terms import Term, split_term
from opwright.codegen.lowering.values import Values
from opwright.codegen.maths.machine import EITHER_ZERO
from opwright.ir.dtypes import FLOAT64, INT32, INT64
from opwright.ir.index import ONE, capacity, flatten, index
from opwright.ir.kernel.nodes import MatrixProduct, MatrixSum
from opwright.ir.primitives import add, bit_and, bit_not, bit_or, eq, fma, le, lt, mul, select
from opwright.ir.reductions import ARGMAX, SUM, Reduce, Reducer
from opwright.schedule.record import Schedule, Strategy
from opwright.target import Target


class Accumulators:
    """One for each copy of the loops outside the reduction, and for each vector of the vector loop.

    If the vector loop is one of the reduction's own, its vectors and their lanes are combined at the end.
    """

    def __init__(
        self, node: Reduce, schedule: Schedule, target: Target, scopes: Scopes, values: Values, teamwork: Teamwork
    ) -> None:
        self._teamwork = teamwork
        self._items = schedule.items
        self.node = node
        self._scopes = scopes
        self._values = values
        build, dtype = scopes.current.builder, node.body.dtype
        outer = scopes.vector_of(node.axes)
        own = [axis for axis in schedule.sorted(node.over) if axis in schedule.vector]
        own = own if scopes.vector is None or schedule.vector <= set(schedule.held) else []
        self._across_lanes = bool(own)
        count, lanes = (outer.count, outer.lanes) if outer else (1, 1)
        if own:
            count, lanes = schedule.unroll.get(own[0], 1), schedule.lanes
        start: State = (literal(node.reducer.identity(dtype).value, dtype, lanes),)
        if node.reducer.finds_position:
            start += (literal(0, INT64 if schedule.wide_positions or dtype.size == 8 else INT32, lanes),)
        self._start = start
        self._running: dict[Copy, list[list[Local]]] = {
            copy: [[build.variable(part) for part in start] for _ in range(count)] for copy in scopes.copies(node.axes)
        }
        if isinstance(node, MatrixSum):
            for copy, ((variable,),) in self._running.items():
                build.assign(variable, values.of(node.start, copy)[0])
        is_float_sum = node.reducer is SUM and dtype.is_float
        self._term = split_term(node.body, target.has_fma) if is_float_sum else Term((node.body,))
        self._one: Register | None = None
        is_plain_sum = is_float_sum and len(self._term.factors) == 1 and not isinstance(node.body, MatrixProduct)
        if is_plain_sum and schedule.strategy is Strategy.TILE and target.has_separate_adders:
            # The adders are busy with the differences, so the idle multipliers add `term * 1`. The 1 is an argument,
            # or LLVM would fold it away.
            self._one = scopes.root.builder.cast(values.indices.argument(ONE), dtype)
        blocks = [schedule.blocks[axis] for axis in node.over if axis in schedule.blocks and is_float_sum]
        self._totals: dict[Copy, list[Local]] = {}
        if blocks:
            zero = literal(0.0, FLOAT64 if any(block.wide for block in blocks) else dtype, lanes)
            totals = 1 if own else count
            self._totals = {copy: [build.variable(zero) for _ in range(totals)] for copy in self._running}

    def accumulate(self) -> None:
        node, scopes, values = self.node, self._scopes, self._values
        build, axes = scopes.current.builder, node.axes.union(node.over)
        if isinstance(node.body, MatrixProduct):
            return self._multiply_matrices(node.body)
        vector = scopes.vector_of(axes)
        tail = vector.mask if vector and self._across_lanes else None
        for copy in scopes.copies(axes):
            parts = [values.of(part, copy) for part in self._term.factors]
            mask = values.mask(self._term.mask, copy)
            if node.reducer.finds_position:
                parts.append(values.indices.lanes(flatten(map(index, node.over), map(capacity, node.over)), copy))
            for n, variables in enumerate(self._running[restrict(copy, node.axes)][: vector.count if vector else 1]):
                old = tuple(map(build.fetch, variables))
                term = tuple(part[n % len(part)] for part in parts)
                wanted = build.both(tail, mask[n % len(mask)] if mask else None)
                for variable, before, after in zip(variables, old, self._step(build, old, term), strict=True):
                    build.assign(variable, build.compute(select, wanted, after, before) if wanted else after)

    def _multiply_matrices(self, term: MatrixProduct) -> None:
        scopes, values, axes = self._scopes, self._values, self.node.axes
        mask, count = values.mask(term.mask, FIRST), 6 if term.results else 2
        with scopes.current.branch(mask[0]) if mask else nullcontext(scopes.current.builder) as build:
            products = []
            for copy in scopes.copies(term.axes.union(self.node.over).difference(term.results)):
                own = [self._running[restrict(copy | more, axes)] for more in scopes.copies(term.results)]
                products.append((copy, own))
            for first, (copy, own) in product(range(0, len(term.registers), count), products):  # no sum twice running
                for n, words in enumerate(across(*(values.of(x, copy) for x in term.registers[first : first + count]))):
                    sums = tuple(vectors[n][0] for vectors in own)
                    words = tuple(build.spread(word, sums[0].lanes) for word in words)
                    build.block.append(MultiplyAccumulate(term.instruction, sums, words))

    def end_block(self, build: Builder) -> None:
        for copy, totals in self._totals.items():
            running = [variables[0] for variables in self._running[copy]]
            sums: list[State] = [(build.fetch(variable),) for variable in running]
            if self._across_lanes:
                sums = [_merge_all(build, SUM, sums)]
            for total, (value,) in zip(totals, sums, strict=True):
                build.assign(total, build.compute(add, build.fetch(total), build.cast(value, total.dtype)))
            for variable in running:
                build.assign(variable, self._start[0])

    def finish(self) -> None:
        node, scope, build = self.node, self._scopes.home(self.node), self._scopes.current.builder
        self.end_block(build)
        for copy, running in self._running.items():
            variables = [[total] for total in self._totals[copy]] if self._totals else running
            states = [tuple(map(build.fetch, state)) for state in variables]
            if self._across_lanes:
                states = [merge_lanes(build, node.reducer, _merge_all(build, node.reducer, states))]
            distance = 1
            for axis in reversed(self._items):
                count = axis.extent.constant or 1
                if axis in node.over:
                    merge = partial(_merge, build, node.reducer)
                    states = [self._teamwork.combine(build, state, merge, distance, count) for state in states]
                distance *= count
            results = [build.cast(state[-1], node.dtype) for state in states]
            if self._term.scale != 1:  # adding zero keeps an empty sum from becoming -0
                scale = literal(self._term.scale, node.dtype)
                results = [build.compute(add, build.compute(mul, result, scale), 0) for result in results]
            scope.values[node, copy] = tuple(results)

    def _step(self, build: Builder, old: State, term: State) -> State:
        reducer = self.node.reducer
        if len(self._term.factors) == 2:
            return (build.compute(fma, *term, *old),)
        if self._one:
            return (build.compute(fma, *term, self._one, *old),)
        if not reducer.finds_position:
            return _merge(build, reducer, old, term)
        return _choose(
            build, _beats(build, reducer, term[0], old[0]), (term[0], build.cast(term[1], old[1].dtype)), old
        )


def merge_lanes(build: Builder, reducer: Reducer, state: State) -> State:
    while (half := state[0].lanes // 2) > 0:
        low, high = (tuple(build.shuffle([part], range(first, first + half)) for part in state) for first in (0, half))
        state = _merge(build, reducer, low, high)
    return state


def _merge_all(build: Builder, reducer: Reducer, states: list[State]) -> State:
    while len(states) > 1:
        states = [*states[2:], _merge(build, reducer, states[0], states[1])]
    return states[0]


def _merge(build: Builder, reducer: Reducer, a: State, b: State) -> State:
    if not reducer.finds_position:
        combine = EITHER_ZERO.get(reducer.combine, reducer.combine) if a[0].dtype.is_float else reducer.combine
        return (build.compute(combine, a[0], b[0]),)
    holds = build.compute(bit_not, _beats(build, reducer, a[0], b[0]))
    earlier = build.compute(bit_and, holds, build.compute(lt, b[1], a[1]))
    return _choose(build, build.compute(bit_or, _beats(build, reducer, b[0], a[0]), earlier), b, a)


def _beats(build: Builder, reducer: Reducer, new: Register, best: Register) -> Register:
    """Strictly, and a NaN beats every number."""
    no_better = build.compute(le, new, best) if reducer is ARGMAX else build.compute(le, best, new)
    return build.compute(bit_and, build.compute(bit_not, no_better), build.compute(eq, best, best))


def _choose(build: Builder, condition: Register, a: State, b: State) -> State:
    return tuple(build.compute(select, condition, *pair) for pair in zip(a, b, strict=True))

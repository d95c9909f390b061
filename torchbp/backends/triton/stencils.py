"""Lowering message passing, and its gradient, to circuits that share some lasting cells."""

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from torchbp.backends.triton.admission import Admitted, Common, admit
from torchbp.backends.triton.circuit import (
    NOTHING,
    ZERO,
    Cells,
    Circuit,
    Op,
    Pattern,
    pattern,
    region,
)
from torchbp.backends.triton.steps import Held, Steps, gathered, held, normalised
from torchbp.plan.passing import Passing, TableSpans
from torchbp.plan.stencils import Passes, Stencil, Use
from torchbp.plan.steps import Add, Contract, Emit, Gather, Indicate, Operand, Step


class Regions(NamedTuple):
    """Where each begins among the lasting cells."""

    state: int
    other_state: int  # A copy for an overlapping sweep to read; going back, the later state.
    indices: int
    weights: int  # Of the case's own tables.
    divisors: int
    end: int


class Batch(NamedTuple):
    stencil: Stencil
    addresses: np.ndarray  # [ports, places]
    span: slice  # Of those addresses, among all of their `Passes`.


def stages(passes: Passes, numbers: range) -> Iterator[list[Batch]]:
    for _, group in groupby(numbers, passes.stage.tolist().__getitem__):
        batches = []
        for number in group:
            stencil, first = passes.stencils[passes.stencil[number]], int(passes.first[number])
            span = slice(first, first + int(passes.count[number]) * len(stencil.ports))
            addresses = passes.addresses[span].reshape(len(stencil.ports), -1)
            batches.append(Batch(stencil, addresses, span))
        yield batches


class PassingCircuits:
    """Each circuit is made when it is asked for. `setup` comes before those that read tables."""

    def __init__(self, passing: Passing, two_states: bool = False) -> None:
        self._passing, self._steps = passing, Steps()
        self._sends: dict[object, Pattern] = {}
        # Every stencil may read the 1 at the start of `shared`.
        starts, sizes, logs = passing.shared_tables
        spans = TableSpans(np.append(starts, 0), np.append(sizes, 1), np.append(logs, False))
        self.common = Common(spans, only_down=False)
        self._shared_tables = self.common.tables.moved(self.common.export)
        lengths = [
            passing.state_columns,
            passing.state_columns * (two_states or passing.overlapping),
            passing.index_columns,
            passing.per_case_columns,
            len(passing.case_tables.starts),
        ]
        self.regions = Regions(*np.cumsum([0, *lengths]).tolist())
        self.lasting = self.regions.end

    def load_messages(self, logs: bool) -> Circuit:
        circuit, messages = Circuit(self.lasting), region(0, self._passing.message_columns)
        if logs:
            circuit.each(Op.EXP, circuit.read(Op.READ, len(messages)), ZERO, messages)
        else:
            circuit.read(Op.READ, len(messages), messages)
        return circuit

    def save_messages(self, logs: bool) -> Circuit:
        circuit = Circuit(self.lasting)
        circuit.report(Op.WRITE_LOG if logs else Op.WRITE, region(0, self._passing.message_columns))
        return circuit

    @cached_property
    def setup(self) -> Circuit:
        circuit, passing, regions = Circuit(self.lasting), self._passing, self.regions
        indices = region(regions.indices, passing.index_columns)
        circuit.read(Op.READ_INDEX, len(indices), indices)
        given = circuit.read(Op.READ, passing.per_case_columns)
        tables = admit(circuit, given, passing.case_tables)
        self._case_tables = tables._replace(
            weights=region(regions.weights, len(tables.weights)),
            divisors=region(regions.divisors, len(tables.divisors)),
        )
        circuit.copy(tables.weights, self._case_tables.weights)
        circuit.copy(tables.divisors, self._case_tables.divisors)
        self._go_through(circuit, passing.setup, range(len(passing.setup.count)))
        return circuit

    def sweep(self, batches: range, judged: bool) -> Circuit:
        circuit, passing, source = Circuit(self.lasting), self._passing, 0
        if passing.overlapping:
            source = self.regions.other_state
            circuit.copy(region(0, passing.state_columns), region(source, passing.state_columns))
        self._go_through(circuit, passing.sweep, batches, source)
        if judged:
            circuit.report(Op.JUDGE, NOTHING)
        return circuit

    def report(self, log: bool) -> Circuit:
        circuit, passing = Circuit(self.lasting), self._passing
        marginals = circuit.buffer(passing.marginal_columns)
        self._go_through(circuit, passing.report, range(len(passing.report.count)), 0, marginals)
        circuit.report(
            Op.WRITE_LOG if log else Op.WRITE, region(marginals, passing.marginal_columns)
        )
        return circuit

    def _go_through(
        self, circuit: Circuit, passes: Passes, numbers: range, source: int = 0, marginals: int = 0
    ) -> None:
        """Within a stage, no stencil receives from where any sends to."""
        circuit.fence()
        for batches in stages(passes, numbers):
            for batch in batches:
                operands, plan = dict[Operand, Held](), batch.stencil.plan
                for step in plan.steps:
                    if isinstance(step, Emit):
                        self._emit(circuit, batch, step, operands[step.source], source, marginals)
                    else:
                        operands[step[0]] = self._compute(circuit, batch, step, operands, source)
                if plan.total is not None:
                    sign = Cells(np.array([batch.stencil.sign]))
                    circuit.report(Op.TALLY_LOG, operands[plan.total].firsts, sign)
            circuit.fence()

    def _compute(
        self, circuit: Circuit, batch: Batch, step: Step, operands: dict[Operand, Held], source: int
    ) -> Held:
        if isinstance(step, Contract | Add):
            pair = operands[step.left], operands[step.right]
            return self._steps.combine(circuit, step, batch.stencil.plan.sizes, *pair)
        if isinstance(step, Indicate):
            observed = Cells(self.regions.indices + batch.addresses[step.column])
            states = Cells(np.tile(step.states, len(observed)))
            allowed = circuit.each(Op.INDICATE, observed.repeated(len(step.states)), states)
            return held(allowed, len(step.states))
        assert isinstance(step, Gather)
        (use, _, stride), addresses = batch.stencil.ports[step.start], batch.addresses[step.start]
        if use == Use.RECEIVE:
            return gathered(circuit, Cells(source + addresses), step.entries, stride)
        tables = self._tables(use)
        return gathered(circuit, tables.weights[tables.first_of(addresses)], step.entries, stride)

    def _tables(self, use: Use) -> Admitted:
        return self._shared_tables if use in (Use.TABLE, Use.LOG_TABLE) else self._case_tables

    def _emit(
        self, circuit: Circuit, batch: Batch, step: Emit, value: Held, source: int, marginals: int
    ) -> None:
        (use, _, stride), addresses = batch.stencil.ports[step.start], batch.addresses[step.start]
        if use != Use.SEND:
            port = Cells(addresses + marginals * (use == Use.REPORT))
            normalised(circuit, value, port.spread(step.entries * stride))
            return
        key = id(step.entries), value.stride, stride
        if key not in self._sends:
            terms = np.stack([np.arange(value.size) * value.stride, step.entries * stride], 1)
            self._sends[key] = pattern(terms, 0, 0, value.size, 0, 0)
        # The port before holds the message that comes back.
        back = Cells(source + batch.addresses[step.start - 1])
        circuit.apply(Op.SEND, self._sends[key], value.firsts, Cells(addresses), back)

"""Lowering a plan to two circuits: what is common to all cases, and what is each case's own."""

from collections.abc import Sequence

import numpy as np

from torchbp.backends.storage import stored_order
from torchbp.backends.triton.admission import Common, admit
from torchbp.backends.triton.choices import States, select
from torchbp.backends.triton.circuit import ONE, Cells, Circuit, Op, constant, joined, scattered
from torchbp.backends.triton.steps import Held, Steps, gathered, held, normalised, seeded
from torchbp.plan.passing import TableSpans
from torchbp.plan.steps import (
    Add,
    Contract,
    Deliver,
    Emit,
    Gather,
    Indicate,
    Lookup,
    Operand,
    Plan,
    Seed,
    Select,
    Step,
)


class PlanCircuits:
    """`log` says whether the marginals, or their derivatives, are those of logs."""

    def __init__(self, plan: Plan, log: bool) -> None:
        self._plan, self._log, self._steps = plan, log, Steps()
        self.common = Common(_spans(plan, batched=False), only_down=True)
        self.circuit = circuit = Circuit()
        self._indices = {True: circuit.read(Op.READ_INDEX, plan.index_columns)}
        self._per_case = circuit.read(Op.READ, plan.per_case_columns)
        self._case_tables = admit(circuit, self._per_case, _spans(plan, batched=True))
        self._chosen = States(circuit, len(plan.sizes))
        self._observed = States(circuit, plan.index_columns)

        self._held: dict[Operand, Held] = {}
        self._gathered: dict[object, Held] = {}  # Tied tables are read once.
        self._exported: dict[object, Cells] = {}
        self._stored: dict[object, np.ndarray] = {}
        # Columns and their cells: of each case's own result, and of the shared gradient.
        self._results: list[tuple[np.ndarray, Cells]] = []
        self._gradients: list[tuple[np.ndarray, Cells]] = []
        for step in plan.steps:
            self._lower(step)
        self._finish()

    @property
    def shares_evidence(self) -> bool:
        """Whether the common circuit reads the first row of `indices`."""
        return False in self._indices

    def _lower(self, step: Step) -> None:
        circuit, plan = self.circuit, self._plan
        match step:
            case Contract(result, left, right) | Add(result, left, right):
                read = self._for_cases if result.batched else self._held.__getitem__
                self._held[result] = self._steps.combine(
                    self._circuit_of(result), step, plan.sizes, read(left), read(right)
                )
            case Gather():
                self._held[step.result] = self._gather(step)
            case Indicate():
                self._held[step.result] = self._indicate(step)
            case Lookup():
                self._held[step.result] = self._look_up(step)
            case Emit(source, start, _, entries):
                shares = normalised(circuit, self._for_cases(source))
                self._results.append((start + self._in_order(source, entries), shares))
            case Select(_, left, right, _):
                operands = self._for_cases(left).firsts, self._for_cases(right).firsts
                select(circuit, step, plan.sizes, operands, self._chosen, self._per_case)
            case Seed(result, source, start, entries):
                given = self._per_case[start + self._in_order(result, entries)]
                if source is not None:
                    given = seeded(circuit, self._for_cases(source), given, self._log)
                self._held[result] = held(given, len(given))
            case Deliver():
                self._deliver(step)

    def _circuit_of(self, operand: Operand) -> Circuit:
        return self.circuit if operand.batched else self.common.circuit

    def _for_cases(self, operand: Operand) -> Held:
        own = self._held[operand]
        return own if operand.batched else held(self._export(own, own.entries), own.size)

    def _export(self, key: object, cells: Cells) -> Cells:
        if key not in self._exported:
            self._exported[key] = self.common.export(cells)
        return self._exported[key]

    def _in_order(self, operand: Operand, entries: np.ndarray) -> np.ndarray:
        """Those of `entries` that go with the stored entries of `operand`."""
        key = id(entries), operand.support
        if key not in self._stored:
            shape = [self._plan.sizes[variable] for variable in operand.scope]
            self._stored[key] = entries[stored_order(shape, operand.support)]
        return self._stored[key]

    def _gather(self, step: Gather) -> Held:
        result, start, entries, _ = step
        key = result.batched, start, id(entries), result.support
        if key not in self._gathered:
            tables = self._case_tables if result.batched else self.common.tables
            first, stored = (
                tables.weights[[tables.first_of(start)]],
                self._in_order(result, entries),
            )
            self._gathered[key] = gathered(self._circuit_of(result), first, stored)
        return self._gathered[key]

    def _indicate(self, step: Indicate) -> Held:
        result, column, states = step
        circuit, stored = self._circuit_of(result), self._in_order(result, states)
        if result.batched not in self._indices:
            self._indices[result.batched] = circuit.read(Op.READ_INDEX, self._plan.index_columns)
        observed = self._indices[result.batched][[column]]
        return held(circuit.each(Op.INDICATE, observed, Cells(stored)), len(stored))

    def _look_up(self, step: Lookup) -> Held:
        tables, observed = self.common.tables, self._observed
        first = int(tables.first_of(step.start))
        table = self._export(("table", first), tables.weights[first : first + step.size])
        for column, states, _ in step.picks:
            if column not in observed.levels:
                # An index that is out of range will be refused, and must not read astray first.
                given, count = self._indices[True][[column]], Cells(np.array([states]))
                clamped = self.circuit.each(Op.CLAMP, given, count, observed.cell(column))
                observed.levels[column] = clamped.ready
        entries = self._in_order(step.result, step.entries)
        picks = [(column, stride) for column, _, stride in step.picks]
        return held(observed.picked(table[:1], entries, picks), len(entries))

    def _deliver(self, step: Deliver) -> None:
        own = step.leaf.result.batched
        tables = self._case_tables if own else self.common.tables
        number = int(tables.starts.searchsorted(step.leaf.start))
        factor = self._inverse_total()
        if not step.leaf.log:
            divisor = tables.divisors[[number]]
            divisor = divisor if own else self._export(("divisor", number), divisor)
            factor = self.circuit.each(Op.DIVIDE, factor, divisor)
        derivatives = self.circuit.each(Op.SUM, self._held[step.source].entries, factor)
        columns = step.start + self._in_order(step.source, step.entries)
        (self._results if own else self._gradients).append((columns, derivatives))

    def _inverse_total(self) -> Cells:
        if "inverse" not in self._exported:
            self._exported["inverse"] = self.circuit.each(Op.DIVIDE, ONE, self._total())
        return self._exported["inverse"]

    def _total(self) -> Cells:
        assert self._plan.total is not None
        return self._for_cases(self._plan.total).firsts

    def _finish(self) -> None:
        circuit, plan, total = self.circuit, self._plan, self._total()
        kinds = set(map(type, plan.steps))
        if Emit in kinds or Seed in kinds:
            results = self._by_column(self._results, plan.marginal_columns)
        else:
            results = self._chosen.all()[: plan.marginal_columns]
        gradients = self._by_column(self._gradients, plan.gradient_columns)
        circuit.report(Op.TALLY_LOG, total, Cells(np.ones(1, np.int64)))
        # Trust overrules every doubt, and only the sure cases are collected, so both come last.
        circuit.fence()
        write = Op.WRITE_LOG if self._log and Emit in kinds else Op.WRITE
        circuit.report(write, results, total if Emit in kinds else ONE)
        if Seed in kinds:
            circuit.report(Op.COLLECT, gradients)
        else:
            circuit.report(Op.TRUST, total, constant("least_trusted"))

    def _by_column(self, parts: Sequence[tuple[np.ndarray, Cells]], count: int) -> Cells:
        columns = np.concatenate([np.zeros(0, np.int64), *[columns for columns, _ in parts]])
        columns, sums = self.circuit.summed_by(columns, joined([cells for _, cells in parts]))
        return scattered(sums, columns, count)


def _spans(plan: Plan, batched: bool) -> TableSpans:
    ends: dict[int, int] = {}
    spans = []
    for step in plan.steps:
        if isinstance(step, Gather) and step.result.batched == batched:
            if id(step.entries) not in ends:
                ends[id(step.entries)] = int(step.entries.max()) + 1
            spans.append((step.start, ends[id(step.entries)], step.log))
        elif isinstance(step, Lookup) and not batched:
            spans.append((step.start, step.size, step.log))
    starts, sizes, logs = np.array(spans, np.int64).reshape(-1, 3).T
    return TableSpans(starts, sizes, logs > 0)

"""Bringing tables into a circuit as weights, scaled so that none is over 1."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchbp.backends.triton.circuit import (
    ONE,
    SHARED,
    ZERO,
    Cells,
    Circuit,
    Constants,
    Op,
    constant,
    joined,
    region,
    runs,
)
from torchbp.graphs.ragged import count_within
from torchbp.plan.passing import TableSpans


class Admitted(NamedTuple):
    """Distinct tables, end to end in the order of their starts."""

    starts: np.ndarray  # Of each table, among the columns of its input.
    sizes: np.ndarray
    logs: np.ndarray
    firsts: np.ndarray  # Of each table, among `weights`.
    weights: Cells
    divisors: Cells  # Of each table: what its entries were divided by, or 1 if they were logs.

    def columns(self) -> np.ndarray:
        """Of each weight, in the input."""
        return self.starts.repeat(self.sizes) + count_within(self.sizes)

    def first_of(self, starts: np.ndarray | int) -> np.ndarray:
        return self.firsts[self.starts.searchsorted(starts)]

    def moved(self, move: Callable[[Cells], Cells]) -> "Admitted":
        return self._replace(weights=move(self.weights), divisors=move(self.divisors))


def admit(circuit: Circuit, given: Cells, spans: TableSpans, only_down: bool = False) -> Admitted:
    """`given` are the input's columns. Each use of a table tallies its scale.

    `only_down` leaves CPTs as they are, so that their products stay probabilities.
    """
    starts, table_of, uses = np.unique(spans.starts, return_inverse=True, return_counts=True)
    sizes, logs = np.zeros(len(starts), np.int64), np.zeros(len(starts), bool)
    np.maximum.at(sizes, table_of, spans.sizes)
    logs[table_of] = spans.logs
    weights = region(circuit.buffer(int(sizes.sum())), int(sizes.sum()))
    firsts = np.cumsum(sizes) - sizes
    admitted = Admitted(starts, sizes, logs, firsts, weights, ONE.repeated(len(starts)))
    entries = given[admitted.columns()]

    for chosen, scale, tally, floor in (
        (logs, Op.EXP, Op.TALLY, ZERO if only_down else constant("minus_infinity")),
        (~logs, Op.DIVIDE, Op.TALLY_LOG, ONE if only_down else ZERO),
    ):
        if chosen.any():
            peaks = circuit.apply(Op.PEAK, runs(sizes[chosen], starts[chosen]), given[:1], floor)
            peaks, own = peaks.spread(np.arange(chosen.sum())), chosen.repeat(sizes)
            circuit.each(scale, entries[own], peaks.repeated(sizes[chosen]), weights[own])
            circuit.report(tally, peaks, Cells(uses[chosen]))
            if scale == Op.DIVIDE:
                admitted.divisors.at[chosen] = peaks.at
    return admitted.moved(lambda cells: Cells(cells.at, circuit.levels))


class Common:
    """The circuit of what is the same for all cases. It runs once, as one case whose columns are
    the plan's `shared` input, and some of its cells become the shared cells of other circuits."""

    def __init__(self, spans: TableSpans, only_down: bool) -> None:
        self.circuit = Circuit()
        self.columns = int((spans.starts + spans.sizes).max(initial=0))
        given = self.circuit.read(Op.READ, self.columns)
        self.tables = admit(self.circuit, given, spans, only_down)
        self._exports: list[Cells] = []
        self._next = SHARED + len(Constants._fields)

    def export(self, cells: Cells) -> Cells:
        """Their addresses for other circuits. A constant keeps the one that it has."""
        addresses, own = cells.at.copy(), cells.at >= 0
        self._exports.append(exported := cells[own])
        addresses[own] = self._next + np.arange(len(exported))
        self._next += len(exported)
        return Cells(addresses)

    @property
    def exports(self) -> Cells:
        return joined(self._exports)

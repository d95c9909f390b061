"""Lowering the steps that read other entries for each case: lookups and choices."""

import math
from collections.abc import Sequence

import numpy as np

from torchbp.backends.triton.circuit import (
    NOTHING,
    ONE,
    Cells,
    Circuit,
    Op,
    pattern,
    run_of,
    scattered,
)
from torchbp.plan.selection import choices_of
from torchbp.plan.steps import Select


class States:
    """A buffer with a cell for each of some variables' states, filled as they become known."""

    def __init__(self, circuit: Circuit, count: int) -> None:
        self._circuit, self._count, self._first = circuit, count, circuit.buffer(count)
        self.levels: dict[int, int] = {}  # Of those that are known.

    def cell(self, number: int) -> Cells:
        return Cells(np.array([self._first + number]))

    def picked(self, table: Cells, entries: np.ndarray, picks: Sequence[Sequence[int]]) -> Cells:
        """Some entries of a table, moved on by a stride for each (number, stride) of `picks`."""
        ready = max([self.levels[number] for number, _ in picks], default=0)
        terms = np.array(picks, np.int64).reshape(-1, 2)
        rows = pattern(terms, np.arange(len(entries)), 0, len(picks), 0, entries)
        states = Cells(self.cell(0).at, ready) if picks else NOTHING
        return self._circuit.apply(Op.PICK, rows, states, table).spread(np.arange(len(entries)))

    def all(self) -> Cells:
        """With 0 for those that have no choice."""
        known = np.array(list(self.levels), np.int64)
        cells = Cells(self._first + known, max(self.levels.values(), default=0))
        return scattered(cells, known, self._count)


def select(
    circuit: Circuit,
    step: Select,
    sizes: Sequence[int],
    operands: tuple[Cells, Cells],
    states: States,
    per_case: Cells,
) -> None:
    """Chooses one variable after another, so that no thread walks all their settings together."""
    given, options = choices_of(step, sizes)
    left, right = [
        states.picked(table, options[:, side], [(v, by[side]) for v, *by in given if by[side]])
        for side, table in enumerate(operands)
    ]
    scope, reduce = step.result.scope, Op.MAX if step.draw is None else Op.SUM
    # The weights of the settings of the first variable, of the first two, and so on.
    pyramid = [circuit.each(Op.SUM, left, right)]
    for variable in reversed(scope[1:]):
        firsts = pyramid[0][:: sizes[variable]]
        pyramid.insert(0, circuit.apply(reduce, run_of(sizes[variable]), firsts, ONE))

    for turn, (variable, weights) in enumerate(zip(scope, pyramid, strict=True)):
        shape = [sizes[v] for v in scope[: turn + 1]]
        if turn:
            picks = [(v, math.prod(shape[i + 1 :])) for i, v in enumerate(scope[:turn])]
            weights = states.picked(weights[:1], np.arange(shape[-1]), picks)
        op, row, threshold = Op.ARGMAX, run_of(shape[-1]), NOTHING
        if step.draw is not None:
            uniform = per_case[[step.draw + variable - scope[0]]]
            op, threshold = Op.DRAW, circuit.apply(Op.SUM, row, weights[:1], uniform)
        chosen = circuit.apply(op, row, weights[:1], threshold, states.cell(variable))
        states.levels[variable] = chosen.ready

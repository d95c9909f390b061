"""What lowering a plan and lowering a stencil share: the steps between the inputs and outputs."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from torchbp.backends.storage import Terms, stored_size
from torchbp.backends.triton.assembly import ROW_BYTES, TERM_BYTES
from torchbp.backends.triton.circuit import (
    ONE,
    Cells,
    Circuit,
    Op,
    Pattern,
    part_length,
    pattern,
    run_of,
)
from torchbp.plan.steps import (
    Add,
    Axis,
    Contract,
    Deliver,
    Emit,
    Gather,
    Maximise,
    Plan,
    Seed,
    Select,
    Support,
    axes_of,
)

# Cells for each entry, in the steps that take more than one.
_CELLS_PER_ENTRY = {Deliver: 2, Seed: 4, Select: 4}


class Held(NamedTuple):
    """An operand at each of some places."""

    firsts: Cells
    size: int
    stride: int = 1

    @property
    def entries(self) -> Cells:
        """`[places * size]`"""
        return self.firsts.spread(np.arange(self.size) * self.stride)


def held(entries: Cells, size: int) -> Held:
    """For `[places * size]` cells that are side by side in one buffer."""
    return Held(entries[::size] if size else ONE, size)


class Steps:
    """Adds the arithmetic of steps to circuits, and remembers the patterns that it has made."""

    def __init__(self) -> None:
        self._pattern = cache(_contraction_pattern)

    def combine(
        self, circuit: Circuit, step: Contract | Add, sizes: Sequence[int], left: Held, right: Held
    ) -> Held:
        if isinstance(step, Add):
            return held(circuit.each(Op.ADD, left.entries, right.entries), left.size)
        rows = self._pattern(*_kind(step, sizes), left.stride, right.stride)
        op = Op.MAX if isinstance(step, Maximise) else Op.SUM
        return Held(circuit.apply(op, rows, left.firsts, right.firsts), len(rows.rows))


def gathered(circuit: Circuit, firsts: Cells, entries: np.ndarray, stride: int = 1) -> Held:
    """Some entries of a table at each place. They are copied only if they are out of order."""
    if _in_order(entries):
        return Held(firsts, len(entries), stride)
    return held(circuit.copy(firsts.spread(entries * stride)), len(entries))


def _in_order(entries: np.ndarray) -> bool:
    return len(entries) > 0 and bool((entries == np.arange(len(entries))).all())


def total_of(circuit: Circuit, source: Held) -> Cells:
    return circuit.apply(Op.SUM, run_of(source.size, source.stride), source.firsts, ONE)


def normalised(circuit: Circuit, source: Held, into: Cells | None = None) -> Cells:
    totals = total_of(circuit, source).repeated(source.size)
    return circuit.each(Op.DIVIDE, source.entries, totals, into)


def seeded(circuit: Circuit, source: Held, given: Cells, of_logs: bool) -> Cells:
    """The derivative with respect to `source`, times its total, from those `given` with respect to
    its shares p: g - sum(g p). Where they are with respect to the logs, g is them over p."""
    shares = normalised(circuit, source)
    if of_logs:
        given = circuit.each(Op.DIVIDE, given, shares)
    means = total_of(circuit, held(circuit.each(Op.SUM, given, shares), source.size))
    return circuit.each(Op.SUBTRACT, given, means.repeated(source.size))


class Size(NamedTuple):
    """Of a plan's steps at one place, known before any circuit is built."""

    multiply_adds: int
    cells: int  # An upper bound, since slots are reused.
    terms: int

    @property
    def table_bytes(self) -> int:
        return ROW_BYTES * self.cells + TERM_BYTES * self.terms


def size_of(plan: Plan) -> Size:
    counted, multiply_adds, cells, terms = cache(_count_terms), 0, 0, 0
    for step in plan.steps:
        entries = stored_size(plan.size(step[0].scope), step[0].support)
        if isinstance(step, Contract):
            work, listed = counted(*_kind(step, plan.sizes))
            multiply_adds, terms = multiply_adds + work, terms + listed
            part = part_length(entries, work // max(entries, 1))
            cells += entries + (work // (part - 1) if part else 0)
        elif not (isinstance(step, Gather) and step.result.batched and _in_order(step.entries)):
            cells += _CELLS_PER_ENTRY.get(type(step), 1) * entries + isinstance(step, Emit)
    return Size(multiply_adds, cells, terms)


def _kind(
    step: Contract, sizes: Sequence[int]
) -> tuple[tuple[Axis, ...], tuple[Support | None, ...]]:
    return axes_of(step, sizes), tuple([operand.support for operand in step])


def _repeating(axes: Sequence[Axis], supports: Iterable[Support | None]) -> tuple[Terms, list[int]]:
    """Rows that differ only along the result's dense axes share their terms."""
    terms = Terms(axes, list(supports))
    repeated = [index for index in terms.dense if axes[index][1]]
    for index in repeated:
        terms.shape[index] = 1
    return terms, repeated


def _count_terms(axes: Sequence[Axis], supports: Iterable[Support | None]) -> tuple[int, int]:
    terms, repeated = _repeating(axes, supports)
    return terms.multiply_adds, terms.multiply_adds // math.prod([axes[i][0] for i in repeated])


def _contraction_pattern(
    axes: Sequence[Axis], supports: Iterable[Support | None], left_stride: int, right_stride: int
) -> Pattern:
    terms, repeated = _repeating(axes, supports)
    results, lengths, lefts, rights = terms.rows()
    result, left, right, _ = terms.offsets(repeated).T[..., None]
    return pattern(
        np.stack([lefts * left_stride, rights * right_stride], 1),
        result + results,
        np.cumsum(lengths) - lengths,
        lengths,
        left * left_stride,
        right * right_stride,
    )

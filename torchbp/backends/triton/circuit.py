"""Circuits: a plan as rows of arithmetic on cells, each of which holds one number for each case.

A row has a result, a left and a right address. A row with terms also has a left and a right offset
from those for each term. Rows are in levels, and no row reads or writes a cell that another row of
its level writes. So all the rows of a level may run at once, on any threads.

A circuit is the same in every arithmetic. Addresses from `SHARED` up to 0 are read-only cells that
are the same for all cases, and the first of them are the `Constants`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from torchbp.graphs.ragged import count_within

SHARED = -(2**30)
# Fewer rows than this leave threads idle.
_FEW_ROWS = 256


class Op(IntEnum):
    # Over the terms.
    SUM = 0  # of left * right
    MAX = 1  # of left * right
    PEAK = 2  # The largest left or right, which may be logs.
    ARGMAX = 3  # The number of the term with the largest left.
    DRAW = 4  # The number of the last term whose left is not 0 and starts at or before right.
    PICK = 5  # The cell at the right address, moved on by each left times its right offset.
    SEND = 6  # Damp the lefts, normalised, into the rights. The result is the opposite message.
    # Of one left and one right.
    DIVIDE = 7  # 0 where right is.
    ADD = 8
    SUBTRACT = 9
    GATE = 10  # left, but 0 where right is.
    EXP = 11  # of left - right
    TRUST = 12  # Declare the case sure if left exceeds right.
    # The next three are about the column with the row's number.
    WRITE = 13  # left, but NaN where right is 0.
    WRITE_LOG = 14
    COLLECT = 15  # The sum of left over the sure cases.
    # In place of a right address, these have a whole number.
    INDICATE = 16  # 1 if left is that state, or -1.
    CLAMP = 17  # left, held within so many states.
    TALLY = 18  # Add so many times left to the log total.
    TALLY_LOG = 19  # The same for the log of left.
    # These have no operands.
    READ_INDEX = 20  # The column with the row's number.
    READ = 21
    JUDGE = 22  # Count a sweep, and stop the cases that are done.


class Constants(NamedTuple):
    zero: float = 0.0
    one: float = 1.0
    minus_infinity: float = -math.inf
    least_trusted: float = math.inf
    damping: float = 0.0
    undamped: float = 1.0  # 1 - damping, found before rounding to float32.
    least_change: float = 0.0  # A smaller change to a message counts as none.


@dataclass(frozen=True, slots=True, eq=False)
class Cells:
    at: np.ndarray  # Their addresses.
    ready: int = 0  # The level that fills the last of them.

    def __len__(self) -> int:
        return len(self.at)

    def __getitem__(self, chosen: Any) -> "Cells":
        return Cells(self.at[chosen], self.ready)

    def spread(self, offsets: np.ndarray) -> "Cells":
        """`[cells * offsets]`: the cells at some offsets from each of these."""
        return Cells((self.at[:, None] + offsets).ravel(), self.ready)

    def repeated(self, counts: int | np.ndarray) -> "Cells":
        return Cells(self.at.repeat(counts), self.ready)


def region(start: int, count: int) -> Cells:
    return Cells(start + np.arange(count))


def joined(parts: Sequence[Cells]) -> Cells:
    addresses = np.concatenate([np.zeros(0, np.int64), *[part.at for part in parts]])
    return Cells(addresses, max([part.ready for part in parts], default=0))


def scattered(cells: Cells, places: np.ndarray, count: int) -> Cells:
    """`count` cells, with `cells` at `places` and zeros elsewhere."""
    addresses = ZERO.at.repeat(count)
    addresses[places] = cells.at
    return Cells(addresses, cells.ready)


def constant(name: str) -> Cells:
    return Cells(np.array([SHARED + Constants._fields.index(name)]))


ZERO, ONE = constant("zero"), constant("one")
# For the operand or result that a row does not have.
NOTHING = ZERO
RESULT, FIRST, LENGTH, LEFT, RIGHT = range(5)


@dataclass(frozen=True, eq=False)
class Pattern:
    """Rows whose addresses count from those of three operands."""

    rows: np.ndarray  # [rows, 5]: RESULT, the FIRST term, their LENGTH, LEFT and RIGHT
    terms: np.ndarray  # [terms, 2]
    _parts: dict[int, tuple["Pattern", "Pattern"]] = field(default_factory=dict)

    @cached_property
    def longest(self) -> int:
        return int(self.rows[:, LENGTH].max(initial=0))

    def in_parts(self, length: int) -> "tuple[Pattern, Pattern]":
        """Rows of at most `length` terms, and those that reduce their results."""
        if length not in self._parts:
            counts = -(-self.rows[:, LENGTH] // length)
            parts, done = self.rows.repeat(counts, 0), count_within(counts) * length
            parts[:, RESULT] = np.arange(len(parts))
            parts[:, FIRST] += done
            parts[:, LENGTH] = np.minimum(parts[:, LENGTH] - done, length)
            whole = runs(counts)
            whole.rows[:, RESULT] = self.rows[:, RESULT]
            self._parts[length] = Pattern(parts, self.terms), whole
        return self._parts[length]


def part_length(rows: int, longest: int) -> int | None:
    """Long rows are reduced in parts, which rounds less and gives more threads work."""
    length = 8 if rows < _FEW_ROWS else 64
    return length if longest > 2 * length else None


def pattern(terms: np.ndarray, *columns: np.ndarray | int) -> Pattern:
    """`columns` are those of `Pattern.rows`, and broadcast."""
    rows = np.stack(np.broadcast_arrays(*columns), -1, dtype=np.int64).reshape(-1, len(columns))
    return Pattern(rows, terms)


def runs(lengths: np.ndarray, starts: np.ndarray | None = None) -> Pattern:
    """Each row's terms are neighbouring lefts, with one right. By default they lie end to end."""
    starts = np.cumsum(lengths) - lengths if starts is None else starts
    terms = np.arange(lengths.max(initial=0))[:, None] * [1, 0]
    return pattern(terms, np.arange(len(lengths)), 0, lengths, starts, 0)


@lru_cache(maxsize=256)
def run_of(length: int, stride: int = 1) -> Pattern:
    """One such row."""
    return pattern(np.arange(length)[:, None] * [stride, 0], 0, 0, length, 0, 0)


Row = tuple[int, int, int, list[list[int]]]  # The result, left and right address, and the terms.


class Statement(NamedTuple):
    """A pattern at several places. The addresses are `[places]`, or one for them all."""

    level: int
    op: Op
    pattern: Pattern
    result: np.ndarray
    left: np.ndarray
    right: np.ndarray

    def rows(self) -> Iterator[Row]:
        roles, terms = (self.result, self.left, self.right), self.pattern.terms.tolist()
        for bases in np.stack(np.broadcast_arrays(*roles), 1).tolist():
            for result, first, length, left, right in self.pattern.rows.tolist():
                own = terms[first : first + length]
                yield bases[0] + result, bases[1] + left, bases[2] + right, own


class Circuit:
    """The first `lasting` cells keep their values from one circuit to the next, and their users
    keep order with `fence`. Every other cell is written once, and lies in one buffer with all that
    a row reaches from it."""

    def __init__(self, lasting: int = 0) -> None:
        self.lasting = lasting
        self.statements: list[Statement] = []
        self.bounds = [lasting]  # Of the buffers.
        self.levels = self._fence = 0

    def buffer(self, size: int) -> int:
        """The first address of a new one."""
        self.bounds.append(self.bounds[-1] + max(size, 1))
        return self.bounds[-2]

    def fence(self) -> None:
        """Everything after this comes after everything before it."""
        self._fence = self.levels

    def apply(
        self, op: Op, rows: Pattern, left: Cells, right: Cells, into: Cells | None = None
    ) -> Cells:
        """The first cell of the result at each place: by default, in a new buffer."""
        places, size = len(right) if len(left) == 1 else len(left), len(rows.rows)
        if op <= Op.PEAK and (length := part_length(places * size, rows.longest)):
            parts, whole = rows.in_parts(length)
            partial = self.apply(op, parts, left, right)
            return self.apply(op, whole, partial, right if op == Op.PEAK else ONE, into)
        if into is None:
            into = Cells(self.buffer(places * size) + size * np.arange(places))
        level = max(left.ready, right.ready, into.ready, self._fence) + 1
        if len(into) and places and size:
            self.statements.append(Statement(level, op, rows, into.at, left.at, right.at))
            self.levels = max(self.levels, level)
        return Cells(into.at, level)

    def each(self, op: Op, left: Cells, right: Cells, into: Cells | None = None) -> Cells:
        """Cell by cell. With `Op.SUM`, this is their product."""
        return self.apply(op, run_of(1), left, right, into)

    def copy(self, cells: Cells, into: Cells | None = None) -> Cells:
        return self.each(Op.SUM, cells, ONE, into)

    def read(self, op: Op, columns: int, into: Cells | None = None) -> Cells:
        """A circuit has one `READ` and one `READ_INDEX` at most."""
        return self.each(op, NOTHING.repeated(columns), NOTHING, into)

    def report(self, op: Op, left: Cells, right: Cells = ONE) -> None:
        """An operation that has no result."""
        self.each(op, left, right, NOTHING)

    def summed_by(self, keys: np.ndarray, cells: Cells) -> tuple[np.ndarray, Cells]:
        """The distinct keys, and for each the sum of its cells: a scatter with no races."""
        order = np.argsort(keys, kind="stable")
        distinct, counts = np.unique(keys, return_counts=True)
        if len(distinct) == len(keys):
            return distinct, cells[order]
        sums = self.apply(Op.SUM, runs(counts), self.copy(cells[order])[:1], ONE)
        return distinct, sums.spread(np.arange(len(distinct)))

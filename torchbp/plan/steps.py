"""Plans: flat lists of single-assignment steps, which see shapes and zeros but no values.

A plan reads three inputs and writes two outputs:

- `shared`, a vector that holds the tables common to all cases, and whose first entry is 1;
- `per_case`, `[cases, columns]`, which holds likelihoods and each case's own tables;
- `indices`, `[cases, columns]`, the observed states, with -1 for unobserved;
- `marginals`, `[cases, columns]`;
- `log_total`, `[cases]`, the log of the scalar operand `Plan.total`.

Every scope lists its variables in increasing order. So no step permutes axes, and the operands of a
contraction line up by broadcasting.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from torchbp.graphs.elimination import Scope


@dataclass(frozen=True, slots=True, eq=False)
class Support:
    """The entries of an operand that can matter. The rest are zero or are multiplied by zero."""

    mask: np.ndarray  # An axis for each variable, of length 1 where the mask does not depend on it.
    count: int  # Of the mask's true entries.


@dataclass(slots=True, eq=False)
class Operand:
    """A table that one step makes and later steps read. It is equal only to itself."""

    scope: Scope
    batched: bool  # Whether it differs from case to case.
    support: Support | None = None  # None where every entry matters.


class Gather(NamedTuple):
    """Read `result` from `per_case` if it is batched, or else from `shared`."""

    result: Operand
    start: int
    entries: np.ndarray  # The place of each entry of `result`, counted from `start`.
    log: bool  # Whether the input holds logs.


class Lookup(NamedTuple):
    """Read from `shared` the part of a table that each case's observations pick."""

    result: Operand
    start: int
    entries: np.ndarray
    log: bool
    size: int  # Of the whole table.
    picks: tuple[tuple[int, int, int], ...]  # A column of `indices`, its states and its stride.


class Indicate(NamedTuple):
    """1 for the state observed in a column of `indices`, or for every state if none is; else 0."""

    result: Operand
    column: int
    states: np.ndarray  # The state for which each entry of `result` stands.


class Contract(NamedTuple):
    """Multiply two operands and sum out every variable that `result` lacks.

    Each variable is in at least two of the three, so that any of them can be the result.
    """

    result: Operand
    left: Operand
    right: Operand


class Maximise(Contract):
    """The same, with the largest term in place of the sum."""


class Add(NamedTuple):
    """Of two operands with the scope and the support of `result`."""

    result: Operand
    left: Operand
    right: Operand


class Emit(NamedTuple):
    """Normalise `source` into the `width` columns of `marginals` that begin at `start`."""

    source: Operand
    start: int
    width: int
    entries: np.ndarray  # The column of each entry, counted from `start`. The others get 0.


class Select(NamedTuple):
    """Choose states for the variables of `result`, which holds their weights.

    The weights are `left` times `right`, at the states already chosen for all their other
    variables. Variable `v`'s state goes to column `v` of `marginals`.
    """

    result: Operand
    left: Operand
    right: Operand
    draw: int | None  # A column of `per_case` with a uniform draw; None picks the largest weight.


class Seed(NamedTuple):
    """The transpose of an `Emit`: the derivative with respect to `source`, times the total.

    The derivatives with respect to the emitted columns lie in `per_case` from `start` on. With no
    `source`, the one column holds the derivative with respect to the log total.
    """

    result: Operand
    source: Operand | None
    start: int
    entries: np.ndarray


class Deliver(NamedTuple):
    """The transpose of a `Gather`: add `source` over the total to columns of a gradient.

    A case's own gradient is its row of `marginals`. The shared one is summed over the cases.
    """

    source: Operand
    start: int
    entries: np.ndarray
    leaf: Gather


Leaf = Gather | Lookup | Indicate
Step = Leaf | Contract | Add | Emit | Select | Seed | Deliver


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    sizes: Sequence[int]  # How many states each variable has in this plan.
    steps: tuple[Step, ...]
    total: Operand | None
    index_columns: int
    per_case_columns: int
    marginal_columns: int
    gradient_columns: int = 0  # Of the shared gradient.
    # For each variable that has lost states, those that remain.
    states: Mapping[int, tuple[int, ...]] = field(default_factory=dict)

    def size(self, scope: Scope) -> int:
        return math.prod([self.sizes[variable] for variable in scope])


# The length of one axis of a contraction, and whether the result, left and right have it.
Axis = tuple[int, bool, bool, bool]


def axes_of(step: tuple[Operand, Operand, Operand], sizes: Sequence[int]) -> tuple[Axis, ...]:
    """A contraction without its variables' names, so that equal ones can share work."""
    result, left, right = step[0].scope, step[1].scope, step[2].scope
    return tuple([(sizes[v], v in result, v in left, v in right) for v in sorted({*left, *right})])


def operands_read(step: Step) -> tuple[Operand, ...]:
    if isinstance(step, (Contract, Add, Select)):
        return step.left, step.right
    return (step.source,) if isinstance(step, (Emit, Seed, Deliver)) and step.source else ()


def needed_steps(steps: Sequence[Step], total: Operand | None = None) -> list[Step]:
    """Those on which an output, or `total`, depends."""
    needed, kept = {total}, []
    for step in reversed(steps):
        if isinstance(step, Emit | Deliver) or step.result in needed:
            needed.update(operands_read(step))
            kept.append(step)
    return kept[::-1]


def spent_operands(steps: Sequence[Step], kept: Iterable[Operand | None]) -> list[list[Operand]]:
    """For each step, the operands that it makes or reads and that nothing later needs."""
    needed = set(kept)
    spent: list[list[Operand]] = []
    own: list[Operand]
    for step in reversed(steps):
        spent.append(own := [])
        for operand in step if isinstance(step, Contract) else (step[0], *operands_read(step)):
            if operand not in needed:
                own.append(operand)
                needed.add(operand)
    return spent[::-1]

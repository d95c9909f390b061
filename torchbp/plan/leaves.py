"""The leaves of a query's contraction tree: tables, evidence and a probe for each target."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from torchbp.graphs.elimination import Scope
from torchbp.plan.query import Query
from torchbp.plan.steps import Gather, Indicate, Leaf, Lookup, Operand
from torchbp.plan.zeros import possible_states


class Output(NamedTuple):
    """Where a leaf's posterior goes: the leaf times its derivative. A message is the derivative."""

    start: int
    width: int
    entries: np.ndarray
    message: bool


@dataclass(frozen=True, slots=True)
class Leaves:
    """Leaves over the possible states alone. A variable with one such state is in no scope."""

    sizes: list[int]
    states: dict[int, tuple[int, ...]]
    steps: list[Leaf]
    nonzero: dict[Operand, np.ndarray]  # Of the leaves whose zeros are structural.
    outputs: dict[Operand, list[Output]]


def make_leaves(query: Query) -> Leaves:
    possible = {v: tuple(states.tolist()) for v, states in possible_states(query.tables).items()}
    sizes = [len(possible[v]) if v in possible else size for v, size in enumerate(query.sizes)]
    leaves = Leaves(sizes, possible, [], {}, {})
    entries_of = cache(_entries)

    def read(variables: tuple[int, ...], cut: Collection[int] = ()) -> tuple[Scope, np.ndarray]:
        entries = entries_of(
            tuple([query.sizes[v] for v in variables]),
            tuple([(0,) if v in cut else possible.get(v) for v in variables]),
            tuple(sorted(range(len(variables)), key=variables.__getitem__)),
        )
        return tuple(sorted([v for v in variables if sizes[v] > 1 and v not in cut])), entries

    def add_ones(scope: Scope) -> Operand:
        entries = _zeros(math.prod([sizes[variable] for variable in scope]))
        leaves.steps.append(Gather(Operand(scope, query.stacked), 0, entries, log=False))
        return leaves.steps[-1].result

    for table in query.tables:
        variables, start, batched, log, nonzero = table
        whole = batched or len(variables) == 1 or query.cut.isdisjoint(variables)
        cut = [] if whole else [v for v in variables if v in query.cut and sizes[v] > 1]
        scope, entries = read(variables, cut)
        if cut:
            shape = [query.sizes[variable] for variable in variables]
            axes = tuple(map(variables.index, cut))
            picks = tuple(
                [(query.observed[variables[a]], shape[a], math.prod(shape[a + 1 :])) for a in axes]
            )
            result = Operand(scope, batched=True)
            leaves.steps.append(Lookup(result, start, entries, log, math.prod(shape), picks))
            if nonzero is not None:
                nonzero = np.broadcast_to(nonzero.any(axes, keepdims=True), shape)
        else:
            leaves.steps.append(Gather(Operand(scope, batched), start, entries, log))
        # A choice finds its weights by strides, which needs every entry stored.
        if nonzero is not None and query.chosen is None:
            mask = nonzero.take(entries).reshape([sizes[v] for v in scope])
            leaves.nonzero[leaves.steps[-1].result] = mask
    for variable, column in query.observed.items():
        scope, states = read((variable,))
        leaves.steps.append(Indicate(Operand(scope, not query.same_evidence), column, states))

    # Any leaf over a target's variables yields its posterior. Where there is none, ones do.
    leaf_over = {step.result.scope: step.result for step in leaves.steps}
    sent = [(query.tables[table].variables, leaves.steps[table].result) for table in query.messages]
    start = 0
    for variables, message in [*[(target, None) for target in query.targets], *sent]:
        scope, entries = read(variables)
        width = math.prod([query.sizes[variable] for variable in variables])
        leaf = message or leaf_over.get(scope) or add_ones(scope)
        leaves.outputs.setdefault(leaf, []).append(Output(start, width, entries, bool(message)))
        start += width

    # Where some are summed and others maximised, a leaf of its own keeps each of the latter until
    # its turn in the order.
    for variable in sorted(query.last):
        if sizes[variable] > 1:
            add_ones((variable,))

    # A variable is summed out where its last two leaves meet, so it needs two.
    uses = Counter([variable for step in leaves.steps for variable in step.result.scope])
    for variable in query.variables:
        for _ in range(2 - uses[variable] if sizes[variable] > 1 else 0):
            add_ones((variable,))
    while len(leaves.steps) < 2:
        add_ones(())
    return leaves


def _entries(
    shape: tuple[int, ...], kept: tuple[tuple[int, ...] | None, ...], axes: tuple[int, ...]
) -> np.ndarray:
    """The row-major places of a table's `kept` states, with its axes reordered as `axes`."""
    places = np.arange(math.prod(shape)).reshape(shape)
    for axis, states in enumerate(kept):
        if states is not None:
            places = places.take(states, axis)
    return places.transpose(axes).ravel()


@cache
def _zeros(size: int) -> np.ndarray:
    return np.broadcast_to(np.int64(0), size)

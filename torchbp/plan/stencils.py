"""Stacking: clusters of one shape share one small plan, a stencil, and differ only in addresses.

A stencil's steps name ports in place of columns: `Gather.start`, `Indicate.column` and `Emit.start`
are each the number of a port. Entry `e` of a port lies at its address plus `e` times its stride.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from torchbp.graphs.ragged import Ragged, count_within
from torchbp.plan.lowering import make_plan
from torchbp.plan.query import Query, Table
from torchbp.plan.steps import Contract, Emit, Maximise, Plan


class Use(IntEnum):
    """What a port does. The state holds each case's messages and evidence, normalised."""

    TABLE = 0  # Reads `shared`.
    LOG_TABLE = 1
    CASE_TABLE = 2  # Reads `per_case`.
    CASE_LOG_TABLE = 3
    INDEX = 4  # Reads `indices`.
    RECEIVE = 5  # Reads the state.
    SEND = 6  # Damps into the state the derivative with respect to the port before.
    SET = 7  # Writes a posterior to the state.
    REPORT = 8  # Writes a posterior to `marginals`.


class Port(NamedTuple):
    use: Use
    axes: tuple[int, ...]  # Of the cluster.
    stride: int


# Every stencil's port 0 has address 0, where `shared` holds the 1 from which probes are made.
_ONE = Port(Use.TABLE, (), 0)
_EXPECTED_CASES = 1_000
_LARGEST_REMEMBERED = 4096


class Stencil(NamedTuple):
    plan: Plan
    ports: tuple[Port, ...]
    sign: int  # With which its log total enters the case's. With 0 it has no total.


@dataclass(frozen=True, slots=True)
class Passes:
    """Batches, in order. Each is one stencil at `count` places, within one stage."""

    stencils: list[Stencil]
    stencil: np.ndarray
    stage: np.ndarray
    count: np.ndarray
    first: np.ndarray  # Where in `addresses` the batch's `[ports, count]` begin.
    addresses: np.ndarray

    def multiply_adds(self, of_stencil: Sequence[int]) -> int:
        return int(np.array(of_stencil, float)[self.stencil] @ self.count)

    def maximising(self) -> "Passes":
        """The same with the largest term in place of each sum. Normalising is still by sums."""
        return replace(self, stencils=[s._replace(plan=_maximising(s.plan)) for s in self.stencils])


class Ports(NamedTuple):
    """Many ports, as columns."""

    unit: np.ndarray  # The cluster, or the like, that has it.
    use: np.ndarray
    variables: Ragged
    address: np.ndarray
    stride: np.ndarray


def ports(
    unit: np.ndarray,
    use: np.ndarray | Use,
    variables: Ragged,
    address: np.ndarray,
    stride: np.ndarray | int = 1,
) -> Ports:
    use, stride = (np.broadcast_to(column, len(unit)) for column in (use, stride))
    return Ports(unit, use, variables, address, stride)


class Units:
    """Sets of variables with their ports, which are numbered in the order given."""

    def __init__(self, sizes: np.ndarray, scopes: Ragged, parts: Sequence[Ports]) -> None:
        self._shapes = scopes.looked_up(sizes)
        self._shape_kinds = self._shapes.kinds()
        columns = list(zip(*parts, strict=True))
        variables = Ragged.joined(columns.pop(2))
        self.unit, self.use, self.address, self.stride = map(np.concatenate, columns)
        by_unit = np.argsort(self.unit, kind="stable")
        self.ports_of = Ragged(by_unit, np.bincount(self.unit, minlength=len(scopes)))

        members = scopes.owners * len(sizes) + scopes.values
        order = np.argsort(members, kind="stable")
        wanted = np.repeat(self.unit, variables.lengths) * len(sizes) + variables.values
        axes = count_within(scopes.lengths)[order[members[order].searchsorted(wanted)]]
        self._axes = Ragged(axes, variables.lengths)
        # A message and a variable's evidence are received alike, but have different strides.
        strides, stride = np.unique(self.stride, return_inverse=True)
        self._port_kinds = (self._axes.kinds() * len(Use) + self.use) * len(strides) + stride

    def stack(
        self, units: np.ndarray, used: Ragged, stages: np.ndarray, signs: np.ndarray
    ) -> Passes:
        """Visit each of `units` in its stage, with the ports that its row of `used` lists."""
        shapes = self._shape_kinds[units] * 3 + signs + 1
        kinds = used.looked_up(self._port_kinds).kinds() * (shapes.max(initial=0) + 1) + shapes
        _, samples, stencil = np.unique(kinds, return_index=True, return_inverse=True)
        stencils = [
            _stencil(self._shapes[units[visit]], self._ports(used[visit]), int(signs[visit]))
            for visit in samples
        ]

        batches = stages * len(stencils) + stencil
        order = np.argsort(batches, kind="stable")
        opens = np.flatnonzero(np.diff(batches[order], prepend=-1))
        count, leaders = np.diff(opens, append=len(order)), order[opens]
        spans = count * (used.lengths[leaders] + 1)
        first = np.cumsum(spans) - spans
        place, step = np.empty_like(order), np.empty_like(order)
        place[order] = np.repeat(first, count) + count_within(count)
        step[order] = np.repeat(count, count)
        owners, port = used.owners, 1 + count_within(used.lengths)
        addresses = np.zeros(spans.sum(), np.int64)
        addresses[place[owners] + port * step[owners]] = self.address[used.values]
        return Passes(stencils, stencil[leaders], stages[leaders], count, first, addresses)

    def stack_all(self, signs: np.ndarray) -> Passes:
        """Visit every unit at once, with all its ports."""
        units = np.arange(len(self.ports_of))
        return self.stack(units, self.ports_of, np.zeros_like(units), signs)

    def _ports(self, numbers: Sequence[int]) -> tuple[Port, ...]:
        own = [Port(Use(self.use[n]), self._axes[n], int(self.stride[n])) for n in numbers]
        return _ONE, *own


def _stencil(sizes: tuple[int, ...], ports: tuple[Port, ...], sign: int) -> Stencil:
    # The plan of a large cluster holds large index arrays, which must not outlive its engine.
    plan = _remembered_plan if math.prod(sizes) <= _LARGEST_REMEMBERED else _plan
    return Stencil(plan(sizes, tuple([port[:2] for port in ports]), sign != 0), ports, sign)


def _maximising(plan: Plan) -> Plan:
    steps = [Maximise(*step) if isinstance(step, Contract) else step for step in plan.steps]
    return replace(plan, steps=tuple(steps))


def _plan(
    sizes: tuple[int, ...], ports: tuple[tuple[Use, tuple[int, ...]], ...], total: bool
) -> Plan:
    tables: list[Table] = []
    observed: dict[int, int] = {}
    targets: dict[int, tuple[int, ...]] = {}
    messages: dict[int, int] = {}
    for number, (use, axes) in enumerate(ports[1:], 1):
        if use == Use.INDEX:
            observed[axes[0]] = number
        elif use == Use.SEND:
            messages[number] = len(tables) - 1
        elif use in (Use.SET, Use.REPORT):
            targets[number] = axes
        else:
            tables.append(Table(axes, number, True, use in (Use.LOG_TABLE, Use.CASE_LOG_TABLE)))
    query = Query(
        sizes,
        range(len(sizes)),
        tables,
        observed,
        list(targets.values()),
        messages=list(messages.values()),
        total=total,
        stacked=True,
    )
    plan = make_plan(query, _EXPECTED_CASES)
    starts = sorted([step.start for step in plan.steps if isinstance(step, Emit)])
    port_at = dict(zip(starts, [*targets, *messages], strict=True))
    steps = [s._replace(start=port_at[s.start]) if isinstance(s, Emit) else s for s in plan.steps]
    return replace(plan, steps=tuple(steps))


_remembered_plan = lru_cache(maxsize=1024)(_plan)

"""Transposing message passing: each stencil's gradient, and the order in which to go back.

A sweep is cut into legs, in none of which a message is sent twice. Going back through a leg needs
only the states before and after it. These lie one after the other, and a port's address says which
of the two it means. A message's derivative is updated in place, at its usual address.
"""

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from torchbp.graphs.ragged import Ragged
from torchbp.plan.gradient import transposed_steps
from torchbp.plan.passing import Passing
from torchbp.plan.stencils import Passes, Stencil, Use
from torchbp.plan.steps import Emit, Gather, Seed, needed_steps

_AS_WEIGHTS = {Use.LOG_TABLE: Use.TABLE, Use.CASE_LOG_TABLE: Use.CASE_TABLE}


class Wanted(NamedTuple):
    """The inputs whose derivatives count, and whether those of the marginals are given."""

    shared: bool
    per_case: bool
    messages: bool
    of_marginals: bool


class Action(IntEnum):
    SET_UP = 0  # Into the state `target`.
    SWEEP = 1  # One leg, from `source` into `target`.
    # Each of these three leaves the derivative of the state before it.
    UNDO_SET_UP = 2
    UNDO_SWEEP = 3  # One leg, between `source` and the next state.
    UNDO_REPORT = 4  # Of the state `source`.
    COPY = 5  # From `source` into `target`.


class Reversal(NamedTuple):
    """Its tables are weights: whoever turns logs into those applies that link of the chain rule.

    Seeds and deliveries name ports, and a seed at port 0 is that of the total.
    """

    phases: tuple[Passes, ...]  # For each `Action` but the last. A transpose keeps the batches.
    legs: list[int]  # The first batch of each, and then the end of the last.


def reverse(passing: Passing, wanted: Wanted) -> Reversal:
    forward = [
        replace(phase, stencils=list(map(_on_weights, phase.stencils)))
        for phase in (passing.setup, passing.sweep, passing.report)
    ]
    setup, sweep, report = (
        replace(phase, stencils=[_transposed(stencil, wanted) for stencil in phase.stencils])
        for phase in forward
    )
    later = passing.state_columns
    legs, after = _legs(sweep, later)
    sweep = replace(sweep, addresses=sweep.addresses + later * after)
    return Reversal((*forward[:2], setup, sweep, report), legs)


def _on_weights(stencil: Stencil) -> Stencil:
    steps = [s._replace(log=False) if isinstance(s, Gather) else s for s in stencil.plan.steps]
    ports = [port._replace(use=_AS_WEIGHTS.get(port.use, port.use)) for port in stencil.ports]
    return Stencil(replace(stencil.plan, steps=tuple(steps)), tuple(ports), stencil.sign)


def _transposed(stencil: Stencil, wanted: Wanted) -> Stencil:
    plan, ports = stencil.plan, stencil.ports
    varying = {Use.RECEIVE: True, Use.TABLE: wanted.shared, Use.CASE_TABLE: wanted.per_case}
    steps = [
        step
        for step in plan.steps
        if wanted.of_marginals or not isinstance(step, Emit) or ports[step.start].use != Use.REPORT
    ]

    def varies(leaf: Gather) -> bool:
        # A constant message too replaces the one before it, and so ends that one's derivative.
        return wanted.messages or (leaf.start > 0 and varying[ports[leaf.start].use])

    steps = [
        step._replace(source=plan.total) if isinstance(step, Seed) and not step.source else step
        for step in transposed_steps(needed_steps(steps, plan.total), plan.total, varies)
    ]
    return stencil._replace(plan=replace(plan, steps=tuple(steps), marginal_columns=0))


def _uses(passes: Passes) -> np.ndarray:
    """Of each address."""
    uses = Ragged.of([[port.use for port in s.ports] for s in passes.stencils]).take(passes.stencil)
    return np.repeat(uses.values, passes.count[uses.owners])


def _legs(sweep: Passes, columns: int) -> tuple[list[int], np.ndarray]:
    """The legs, and for each address whether it reads a message sent earlier in its leg."""
    uses, count = _uses(sweep), len(sweep.count)
    batch = np.repeat(np.arange(count), np.diff(sweep.first, append=len(uses)))
    sends, receives = uses == Use.SEND, uses == Use.RECEIVE
    legs, sent = [0], sweep.addresses[sends]
    if len(np.unique(sent)) < len(sent):
        # Only a listed schedule repeats a message, and never within a stage.
        in_leg: set[int] = set()
        stages, firsts = np.unique(sweep.stage[batch[sends]], return_index=True)
        for stage, addresses in zip(stages, np.split(sent, firsts[1:]), strict=True):
            if not in_leg.isdisjoint(addresses.tolist()):
                legs.append(int(sweep.stage.searchsorted(stage)))
                in_leg.clear()
            in_leg.update(addresses.tolist())

    keys = np.searchsorted(legs, batch, "right") * columns + sweep.addresses
    order = np.argsort(keys[sends])
    sent, sent_at = keys[sends][order], sweep.stage[batch[sends]][order]
    match = sent.searchsorted(keys[receives]).clip(max=len(sent) - 1)
    after = np.zeros(len(uses), bool)
    earlier = sent_at[match] < sweep.stage[batch[receives]]
    after[receives] = (sent[match] == keys[receives]) & earlier
    return [*legs, count], after


class Move(NamedTuple):
    action: Action
    source: int
    target: int
    turn: int = 0  # How many legs come before this one.


def states_needed(turns: int, window: int) -> int:
    return window + 1 + max(turns - 1, 0) // window


def moves(turns: int, window: int, overlapping: bool) -> Iterator[Move]:
    """There and back through so many legs, from the messages in state 0.

    Every `window` legs there is a checkpoint, from which the states up to the next are made again.
    """
    yield Move(Action.SET_UP, 0, 0)
    checkpoints = max(turns - 1, 0) // window
    for turn in range(checkpoints * window):
        if turn % window == 0:
            yield Move(Action.COPY, 0, window + 1 + turn // window)
        if overlapping:
            yield Move(Action.COPY, 0, 1)
        yield Move(Action.SWEEP, int(overlapping), 0, turn)
    for part in range(checkpoints, -1, -1):
        if part < checkpoints:
            yield Move(Action.COPY, window + 1 + part, 0)
        span = list(enumerate(range(part * window, min((part + 1) * window, turns))))
        for state, turn in span:
            yield Move(Action.COPY, state, state + 1)
            yield Move(Action.SWEEP, state + (not overlapping), state + 1, turn)
        if part == checkpoints:
            yield Move(Action.UNDO_REPORT, len(span), 0)
        for state, turn in reversed(span):
            yield Move(Action.UNDO_SWEEP, state, 0, turn)
    yield Move(Action.UNDO_SET_UP, 0, 0)

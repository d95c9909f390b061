"""Running the gradient of message passing: there and back, through checkpoints of the state."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from torchbp.backends.base import Arithmetic, Inputs, Precision, Trip
from torchbp.backends.triton.launching import Matrices, Workspace, batches
from torchbp.backends.triton.passing import Programs, footprint
from torchbp.backends.triton.stencil_gradients import ReversalCircuits
from torchbp.plan.passing import Passing
from torchbp.plan.reversal import Action, Wanted, moves, states_needed

# The transposes of a stencil have about this many times its cells, and a wide cell these bytes.
_GROWTH, _CELL_BYTES = 3, 16


class TritonReversal:
    arithmetics: tuple[Arithmetic, ...] = Arithmetic.SCALED, Arithmetic.WIDE

    def __init__(self, passing: Passing, wanted: Wanted) -> None:
        self._passing, self._wanted = passing, wanted
        self._circuits = ReversalCircuits(passing, wanted)
        self._legs = [range(*ends) for ends in pairwise(self._circuits.legs)]
        table_bytes, cells = footprint(passing)
        self._table_bytes, self._cells = (1 + _GROWTH) * table_bytes, _GROWTH * cells
        self._programs: dict[torch.device, Programs] = {}

    def least_bytes(self, shared_entries: int, sweeps: int) -> int:
        cells = self._cells + 2 * shared_entries + self._history(sweeps)[1]
        return self._table_bytes + _CELL_BYTES * cells

    def run(
        self,
        inputs: Inputs,
        messages: Tensor | None,
        trip: Trip,
        arithmetic: Arithmetic,
        memory_limit: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        passing, circuits, device = self._passing, self._circuits, trip.seeds.device
        if device not in self._programs:
            self._programs[device] = Programs(passing, circuits, device)
        programs, precision = self._programs[device], Precision(arithmetic, torch.float64)
        shared = programs.shared(inputs.shared, precision, trip.damping, 0)
        undo_report = programs.of(circuits.undo_report, trip.log)
        undo_setup = programs.of(circuits.undo_setup)
        there = [programs.of(circuits.sweep, leg, False) for leg in self._legs]
        back = [programs.of(circuits.undo_sweep, leg) for leg in self._legs]

        cases, most = len(trip.sweeps), int(trip.sweeps.max())
        slots, (window, history) = (
            programs.slots(undo_report, undo_setup, *there, *back),
            self._history(most),
        )
        columns = passing.per_case_columns + passing.message_columns * self._wanted.messages
        own, summed = trip.seeds.new_empty(cases, columns), trip.seeds.new_zeros(len(inputs.shared))
        collected = circuits.common.columns * self._wanted.shared
        sure, room = own.new_empty(cases, dtype=torch.bool), memory_limit - self._table_bytes

        for span, tiles in batches(cases, slots + history, precision, room, device):
            workspace = Workspace(span.stop - span.start, slots, tiles, shared.cells, shared.sure)
            state, later = (
                workspace.cells.narrow(1, start, passing.state_columns)
                for start in circuits.regions[:2]
            )
            # No snapshot is ever changed, so a copy of one is the same tensor.
            states: dict[int, Tensor] = {}
            for action, source, target, turn in moves(most * len(there), window, overlapping=False):
                sweep, leg = divmod(turn, len(there))
                if action == Action.COPY:
                    states[target] = states[source]
                elif action == Action.SET_UP:
                    programs.set_up(workspace, inputs, messages, False, span)
                    states[target] = state.clone()
                elif action == Action.SWEEP:
                    workspace.active.copy_(trip.sweeps[span] > sweep)
                    state.copy_(states[target])
                    workspace.run(there[leg])
                    states[target] = state.clone()
                elif action == Action.UNDO_SWEEP:
                    workspace.active.copy_(trip.sweeps[span] > sweep)
                    state.copy_(states[source])
                    later.copy_(states[source + 1])
                    workspace.run(back[leg])
                elif action == Action.UNDO_REPORT:
                    workspace.active.fill_(1)
                    state.copy_(states[source])
                    workspace.run(undo_report, Matrices(given=trip.seeds[span]))
            workspace.active.fill_(1)
            results = Matrices(results=own[span])
            summed[:collected] += workspace.run(undo_setup, results, collects=collected)
            sure[span] = workspace.sure
            del workspace, state, later, states
        return summed, own, sure

    def _history(self, sweeps: int) -> tuple[int, int]:
        """The legs from one checkpoint to the next, and the cells of the states that are kept."""
        turns = sweeps * len(self._legs)
        window = math.isqrt(turns) + 1
        return window, (states_needed(turns, window) + 1) * self._passing.state_columns

"""Running the gradient of message passing through its kernel, in float64."""

import math
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from torchbp.backends.base import Arithmetic, Inputs, Precision, Trip
from torchbp.backends.fused.memory import CACHE_LINE, slot_dtype
from torchbp.backends.fused.passing_kernel import Job, Script
from torchbp.backends.fused.program import TILE
from torchbp.backends.fused.reversal_kernel import (
    MOVE,
    Gradients,
    GradientStore,
    pull_back_messages,
)
from torchbp.backends.fused.scaling import scaled_tables
from torchbp.backends.fused.scripts import Phases, suits_tiles
from torchbp.backends.fused.workers import borrow, count_workers, described, readable, share_out
from torchbp.plan.passing import Passing
from torchbp.plan.reversal import Action, Wanted, moves, reverse, states_needed

_ITEMSIZE = 8
_TINY = torch.finfo(torch.float64).tiny
# Keeping up to this many states, in up to this many bytes, spares a short run its checkpoints.
_SHORT_RUN, _SHORT_RUN_BYTES = 16, 2**26


class FusedReversal:
    arithmetics: tuple[Arithmetic, ...] = Arithmetic.PLAIN, Arithmetic.SCALED

    def __init__(self, passing: Passing, wanted: Wanted) -> None:
        self._passing = passing
        phases, self._legs = reverse(passing, wanted)
        self._phases = Phases(phases, suits_tiles(passing.sweep))
        self._firsts = np.cumsum([0, *[len(phase.count) for phase in phases]]).tolist()
        self._own_columns = passing.per_case_columns + passing.message_columns * wanted.messages
        self._scratch: list[np.ndarray] = []

    def least_bytes(self, shared_entries: int, sweeps: int) -> int:
        slots = self._layout(shared_entries, sweeps, 0)[2]
        return self._phases.table_bytes + _ITEMSIZE * (self._phases.slots + slots)

    def run(
        self,
        inputs: Inputs,
        messages: Tensor | None,
        trip: Trip,
        arithmetic: Arithmetic,
        memory_limit: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        passing, phases, counts = self._passing, self._phases, trip.sweeps.numpy()
        cases = len(counts)
        room, most = memory_limit - phases.table_bytes, int(counts.max())
        layout, window, slots = self._layout(len(inputs.shared), most, room // 2)
        width, lanes = phases.widths(cases, Precision(arithmetic, torch.float64), slots, room)
        size = _ITEMSIZE * (phases.slots * width + slots * lanes)

        shared = scaled_tables(inputs.shared.numpy()[None], passing.shared_tables)
        given = np.zeros((cases, 0)) if inputs.per_case is None else inputs.per_case.numpy()
        per_case = scaled_tables(given, passing.case_tables)
        weights = np.exp(shared.logs[0]).view(slot_dtype(arithmetic, np.float64, 1))
        case_weights = readable(torch.from_numpy(np.exp(per_case.logs)))
        indices, messages, seeds = map(readable, (inputs.indices, messages, trip.seeds))
        job = Job(
            described(indices, passing.index_columns),
            described(case_weights, passing.per_case_columns),
            described(messages, passing.message_columns),
            messages_out=0,
            marginals=0,
            log=trip.log,
            log_scale=0.0,
            sweeps=most,
            damping=float(trip.damping),
            # With any tolerance, a sweep leaves the messages of inactive cases alone.
            tolerance=float(counts.min() < most),
        )
        own = np.empty((cases, self._own_columns))
        sure = per_case.exact(_TINY) & shared.exact(_TINY)
        sums: list[np.ndarray] = []
        moves_for = cache(lambda sweeps: self._moves(sweeps, window, layout))
        longest = np.maximum.reduceat(counts, np.arange(0, cases, lanes)).tolist()

        def serve(spans: Iterator[tuple[int, int]], cancelled: np.ndarray) -> bool:
            memory = borrow(self._scratch, size)
            arrays = phases.memory(memory, arithmetic, np.float64, (width, lanes), slots, weights)
            sums.append(summed := np.zeros(len(weights)))
            gradients = Gradients(described(seeds, trip.seeds.shape[1]), counts, summed, own, sure)
            for start, stop in spans:
                for sweeps, blocks in groupby(longest[start // lanes : -(-stop // lanes)]):
                    span = start, min(start + lanes * len(list(blocks)), stop), cancelled
                    pull_back_messages(
                        arrays, self._script, layout, job, moves_for(sweeps), gradients, span
                    )
                    start = span[1]
            self._scratch.append(memory)
            return True

        if sure.any():
            work = sum(phases.work) + most * (phases.work[1] + phases.work[3])
            share_out(serve, cases, lanes, work, count_workers(len(longest), work, room // size))
        with np.errstate(over="ignore", invalid="ignore"):
            own[:, : passing.per_case_columns] *= per_case.slopes()
            summed = sum(sums) * shared.slopes()[0]
        return torch.from_numpy(summed), torch.from_numpy(own), torch.from_numpy(sure)

    @cached_property
    def _script(self) -> Script:
        """The addresses of the values, and then as many of their derivatives."""
        script = self._phases.script
        setup, sweep, report = self._passing.setup, self._passing.sweep, self._passing.report
        of_derivatives = [phase.addresses for phase in (setup, sweep, setup, sweep, report)]
        addresses = np.concatenate(
            [script.addresses, *of_derivatives], dtype=script.addresses.dtype
        )
        return script._replace(addresses=addresses, uniform=self._passing.messages.uniform())

    def _layout(
        self, shared_entries: int, sweeps: int, spare_bytes: int
    ) -> tuple[GradientStore, int, int]:
        """With the legs from one checkpoint to the next, and the slots in all."""
        passing, turns = self._passing, sweeps * (len(self._legs) - 1)
        columns = passing.state_columns
        affordable = min(spare_bytes, _SHORT_RUN_BYTES) // (CACHE_LINE * max(columns, 1))
        window = max(math.isqrt(turns) + 1, min(turns, _SHORT_RUN, affordable))
        lengths = [
            columns * passing.overlapping,
            columns,
            shared_entries,
            self._own_columns + TILE,
            states_needed(turns, window) * columns + TILE,
            passing.index_columns + TILE,
            passing.per_case_columns + TILE + 1,
            passing.marginal_columns + TILE,
        ]
        *starts, slots = np.cumsum([0, *lengths]).tolist()
        return GradientStore(columns, *starts), window, slots

    def _moves(self, sweeps: int, window: int, layout: GradientStore) -> np.ndarray:
        firsts, legs, rows = self._firsts, self._legs, []
        turns = sweeps * (len(legs) - 1)
        for action, source, target, turn in moves(turns, window, self._passing.overlapping):
            states = [layout.states + state * layout.state_columns for state in (source, target)]
            if action == Action.COPY:
                rows.append((0, 0, 0, *states, 0))
                continue
            start, stop, sweep = firsts[action], firsts[action + 1], -1
            if action in (Action.SWEEP, Action.UNDO_SWEEP):
                sweep, leg = divmod(turn, len(legs) - 1)
                start, stop = start + legs[leg], start + legs[leg + 1]
            batches = (stop - 1, start - 1, -1) if action > Action.SWEEP else (start, stop, 1)
            rows.append((*batches, *states, sweep))
        return np.array(rows, MOVE)

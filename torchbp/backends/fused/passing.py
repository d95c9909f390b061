"""Running message passing through its kernel."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torchbp.backends.base import Arithmetic, Inputs, Outputs, Precision, Request, Sweeping
from torchbp.backends.fused.memory import slot_dtype
from torchbp.backends.fused.passing_kernel import Job, Store, pass_maxima, pass_sums
from torchbp.backends.fused.program import TILE
from torchbp.backends.fused.scaling import scaled_tables
from torchbp.backends.fused.scripts import Phases, suits_tiles
from torchbp.backends.fused.workers import (
    ELEMENTS,
    borrow,
    count_workers,
    described,
    readable,
    share_out,
)
from torchbp.plan.passing import Passing


class FusedPassing:
    plain_pays = True

    def __init__(self, passing: Passing) -> None:
        self._passing = passing
        phases = passing.setup, passing.sweep, passing.report
        self._phases = Phases(phases, suits_tiles(passing.sweep))
        state = passing.state_columns + TILE
        indices = state * (1 + passing.overlapping)
        per_case = indices + passing.index_columns + TILE
        marginals = per_case + passing.per_case_columns + TILE
        self._layout = Store(
            passing.state_columns,
            state * passing.overlapping,
            indices,
            per_case,
            marginals,
            passing.marginal_columns,
        )
        self._store_slots = marginals + passing.marginal_columns + TILE
        self._scratch: list[np.ndarray] = []
        self._admitted: dict[Precision, tuple[Tensor, np.ndarray, np.ndarray, float, bool]] = {}

    def multiply_adds(self) -> int:
        of_stencil = [program.multiply_adds for program in self._phases.programs[1]]
        return self._passing.sweep.multiply_adds(of_stencil)

    def working_bytes(self, request: Request, cases: int = 1) -> tuple[int, int]:
        slots = self._phases.slots + self._store_slots
        return self._phases.table_bytes + request.precision.dtype.itemsize * slots, 0

    def run(
        self,
        inputs: Inputs,
        messages: Tensor | None,
        outputs: Outputs,
        request: Request,
        sweeping: Sweeping,
        memory_limit: int,
    ) -> Tensor | None:
        passing, (arithmetic, dtype), cases = self._passing, request.precision, len(outputs.sure)
        element, room = ELEMENTS[dtype], memory_limit - self._phases.table_bytes
        width, lanes = self._phases.widths(cases, request.precision, self._store_slots, room)
        size = dtype.itemsize * (self._phases.slots * width + self._store_slots * lanes)

        _, shared, uniform, log_scale, exact = self._shared(inputs.shared, request.precision)
        indices, per_case, messages = map(readable, (inputs.indices, inputs.per_case, messages))
        kept_shape = cases * sweeping.resumable, passing.message_columns
        kept = torch.from_numpy(np.empty(kept_shape, element))
        job = Job(
            described(indices, passing.index_columns),
            described(per_case, passing.per_case_columns),
            described(messages, passing.message_columns),
            kept.data_ptr() if kept.numel() else 0,
            outputs.marginals.data_ptr(),
            request.log,
            log_scale,
            sweeping.most * exact,
            float(sweeping.damping),
            float(sweeping.tolerance),
        )
        assert outputs.sweeps is not None
        results = outputs.log_total.numpy(), outputs.sure.numpy(), outputs.sweeps.numpy()
        script = self._phases.script._replace(uniform=uniform)
        pass_messages = pass_maxima if passing.maximises else pass_sums

        def serve(spans: Iterator[tuple[int, int]], cancelled: np.ndarray) -> bool:
            memory = borrow(self._scratch, size)
            arrays = self._phases.memory(
                memory, arithmetic, element, (width, lanes), self._store_slots, shared
            )
            for span in spans:
                pass_messages(arrays, script, self._layout, job, results, (*span, cancelled))
            self._scratch.append(memory)
            return True

        work = self._phases.work[0] + sweeping.most * self._phases.work[1] + self._phases.work[2]
        share_out(serve, cases, lanes, work, count_workers(-(-cases // lanes), work, room // size))
        outputs.sure.logical_and_(torch.tensor(exact))
        return kept if sweeping.resumable else None

    def _shared(
        self, shared: Tensor, precision: Precision
    ) -> tuple[Tensor, np.ndarray, np.ndarray, float, bool]:
        """`shared`; its tables scaled to peak at 1; uniform messages; the log of the scales taken
        out; and whether no entry underflowed."""
        if (admitted := self._admitted.get(precision)) and admitted[0] is shared:
            return admitted
        arithmetic, dtype = precision
        scaled = scaled_tables(shared.detach().numpy()[None], self._passing.shared_tables)
        values = scaled.logs[0]
        uniform, exact = self._passing.messages.uniform(), True
        if arithmetic == Arithmetic.WIDE:
            uniform = np.log(uniform)
        else:
            exact = bool(scaled.exact(torch.finfo(dtype).tiny)[0])
            values = np.exp(values)
        element = ELEMENTS[dtype]
        slots = values.astype(element).view(slot_dtype(arithmetic, element, 1))
        admitted = shared, slots, uniform.astype(element), float(scaled.log_scale[0]), exact
        self._admitted[precision] = admitted
        return admitted

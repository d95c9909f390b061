"""Running one plan through the kernel."""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch

from torchbp.backends.base import (
    Arithmetic,
    Inputs,
    Outputs,
    Precision,
    Request,
    least_trusted_total,
)
from torchbp.backends.fused.encoding import Results
from torchbp.backends.fused.kernel import (
    Job,
    Span,
    admit_tables,
    run_choices,
    run_gradient,
    run_sums,
)
from torchbp.backends.fused.memory import CACHE_LINE, slot_dtype
from torchbp.backends.fused.program import Program, is_small
from torchbp.backends.fused.semiring import HEADROOM_32, HEADROOM_64
from torchbp.backends.fused.workers import (
    BROAD_SLOT,
    ELEMENTS,
    borrow,
    count_workers,
    described,
    readable,
    share_out,
)
from torchbp.plan.steps import Plan, Seed, Select

# Broad slots pay even beyond the second-level cache, but not once they reach main memory.
_LARGEST_BROAD_WORKSPACE = 2**24


class FusedExecutable:
    def __init__(self, plan: Plan, scratch: list[np.ndarray]) -> None:
        """`scratch` holds idle workspaces."""
        self._program = Program(plan, bundled=not is_small(plan))
        small = self._program.slots * BROAD_SLOT <= _LARGEST_BROAD_WORKSPACE
        self.plain_pays = self._broad = small and not self._program.bundled
        self._plan = plan
        kinds = set(map(type, plan.steps))
        self._kernel = run_choices if Select in kinds else run_sums
        if Seed in kinds:
            self._kernel = run_gradient
        self._work = self._program.multiply_adds + 10 * len(plan.steps)
        self._scratch = scratch
        self._admitted: dict[Precision, tuple[torch.Tensor, np.ndarray]] = {}

    def working_bytes(self, cases: int, request: Request, memory_limit: int) -> int:
        itemsize = request.precision.dtype.itemsize
        lanes, workers = self._shape_of_work(cases, request.precision, memory_limit)
        return self._program.table_bytes + self._program.slots * lanes * itemsize * workers

    def multiply_adds(self) -> int:
        return self._program.multiply_adds

    def run(self, inputs: Inputs, outputs: Outputs, request: Request, memory_limit: int) -> bool:
        settled = self._run(inputs, outputs, request, memory_limit, sign=1.0)
        if outputs.gradient is not None and request.precision.arithmetic == Arithmetic.WIDE:
            # Logs have no sign, so the negative seeds take a run of their own.
            own, summed = torch.empty_like(outputs.marginals), torch.empty_like(outputs.gradient)
            negative = outputs._replace(marginals=own, gradient=summed)
            self._run(inputs, negative, request, memory_limit, sign=-1.0)
            outputs.marginals.sub_(own)
            outputs.gradient.sub_(summed)
        return settled

    def _run(
        self, inputs: Inputs, outputs: Outputs, request: Request, memory_limit: int, sign: float
    ) -> bool:
        plan, program, precision = self._plan, self._program, request.precision
        tables, cases = program.tables, len(outputs.log_total)
        lanes, workers = self._shape_of_work(cases, precision, memory_limit)
        slot = slot_dtype(precision.arithmetic, ELEMENTS[precision.dtype], lanes)
        indices, per_case = readable(inputs.indices), readable(inputs.per_case)
        results = Results(
            outputs.marginals.data_ptr(),
            plan.marginal_columns,
            outputs.log_total.data_ptr(),
            outputs.sure.data_ptr(),
            request.log,
            _least_trusted_log(precision, program.multiply_adds) if request.bounded else math.inf,
            sign,
        )
        matrices = (
            described(indices, plan.index_columns),
            described(per_case, plan.per_case_columns),
        )
        job = Job(tables.instructions, tables.code, program.layout, *matrices, results)
        shared = self._shared(inputs.shared, precision)
        gradients: dict[int, np.ndarray] = {}

        def serve(spans: Iterator[tuple[int, int]], cancelled: np.ndarray) -> bool:
            memory = borrow(self._scratch, program.slots * slot.itemsize)
            work = np.ndarray(program.slots, slot, memory)
            sums = np.zeros(plan.gradient_columns * program.collects)
            settled = fresh = True
            for start, stop in spans:
                gradients[start] = np.zeros(plan.gradient_columns)
                span = Span(start, stop, fresh, cancelled, gradients[start], sums)
                settled &= self._kernel(work, shared, job, span)
                fresh = False
            self._scratch.append(memory)
            return settled

        # Each span has a gradient of its own, which takes time to make and to add.
        settled = share_out(serve, cases, lanes, self._work, workers, 50 * plan.gradient_columns)
        if outputs.gradient is not None:
            # In the order of the cases, so that the sum does not depend on the threads' timing.
            summed = outputs.gradient.numpy()
            summed[:] = 0
            for start in sorted(gradients):
                summed += gradients[start]
        return settled

    def _shape_of_work(
        self, cases: int, precision: Precision, memory_limit: int
    ) -> tuple[int, int]:
        """The lanes in a block, and the number of threads."""
        slots, room = self._program.slots, memory_limit - self._program.table_bytes
        # Each width of each precision is one more kernel to compile. So plain arithmetic is always
        # broad, wide arithmetic never, and only scaled float64 has a single lane, but for memory.
        arithmetic, itemsize = precision.arithmetic, precision.dtype.itemsize
        filled = cases * itemsize >= BROAD_SLOT and arithmetic == Arithmetic.SCALED
        broad = self._broad and (filled or arithmetic == Arithmetic.PLAIN)
        single = cases <= 2 and precision == (Arithmetic.SCALED, torch.float64)
        if broad and slots * BROAD_SLOT <= room:
            slot_bytes = BROAD_SLOT
        elif not single and slots * CACHE_LINE <= room:
            slot_bytes = CACHE_LINE
        else:
            slot_bytes = itemsize
        lanes = slot_bytes // itemsize
        return lanes, count_workers(-(-cases // lanes), self._work, room // (slots * slot_bytes))

    def _shared(self, shared: torch.Tensor, precision: Precision) -> np.ndarray:
        """The shared tables as one-lane operands, made anew only when their values change."""
        source, admitted = self._admitted.get(precision, (None, None))
        if source is shared and admitted is not None:
            return admitted
        tables, (arithmetic, dtype) = self._program.tables, precision
        values = shared.detach().numpy()[tables.shared_sources]
        if arithmetic == Arithmetic.PLAIN:
            np.exp(values, out=values, where=tables.shared_logs)
        else:
            slots = values.view(slot_dtype(arithmetic, np.float64, 1))
            admit_tables(slots, tables.shared_tables, _headroom(dtype))
        if dtype == torch.float32:
            values[abs(values) < torch.finfo(dtype).tiny] = 0
        admitted = values.astype(ELEMENTS[dtype]).view(slot_dtype(arithmetic, ELEMENTS[dtype], 1))
        self._admitted[precision] = shared, admitted
        return admitted


@lru_cache(maxsize=1024)
def _least_trusted_log(precision: Precision, multiply_adds: int) -> float:
    arithmetic, dtype = precision
    least = math.log(least_trusted_total(torch.finfo(dtype).tiny, multiply_adds, dtype))
    return least - math.log(2) * (_headroom(dtype) - 2) * (arithmetic == Arithmetic.SCALED)


def _headroom(dtype: torch.dtype) -> int:
    return HEADROOM_64 if dtype == torch.float64 else HEADROOM_32

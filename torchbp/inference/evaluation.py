"""Running one call through one plan, a chunk of cases at a time."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from torchbp.backends.base import Arithmetic, Executable, Inputs, Outputs, Precision, Request
from torchbp.inference.bridge import Route, across_bridge
from torchbp.inference.engine import Answer
from torchbp.inference.evidence import check_indices
from torchbp.inference.gradients import pull_back
from torchbp.inference.job import Job
from torchbp.inference.planner import Prepared
from torchbp.inference.precision import DOUBLE, empty, empty_outputs, precisions
from torchbp.inference.results import Explanation
from torchbp.inference.transfer import to_device

# So few cases leave the vector lanes empty, and float64 then costs no more than float32.
_FEW_CASES = 2
_BROAD_BLOCK = 32
# A card's random numbers depend on how many are drawn at once, which free memory must not decide.
_MOST_DRAWS = 2**24


class Evaluation:
    """By default through the plan of the job's own shape; `prepared` may be a more general one."""

    def __init__(self, job: Job, prepared: Prepared | None = None) -> None:
        prepared = prepared or job.planner.prepared(job.shape)
        self.job, self.prepared = job, prepared
        _, call, snapshot, options, shape, log = job
        recorded = prepared.shape.watched
        # Logs and gradients need small numbers to be right in relation to their size.
        bounded = snapshot.structure.conditional and not log and not recorded
        for role in call.roles:
            bounded &= role.replaces is None
        self._request = Request(DOUBLE, log, bounded, recorded)

        self._few = call.rows <= _FEW_CASES and options.device.type == "cpu"
        wide = self._few or prepared.needs_float64
        self._dtype = torch.float64 if wide else call.working_dtype(options.dtype)
        plan = prepared.plan
        self._columns = plan.marginal_columns if plan else 0
        staged = len(shape.observed) + (plan.per_case_columns if plan else 0)
        self._length, self._room = options.chunks(
            call.rows, self._columns + staged, self._working_bytes
        )
        if shape.task == "draw":
            self._length = min(self._length, max(1, _MOST_DRAWS // max(self._columns, 1)))
        self.fits = self._fits(prepared.executable, self._request)

    def explanation(self, cases: int) -> Explanation:
        """In float64, which any case may need."""
        return self._explanation(self.prepared.executable, self._request, cases)

    def answer(self) -> Answer:
        if not self.fits:
            raise self.explanation(1).refusal()
        rows, (device, dtype, _) = self.job.call.rows, self.job.options
        if rows and (rows <= self._length or self.job.snapshot.differentiable):
            inputs, check = self._inputs(0, rows)
            if self.job.snapshot.differentiable and not self._request.differentiable:
                route = Route(partial(self._forward, check), self._backward, self._recorded)
                flat, log_total = across_bridge(route, inputs)
            else:
                flat, log_total = self._forward(check, inputs)
            return Answer(self._as_asked(flat, log_total), log_total.to(dtype))

        log_totals, sure = empty((rows,), dtype, device), empty((self._length,), torch.bool, device)
        sample = self._as_asked(log_totals.new_empty(0, self._columns), log_totals[:0])
        flats = empty((rows, sample.shape[1]), sample.dtype, device)
        shape = self.job.shape
        direct = shape.task == "sum" and self.prepared.shape.targets == shape.targets
        for start in range(0, rows, self._length):
            span = slice(start, min(start + self._length, rows))
            place = Outputs(flats[span], log_totals[span], sure[: span.stop - start])
            inputs, check = self._inputs(start, span.stop)
            flat, log_total = self._forward(check, inputs, place if direct else None)
            if flat is not place.marginals:
                self._as_asked(flat, log_total, place.marginals)
                place.log_total.copy_(log_total)
        if self.job.snapshot.differentiable:
            # An empty batch still has gradients, all zero.
            tables = [self.job.snapshot.shared, *[table.values for table in self.job.call.given]]
            zero = sum([part.flatten()[:0].sum().to(log_totals) for part in tables])
            flats, log_totals = flats + zero, log_totals + zero
        return Answer(flats, log_totals)

    def _inputs(self, start: int, stop: int) -> tuple[Inputs, Callable[[], None]]:
        """With a check of the indices, to be made if some case is not plainly possible."""
        _, call, snapshot, (device, _, _), shape, _ = self.job
        indices = call.indices_on(device, start, stop)
        check = partial(check_indices, indices, call.evidence, call.model, start)
        if self.prepared.shape.observed != shape.observed:
            indices = call.in_model_order(indices)
        per_case = call.per_case(start, stop, device) if call.given else None
        if shape.task == "draw":
            draws = call.uniform((stop - start, self._columns), self._dtype, device)
            per_case = draws if per_case is None else torch.cat([per_case, draws], 1)
        return Inputs(snapshot.shared, per_case, indices), check

    def _as_asked(self, flat: Tensor, log_total: Tensor, out: Tensor | None = None) -> Tensor:
        """From the plan's columns to the job's."""
        shape, plan, structure = self.job.shape, self.prepared.plan, self.job.snapshot.structure
        if shape.task == "sum":
            if self.prepared.shape.targets != shape.targets:
                flat = flat[:, structure.columns_of([variable for (variable,) in shape.targets])]
            return flat.to(self.job.options.dtype) if out is None else out.copy_(flat)
        assert plan is not None
        variables, chosen = structure.everything, flat[:, : len(structure.everything)]
        if shape.targets is not structure.all_targets:
            variables = tuple([variable for (variable,) in shape.targets])
            chosen = flat[:, list(variables)]
        if (impossible := (log_total == -math.inf).nonzero().flatten()).numel():
            chosen[impossible] = 0
        states = empty(tuple(chosen.shape), torch.int64, chosen.device) if out is None else out
        states.copy_(chosen)
        if plan.states and (columns := [c for c, v in enumerate(variables) if v in plan.states]):
            kept = [plan.states[variables[column]] for column in columns]
            firsts = accumulate(map(len, kept[:-1]), initial=0)
            numbers = torch.from_numpy(np.fromiter(chain(columns, firsts, *kept), np.int64))
            places, offsets, originals = to_device(numbers, states.device).tensor_split(
                [len(columns), 2 * len(columns)]
            )
            states[:, places] = originals[states[:, places] + offsets]
        return states.index_fill_(0, impossible, -1)

    def _forward(
        self, check: Callable[[], None], inputs: Inputs, outputs: Outputs | None = None
    ) -> tuple[Tensor, Tensor]:
        """Fill `outputs`, or return others in their place."""
        prepared, request = self.prepared, self._request
        if outputs is None:
            outputs = empty_outputs(
                inputs.indices.shape[0], self._columns, self._dtype, self.job.options.device
            )
        assert prepared.executable is not None
        # The fused backend has plain arithmetic only in broad blocks, which spares compilation.
        few = self._few or (prepared.shape.backend == "numba" and self.job.call.rows < _BROAD_BLOCK)
        plain = request.bounded and prepared.executable.plain_pays and not few
        rungs = precisions(self._dtype, plain)
        return prepared.ladder.answer(
            self._run, inputs, outputs, rungs, check, request.differentiable
        )[:2]

    def _run(self, inputs: Inputs, outputs: Outputs, precision: Precision) -> bool:
        request, executable = Request(precision, *self._request[1:]), self.prepared.executable
        if precision.arithmetic == Arithmetic.WIDE:
            self._require_room(executable, request)
        assert executable is not None
        return executable.run(inputs, outputs, request, self._room)

    def _backward(
        self, inputs: Inputs, seeds: Tensor, per_case: bool
    ) -> tuple[Tensor, Tensor | None]:
        planner, _, snapshot, options, _, log = self.job
        gradient, executable = planner.gradient(
            self.prepared, snapshot.varying, per_case, seeds.shape[1] > 1
        )
        self._require_room(executable, self._request)
        rungs = self.prepared.ladder.promising(precisions(self._dtype, plain=False))
        shared, own = pull_back(gradient, executable, inputs, seeds, rungs, log, options)
        return shared, own if own.shape[1] else None

    def _recorded(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        shape = self.prepared.shape._replace(backend="einsum", watched=True)
        evaluation = Evaluation(self.job, self.job.planner.prepared(shape))
        evaluation._require_room(evaluation.prepared.executable, evaluation._request)
        return evaluation._forward(lambda: None, inputs)

    def _working_bytes(self) -> int:
        if (executable := self.prepared.executable) is None:
            return 0
        limit = self.job.options.memory_limit
        return executable.working_bytes(self.job.call.rows, self._request, limit)

    def _fits(self, executable: Executable | None, request: Request) -> bool:
        limit = self.job.options.memory_limit
        return executable is not None and executable.working_bytes(1, request, limit) <= limit

    def _require_room(self, executable: Executable | None, request: Request) -> None:
        if not self._fits(executable, request):
            raise self._explanation(executable, request, 1).refusal()

    def _explanation(
        self, executable: Executable | None, request: Request, cases: int
    ) -> Explanation:
        cost, limit = self.prepared.cost, self.job.options.memory_limit
        return Explanation(
            backend=self.prepared.shape.backend,
            cases=cases,
            cliques=cost.cliques,
            width=cost.width,
            largest_clique=self.job.call.names(cost.largest_clique),
            largest_entries=cost.largest_entries,
            multiply_adds=self.prepared.work,
            peak_bytes=executable.working_bytes(cases, request, limit)
            if executable
            else 8 * cost.largest_entries,
            memory_limit=limit,
        )

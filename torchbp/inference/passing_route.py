"""Taking one chunk of message passing across the bridge to autograd."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchbp.backends.base import Inputs, Outputs, Precision, Request, Trip
from torchbp.backends.choice import reversal_for
from torchbp.inference.bridge import Route, across_bridge
from torchbp.inference.gradients import held_finite
from torchbp.inference.machine import Options
from torchbp.inference.precision import (
    Ladder,
    empty_outputs,
    precisions,
    put_rows,
    take_rows,
)
from torchbp.inference.rounds import (
    Prepared,
    Settings,
    cases_that_fit,
    run_rounds,
    split_warm_start,
)
from torchbp.plan.reversal import Wanted

_RUNGS = precisions(torch.float64, plain=False)


class Differentiation(NamedTuple):
    """What the backward pass needs to know of a call."""

    backend: str
    fused: Prepared
    in_torch: Callable[[], Prepared]  # The same passing, on the einsum backend.
    options: Options
    damping: float
    log: bool
    warm_start_varies: bool
    require_room: Callable[[int], None]  # Raises if so many bytes are too many.


def bridged(job: Differentiation, forward: Callable[[Inputs], Outputs], inputs: Inputs) -> Outputs:
    """`forward(inputs)`, with the derivatives of the sweeps that it runs for each case."""
    trail = _Trail(job, inputs.shared.requires_grad)
    route = Route(partial(trail.forward, forward), trail.backward, trail.recorded)
    flat, log_total = across_bridge(route, inputs)
    return Outputs(flat, log_total, torch.ones_like(trail.possible), trail.sweeps)


class _Trail:
    """Remembers how the forward pass went. Another arithmetic could stop at another sweep."""

    sweeps: Tensor
    possible: Tensor

    def __init__(self, job: Differentiation, shared_varies: bool) -> None:
        self._job, self._shared_varies = job, shared_varies

    def forward(self, run: Callable[[Inputs], Outputs], inputs: Inputs) -> tuple[Tensor, Tensor]:
        flat, log_total, _, sweeps, _ = run(inputs)
        assert sweeps is not None
        self.sweeps, self.possible = sweeps, log_total > -math.inf
        return flat, log_total

    def backward(
        self, inputs: Inputs, seeds: Tensor, per_case: bool
    ) -> tuple[Tensor, Tensor | None]:
        job, passing, sweeps = self._job, self._job.fused.passing, self.sweeps.abs()
        wanted = Wanted(self._shared_varies, per_case, job.warm_start_varies, seeds.shape[1] > 1)
        reversal = job.fused.reversals.get(
            wanted, lambda: reversal_for(passing, wanted, job.backend)
        )
        job.require_room(reversal.least_bytes(len(inputs.shared), int(sweeps.max())))
        if inputs.per_case is not None:
            inputs = inputs._replace(per_case=inputs.per_case.double())
        columns = 0 if inputs.per_case is None else inputs.per_case.shape[1]
        shared = torch.zeros_like(inputs.shared)
        seeds = seeds.double()
        own = seeds.new_zeros(len(seeds), columns)

        rows = (self.possible & seeds.any(1)).nonzero().flatten()
        rows = rows[sweeps[rows].argsort(stable=True)]
        for arithmetic in reversal.arithmetics:
            if len(rows):
                trip = Trip(sweeps[rows], job.damping, job.log, seeds[rows])
                some, messages = split_warm_start(passing, take_rows(inputs, rows))
                summed, found, sure = reversal.run(
                    some, messages, trip, arithmetic, job.options.memory_limit
                )
                shared += summed.to(shared.device)
                own[rows[sure], : found.shape[1]] = found[sure]
                rows = rows[~sure]
        for group in self._groups(rows):
            summed, own[group] = self._by_autograd(take_rows(inputs, group), group, seeds[group])
            shared += summed
        dtype = job.options.dtype
        shared, own = (
            held_finite(shared, inputs.shared, dtype),
            held_finite(own, inputs.per_case, dtype),
        )
        return shared, own if per_case else None

    def recorded(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        cases, columns = len(inputs.indices), self._job.fused.passing.marginal_columns
        outputs = Outputs(
            self.possible.new_zeros((cases, columns), dtype=torch.float64),
            self.possible.new_full((cases,), -math.inf, dtype=torch.float64),
            torch.ones_like(self.possible),
        )
        for group in self._groups(self.possible.nonzero().flatten()):
            found = self._in_torch(take_rows(inputs, group), group, _RUNGS)
            put_rows(outputs, group, found)
        return outputs[:2]

    def _groups(self, rows: Tensor) -> list[Tensor]:
        """Cases that ran equally many sweeps, no more at a time than torch has room for."""
        if not len(rows):
            return []
        options, sweeps = self._job.options, self.sweeps[rows].abs()
        least, per_case = self._job.in_torch().executable.working_bytes(self._request())
        self._job.require_room(least)
        length = cases_that_fit(per_case, options.memory_limit, options.device)
        return [group for count in sweeps.unique() for group in rows[sweeps == count].split(length)]

    def _request(self) -> Request:
        return Request(_RUNGS[-1], self._job.log, bounded=False, differentiable=True)

    def _in_torch(self, inputs: Inputs, group: Tensor, rungs: tuple[Precision, ...]) -> Outputs:
        job, prepared = self._job, self._job.in_torch()
        settings = Settings(abs(int(self.sweeps[group[0]])), job.damping)
        run = partial(run_rounds, prepared, self._request(), settings, job.options.memory_limit)
        blank = empty_outputs(
            len(group), prepared.passing.marginal_columns, torch.float64, job.options.device, True
        )
        return Ladder().answer(run, inputs, blank, rungs, lambda: None, differentiable=True)

    @torch.enable_grad()
    def _by_autograd(self, inputs: Inputs, group: Tensor, seeds: Tensor) -> tuple[Tensor, ...]:
        shared = inputs.shared.detach().requires_grad_()
        own = seeds.new_zeros(len(group), 0) if inputs.per_case is None else inputs.per_case
        own = own.detach().requires_grad_()
        flat, log_total, *_ = self._in_torch(
            Inputs(shared, own, inputs.indices), group, _RUNGS[-1:]
        )
        results = torch.cat([log_total[:, None], flat], 1)[:, : seeds.shape[1]]
        if not results.requires_grad:
            return torch.zeros_like(shared), torch.zeros_like(own)
        return torch.autograd.grad(results, [shared, own], seeds, materialize_grads=True)

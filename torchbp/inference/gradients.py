"""Running a gradient plan: each case in the cheapest arithmetic that is sure of it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torchbp.backends.base import Executable, Inputs, Precision, Request
from torchbp.inference.machine import Options
from torchbp.inference.precision import empty_outputs, take_rows
from torchbp.plan.gradient import GradientPlan


def pull_back(
    gradient: GradientPlan,
    executable: Executable,
    inputs: Inputs,
    seeds: Tensor,
    rungs: Sequence[Precision],
    log: bool,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """The derivatives with respect to `shared`, and to `per_case` if the plan makes them."""
    plan, cases, device = gradient.plan, len(seeds), options.device
    summed = torch.zeros(plan.gradient_columns, dtype=torch.float64, device=device)
    first = Request(rungs[0], log, bounded=False, differentiable=False)
    length, room = options.chunks(
        cases,
        plan.per_case_columns + plan.marginal_columns,
        partial(executable.working_bytes, cases, first, options.memory_limit),
    )

    def climb(inputs: Inputs, rungs: Sequence[Precision]) -> Tensor:
        assert inputs.per_case is not None
        dtype, found = rungs[0].dtype, torch.empty_like(summed)
        outputs = empty_outputs(len(inputs.indices), plan.marginal_columns, dtype, device)
        own, _, sure, *_ = outputs = outputs._replace(gradient=found)
        request = first._replace(precision=rungs[0])
        narrowed = inputs._replace(per_case=inputs.per_case.to(dtype))
        settled = executable.run(narrowed, outputs, request, room)
        summed.add_(found)
        if settled or not len(rows := (~sure).nonzero().flatten()):
            return own
        return own.double().index_copy_(0, rows, climb(take_rows(inputs, rows), rungs[1:]).double())

    parts = []
    for start in range(0, cases, length):
        rows = slice(start, start + length)
        columns = (
            seeds[rows]
            if inputs.per_case is None
            else torch.cat([inputs.per_case[rows], seeds[rows]], 1)
        )
        parts.append(climb(Inputs(inputs.shared, columns, inputs.indices[rows]), rungs))
    shared = torch.zeros_like(inputs.shared)
    places = torch.from_numpy(gradient.shared_places).to(shared.device)
    shared.index_copy_(0, places, summed.to(shared.device))
    per_case = parts[0] if len(parts) == 1 else torch.cat(parts)
    given = inputs.per_case if plan.marginal_columns else None
    shared = held_finite(shared, inputs.shared, options.dtype)
    return shared, held_finite(per_case, given, options.dtype)


def held_finite(gradient: Tensor, given: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The derivative with respect to a zero of `given` can pass any range. Held within `dtype`'s,
    it gives 0 and not NaN when the chain rule multiplies it by that zero."""
    if gradient.dtype != torch.float64 or given is None:
        return gradient
    largest = torch.finfo(given.dtype).max / 4, torch.finfo(dtype).max / 4
    if not gradient.numel() or (gradient.is_cpu and abs(gradient.numpy()).max() < min(largest)):
        return gradient
    elsewhere, at_zeros = (gradient.clamp(-bound, bound) for bound in largest)
    return at_zeros.where(given == 0, elsewhere)

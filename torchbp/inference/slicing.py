"""Slicing: running each case once for each possible setting of the variables that a plan cuts out.

Each slice needs less memory than the whole, and the slices of one case fill the lanes and threads.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torchbp.errors import IntractableError
from torchbp.inference.engine import Answer
from torchbp.inference.evaluation import Evaluation
from torchbp.inference.job import Job
from torchbp.inference.planner import Prepared
from torchbp.plan.cost import best_cuts
from torchbp.plan.narrowing import PossibleStates

# Slicing to fit may take this many multiply-adds for each case, which is up to an hour.
_MOST_WORK = 2 * 10**12
_SLICES_AT_ONCE = 1024
# Slices are weighed by differences of logs. Up to this size, float32 logs move a marginal by 2e-6.
_LARGEST_FLOAT32_LOG = 128


def slices_that_fit(whole: Evaluation) -> Prepared:
    """The plan of one slice, which cuts as few more variables as `memory_limit` allows."""
    one_slice, count = whole, 1
    while (work := one_slice.prepared.work * count) <= _MOST_WORK:
        if one_slice.fits:
            return one_slice.prepared
        job, prepared, cost = one_slice.job, one_slice.prepared, one_slice.explanation(1)
        more, enough = [], count * cost.peak_bytes / cost.memory_limit
        for variable in best_cuts(prepared.cost, prepared.sizes, job.sliceable - job.shape.cut):
            more.append(variable)
            if (count := count * job.sizes[variable]) >= enough:
                break
        one_slice = Evaluation(job.cutting(more))
        if not more or one_slice.explanation(1).peak_bytes >= cost.peak_bytes:
            raise whole.explanation(1).refusal()
    raise IntractableError(
        f"{whole.explanation(1).refusal()} In slices that fit, it would take at least "
        f"{work:.1e} multiply-adds."
    )


def has_large_logs(log_totals: Tensor) -> bool:
    return bool(log_totals.nan_to_num(neginf=0).abs().max() > _LARGEST_FLOAT32_LOG)


def answer_in_slices(
    job: Job, prepared: Prepared, possible: PossibleStates, rows: np.ndarray, large_logs: bool
) -> Answer:
    """For some `rows` of a call whose columns of indices are the first of the plan's."""
    observed, cases = prepared.shape.observed, torch.from_numpy(rows)
    indices = job.call.indices(0, job.call.rows)[cases].int()
    indices = torch.nn.functional.pad(indices, (0, len(observed) - indices.shape[1]), value=-1)
    job = job.reshaped(observed=observed)

    def run(some: Tensor, states: Tensor, dtype: torch.dtype) -> Answer:
        call, options = job.call.taken(some, states, observed), job.options._replace(dtype=dtype)
        return Evaluation(job._replace(call=call, options=options), prepared).answer()

    variables, dtype = sorted(prepared.shape.cut - possible.always), job.options.dtype
    if not variables:
        return run(cases, indices, dtype)
    settings, columns = possible.settings(variables, rows), list(map(observed.index, variables))
    if len(settings) == len(rows):
        indices[:, columns] = indices.new_tensor(settings.between(0, len(rows))[1])
        return run(cases, indices, dtype)

    assert prepared.plan is not None
    width = prepared.plan.marginal_columns + prepared.plan.per_case_columns + len(observed)
    at_once, _ = job.options.chunks(_SLICES_AT_ONCE, width)
    first_dtype = torch.float64 if large_logs or prepared.needs_float64 else dtype
    finished: list[Answer] = []
    unfinished: Answer | None = None
    for start in range(0, len(settings), at_once):
        numbers, states = settings.between(start, start + at_once + 1)
        owners = torch.from_numpy(numbers[:at_once])
        sliced = indices[owners]
        sliced[:, columns] = sliced.new_tensor(states[:at_once])
        for trying in dict.fromkeys([first_dtype, torch.float64]):
            slices = run(cases[owners], sliced, trying)
            flat, log_total = _merged(job, slices, owners - owners[0], unfinished)
            if not has_large_logs(log_total):
                break
        done = len(flat) - int(len(numbers) > at_once and numbers[-1] == numbers[-2])
        unfinished = Answer(flat[done:], log_total[done:])
        whole = flat[:done].to(dtype) if job.shape.task == "sum" else flat[:done]
        finished.append(Answer(whole, log_total[:done].to(dtype)))
    flats, log_totals, *_ = zip(*finished, strict=True)
    return Answer(torch.cat(flats), torch.cat(log_totals))


def _merged(
    job: Job, slices: Answer, owners: Tensor, earlier: Answer | None
) -> tuple[Tensor, Tensor]:
    """One row for each owner, in float64. A row of `earlier` counts as a slice of the first."""
    flats, log_totals, count = slices.flat, slices.log_total.double(), int(owners[-1]) + 1
    if earlier is not None:
        owners = torch.nn.functional.pad(owners, (len(earlier.flat), 0))
        flats = torch.cat([earlier.flat, flats])
        log_totals = torch.cat([earlier.log_total, log_totals])
    owners, task = owners.to(flats.device), job.shape.task
    log_total = (_largest if task == "max" else _log_sum)(log_totals, owners, count)
    impossible = (log_total == -math.inf)[:, None]
    if task == "sum":
        flats = flats.double().index_fill_(0, (log_totals == -math.inf).nonzero().flatten(), 0)
        weights = (log_totals - log_total[owners])[:, None]
        if job.log:
            return _log_sum(flats.add_(weights), owners, count), log_total
        return _sum(flats.mul_(weights.exp()), owners, count), log_total
    if task == "draw":
        # Adding Gumbel noise makes the largest a draw in proportion to the totals.
        uniform = job.call.uniform(tuple(log_totals.shape), log_totals.dtype, log_totals.device)
        log_totals = log_totals - (-uniform.clamp_min(1e-300).log()).log()
    best = log_totals == _largest(log_totals, owners, count)[owners]
    chosen = _largest(torch.arange(len(owners), device=owners.device) * best, owners, count)
    return flats[chosen].masked_fill(impossible, -1), log_total


# Each takes the rows of `values` that have one owner to one of `count` rows.


def _sum(values: Tensor, owners: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, owners, values)


def _largest(values: Tensor, owners: Tensor, count: int) -> Tensor:
    places = owners.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    blank = values.new_empty(count, *values.shape[1:])
    return blank.scatter_reduce_(0, places, values, "amax", include_self=False)


def _log_sum(values: Tensor, owners: Tensor, count: int) -> Tensor:
    peaks = _largest(values, owners, count).nan_to_num(neginf=0)
    return _sum((values - peaks[owners]).exp(), owners, count).log() + peaks

"""Slicing: running each case once for each setting of some variables, and merging the answers.

Each slice needs less memory than the whole, and the slices of one case fill the lanes and threads.
"""

import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from torchbp.errors import IntractableError
from torchbp.inference.engine import Answer
from torchbp.inference.evaluation import Evaluation
from torchbp.inference.job import Job
from torchbp.inference.planner import BLOCK
from torchbp.plan.cost import best_cuts

# Slicing to fill the lanes may multiply the work by this much.
_MOST_OVERHEAD = 2.5
# Slicing to fit may take this many multiply-adds for each case, which is up to an hour.
_MOST_WORK = 2 * 10**12
_SLICES_AT_ONCE = 4096


def answer_perhaps_in_slices(whole: Evaluation) -> Answer:
    job, work = whole.job, whole.prepared.work
    if not whole.fits:
        return _answer(*_slices_that_fit(whole))
    lanes_are_idle = job.call.rows * 4 <= BLOCK and job.shape.backend == "numba"
    if lanes_are_idle and job.repays_planning(work / 2):
        variables = _variables_to_slice(whole, least=2 * BLOCK)
        one_slice = Evaluation(job.cutting(variables))
        cheap = one_slice.prepared.work * _count(job, variables) <= _MOST_OVERHEAD * work
        if variables and cheap and one_slice.fits:
            return _answer(one_slice, variables)
    return whole.answer()


def _count(job: Job, variables: Collection[int]) -> int:
    return math.prod([job.sizes[variable] for variable in variables])


def _variables_to_slice(evaluation: Evaluation, least: float) -> list[int]:
    """Those that save most, until they make `least` slices or there are no more."""
    job, prepared = evaluation.job, evaluation.prepared
    allowed = set(job.snapshot.structure.everything) - job.shape.cut
    if job.shape.task == "max":
        # A maximum over the slices of a summed variable would be wrong.
        allowed &= {variable for (variable,) in job.shape.targets}
    variables: list[int] = []
    for variable in best_cuts(prepared.cost, prepared.sizes, (), allowed):
        variables.append(variable)
        if _count(job, variables) >= least:
            break
    return variables


def _slices_that_fit(whole: Evaluation) -> tuple[Evaluation, list[int]]:
    one_slice, variables = whole, list[int]()
    while (work := one_slice.prepared.work * _count(whole.job, variables)) <= _MOST_WORK:
        if one_slice.fits:
            return one_slice, variables
        cost = one_slice.explanation(1)
        more = _variables_to_slice(one_slice, cost.peak_bytes / cost.memory_limit)
        one_slice, variables = Evaluation(one_slice.job.cutting(more)), variables + more
        if not more or one_slice.explanation(1).peak_bytes >= cost.peak_bytes:
            raise whole.explanation(1).refusal()
    raise IntractableError(
        f"{whole.explanation(1).refusal()} In slices that fit, it would take at least "
        f"{work:.1e} multiply-adds."
    )


def _answer(one_slice: Evaluation, variables: list[int]) -> Answer:
    """In float64, since the slices' weights are differences of large logs."""
    dtype, plan = one_slice.job.options.dtype, one_slice.prepared.plan
    job = one_slice.job._replace(options=one_slice.job.options._replace(dtype=torch.float64))
    assert plan is not None
    at_once, _ = job.options.chunks(_SLICES_AT_ONCE, plan.marginal_columns + plan.index_columns)
    count, flats, log_totals = _count(job, variables), [], []
    for cases in torch.arange(job.call.rows, device="cpu").split(max(1, at_once // count)):
        so_far: list[tuple[Tensor, Tensor]] = []
        for first in range(0, count, at_once):
            slices = _run(job, cases, variables, np.arange(first, min(first + at_once, count)))
            flat, log_total = (torch.cat(parts, 1) for parts in zip(slices, *so_far, strict=True))
            so_far = [_merged(job, flat, log_total)]
        flats.append(so_far[0][0][:, 0])
        log_totals.append(so_far[0][1][:, 0])
    flat = torch.cat(flats)
    return Answer(
        flat.to(dtype) if job.shape.task == "sum" else flat, torch.cat(log_totals).to(dtype)
    )


def _run(
    job: Job, cases: Tensor, variables: list[int], slices: np.ndarray
) -> tuple[Tensor, Tensor]:
    """`[cases, slices, columns]` and `[cases, slices]`."""
    observed = job.shape.observed
    indices = job.call.indices(int(cases[0]), int(cases[-1]) + 1).long()
    indices = torch.nn.functional.pad(indices, (0, len(observed) - indices.shape[1]), value=-1)
    indices = indices[:, None].repeat(1, len(slices), 1)
    states = np.stack(np.unravel_index(slices, [job.sizes[variable] for variable in variables]), 1)
    columns, settings = list(map(observed.index, variables)), indices.new_tensor(states)
    agrees = ((indices[..., columns] == settings) | (indices[..., columns] < 0)).all(-1)
    indices[..., columns] = settings

    call = job.call.taken(cases.repeat_interleave(len(slices)), indices.flatten(0, 1), observed)
    flat, log_total, *_ = Evaluation(job._replace(call=call)).answer()
    log_total = log_total.view(agrees.shape).where(agrees.to(flat.device), -math.inf)
    return flat.unflatten(0, agrees.shape), log_total


def _merged(job: Job, flats: Tensor, log_totals: Tensor) -> tuple[Tensor, Tensor]:
    """The same shapes as `_run` gives, with one slice."""
    task = job.shape.task
    log_total = (torch.amax if task == "max" else torch.logsumexp)(log_totals, 1, keepdim=True)
    if task == "sum":
        weights = (log_totals - log_total)[..., None]
        flats = flats.masked_fill(weights == -math.inf, 0)
        flat = (flats + weights).logsumexp(1) if job.log else (flats * weights.exp()).sum(1)
        return flat[:, None], log_total
    if task == "draw":
        # Adding Gumbel noise makes the largest a draw in proportion to the totals.
        uniform = job.call.uniform(tuple(log_totals.shape), log_totals.dtype, log_totals.device)
        log_totals = log_totals - (-uniform.clamp_min(1e-300).log()).log()
    chosen = flats[torch.arange(len(flats)), log_totals.argmax(1)]
    return chosen.masked_fill(log_total == -math.inf, -1)[:, None], log_total

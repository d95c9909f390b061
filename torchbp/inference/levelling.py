"""Huge logs, such as masks of -1e30, beside which float64 loses the digits of ordinary ones.

A constant added to a table of logs changes nothing but the log total. So a call in which such logs
may matter is answered again, with each such table peaking at 0.
"""

import math
from collections.abc import Callable
from copy import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchbp.errors import EvidenceError
from torchbp.graphs.ragged import count_within
from torchbp.inference.call import Call
from torchbp.inference.engine import Answer, Snapshot
from torchbp.inference.given_tables import GivenTable
from torchbp.inference.precision import HUGE_LOG, has_huge_logs
from torchbp.models.factor import first_bad_entry

# Beside a log of this size, float64 moves a marginal by 1e-5.
_UNRESOLVED = 2**36
# Sums of logs no lower than this stay finite.
_LOWEST = -1e300

# Answers a call, with results of the dtype given.
Solve = Callable[[Call, Snapshot, torch.dtype], Answer]


def solve_levelled(
    solve: Solve, call: Call, snapshot: Snapshot, dtype: torch.dtype, compares: bool
) -> Answer:
    """`compares` says that the answer weighs states against each other, as a total does not."""
    answer = solve(call, snapshot, dtype)
    if not _needs_levelling(call, snapshot, answer.log_total):
        return answer

    call, snapshot, heights = _levelled(call, snapshot)
    flat, log_total, *rest = solve(call, snapshot, torch.float64)
    if compares or snapshot.differentiable or call.relative:
        _require_resolved(log_total, call)
    # A possible case keeps a finite total.
    most = torch.finfo(dtype).max
    restored = (log_total + heights.clamp(-most, most).to(log_total.device)).clamp(-most, most)
    log_total = restored.where(log_total > -math.inf, -math.inf)
    return Answer(flat.to(answer.flat.dtype), log_total.to(dtype), *rest)


def _needs_levelling(call: Call, snapshot: Snapshot, log_totals: Tensor) -> bool:
    """A mask matters only if it shows in the total, but a huge positive log can hide one there."""
    given, has_logs = [t for t in call.given if t.role.log], snapshot.structure.has_logs
    if not (call.rows and (given or has_logs)):
        return False
    if any(table.towers for table in given):
        return True
    if has_logs and first_bad_entry(snapshot.shared, log=True, ceiling=HUGE_LOG) is not None:
        return True
    logs = [snapshot.shared, *[table.values for table in given]]
    shows = call.relative or has_huge_logs(log_totals)
    return shows and any(has_huge_logs(part.nan_to_num(neginf=0)) for part in logs)


def _levelled(call: Call, snapshot: Snapshot) -> tuple[Call, Snapshot, Tensor]:
    """With `[cases]`: what is to be added to the log totals."""
    call, (shared, height) = copy(call), _levelled_shared(call, snapshot)
    heights = shared.new_full((call.rows,), 0 if call.relative else height)
    call.given, sizes = list(call.given), snapshot.structure.sizes
    indices = call.in_model_order(call.indices(0, call.evidence.cases or 1))
    for number, table in enumerate(call.given):
        if table.role.log and table.role.per_case:
            call.given[number], own = _levelled_given(table, indices, call.evidence.cases, sizes)
            if table.role.replaces is None or not call.relative:
                heights += own.to(heights.device)
    return call, snapshot._replace(shared=shared), heights


def _levelled_shared(call: Call, snapshot: Snapshot) -> tuple[Tensor, float]:
    """With what that takes from every log total."""
    structure, shared = snapshot.structure, snapshot.shared
    tables = (structure.tables | structure.given_tables(call.roles)[0]).values()
    logs = [table for table in tables if table.log and not table.batched]
    sizes = np.array([math.prod([structure.sizes[v] for v in t.variables]) for t in logs], int)
    places = np.array([table.start for table in logs], int).repeat(sizes) + count_within(sizes)
    entries, owners = (
        torch.from_numpy(numbers).to(shared.device)
        for numbers in (places, np.arange(len(logs)).repeat(sizes))
    )
    peaks = _peaks(shared[None, entries], owners, len(logs))[0]
    shifts = torch.zeros_like(shared).index_put((entries,), peaks[owners])
    return _lowered(shared, shifts), float(peaks.sum())


def _levelled_given(
    table: GivenTable, indices: Tensor, observed_cases: int | None, sizes: list[int]
) -> tuple[GivenTable, Tensor]:
    """With `[cases or 1]`: what that takes from the log totals.

    `indices` is the evidence, `[observed_cases or 1, variables]`.
    """
    logs, cases, variables = table.values.double(), table.cases, list(table.role.variables)
    owners = torch.zeros(logs.shape[1], dtype=torch.int64, device=logs.device)
    if table.role.replaces is None:
        # An observed state is the peak of its likelihoods, whatever the others hold.
        counts = np.array([sizes[variable] for variable in variables])
        owners = owners.new_tensor(np.arange(len(counts)).repeat(counts))
        observed = indices[:, variables].to(logs.device)[:, owners]
        allowed = (observed < 0) | (observed == owners.new_tensor(count_within(counts)))
        logs, cases = logs.where(allowed, -math.inf), cases or observed_cases
    peaks = _peaks(logs, owners, max(len(variables), 1))
    return replace(table, values=_lowered(logs, peaks[:, owners]), cases=cases), peaks.sum(1)


def _lowered(logs: Tensor, peaks: Tensor) -> Tensor:
    return (logs - peaks).clamp_min(_LOWEST).where(logs > -math.inf, -math.inf)


def _peaks(logs: Tensor, owners: Tensor, count: int) -> Tensor:
    """`[rows, count]`: the largest of each owner's columns where that is huge, and otherwise 0."""
    blank = logs.new_full((len(logs), count), -math.inf)
    peaks = blank.scatter_reduce(1, owners.expand_as(logs), logs.detach(), "amax")
    return peaks.where((peaks.abs() > HUGE_LOG) & peaks.isfinite(), 0)


def _require_resolved(log_totals: Tensor, call: Call) -> None:
    sizes = log_totals.detach().nan_to_num(neginf=0)
    if len(rows := (sizes.abs() > _UNRESOLVED).nonzero()):
        case = int(rows[0] if call.numbers is None else call.numbers[int(rows[0])])
        place = "The evidence" if call.cases is None else f"Case {case}: the evidence"
        raise EvidenceError(
            f"{place} leaves only assignments with a log weight near {float(sizes[rows[0]]):.3g}, "
            "too large for them to be told apart. Give -inf for what is impossible, and a log "
            "above -1e9 for what is only unlikely."
        )

"""Answering each case in the cheapest arithmetic that is sure of it."""

import math
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from torchbp.backends.base import Arithmetic, Inputs, Outputs, Precision

# Runs a plan on some cases at a precision, as `Executable.run` does.
Run = Callable[[Inputs, Outputs, Precision], bool]

# When more than this share of a chunk has to be redone, later chunks skip that precision.
_TOO_MANY_REDONE = 1 / 3
# They skip it for this many times as many cases, which bounds the waste of trying it again.
_PATIENCE = 64
# Rounding a table to float32 can move a marginal by 7e-9, and each term of a sum over many states
# by 2e-8. These keep the total under 1e-5.
_MOST_FLOAT32_TABLES = 1300
_SHORT_SUM, _MOST_FURTHER_TERMS = 16, 500
# Beside a log of this size, float64 moves a marginal by 1e-10.
HUGE_LOG = 2**20

DOUBLE = Precision(Arithmetic.SCALED, torch.float64)
_NUMPY_TYPES = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.bool: np.bool_,
    torch.int64: np.int64,
}


def outgrows_float32(tables: int, sizes: Iterable[int]) -> bool:
    """Whether rounding could add up to 1e-5, for variables with so many states."""
    further_terms = sum([max(size - _SHORT_SUM, 0) for size in sizes])
    return tables > _MOST_FLOAT32_TABLES or further_terms > _MOST_FURTHER_TERMS


def has_huge_logs(logs: Tensor) -> bool:
    """Or any that are not finite, which an overflow may have made so."""
    return logs.numel() > 0 and not float(logs.detach().abs().max()) <= HUGE_LOG


@cache
def precisions(dtype: torch.dtype, plain: bool) -> tuple[Precision, ...]:
    """From the cheapest to the one that never underflows."""
    first = [Precision(Arithmetic.PLAIN, dtype)] if plain else []
    scaled = [Precision(Arithmetic.SCALED, each) for each in dict.fromkeys([dtype, torch.float64])]
    return (*first, *scaled, Precision(Arithmetic.WIDE, torch.float64))


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    # NumPy asks the system for huge pages, which makes a large result fill several times faster.
    if device.type == "cpu" and math.prod(shape) > 2**19:
        return torch.from_numpy(np.empty(shape, _NUMPY_TYPES[dtype]))
    return torch.empty(shape, dtype=dtype, device=device)


def empty_outputs(
    cases: int, columns: int, dtype: torch.dtype, device: torch.device, sweeps: bool = False
) -> Outputs:
    return Outputs(
        empty((cases, columns), dtype, device),
        empty((cases,), dtype, device),
        empty((cases,), torch.bool, device),
        torch.empty(cases, dtype=torch.int64, device=device) if sweeps else None,
    )


def empty_like(outputs: Outputs, cases: int, dtype: torch.dtype) -> Outputs:
    columns, device = outputs.marginals.shape[1], outputs.marginals.device
    return empty_outputs(cases, columns, dtype, device, outputs.sweeps is not None)


def put_rows(outputs: Outputs, rows: Tensor, new: Outputs) -> None:
    for output, values in zip(outputs, new, strict=True):
        if output is not None and values is not None:
            output.index_copy_(0, rows, values.to(output.dtype))


def take_rows(inputs: Inputs, rows: Tensor) -> Inputs:
    per_case = None if inputs.per_case is None else inputs.per_case[rows]
    return Inputs(inputs.shared, per_case, inputs.indices[rows])


class Ladder:
    """Climbs through precisions for one plan, and remembers those that have lately been no use."""

    def __init__(self) -> None:
        self._skips: dict[Precision, int] = {}  # How many more cases skip each.

    def promising(self, rungs: tuple[Precision, ...]) -> tuple[Precision, ...]:
        return tuple([rung for rung in rungs if self._skips.get(rung, 0) <= 0])

    def answer(
        self,
        run: Run,
        inputs: Inputs,
        outputs: Outputs,
        rungs: tuple[Precision, ...],
        check: Callable[[], None],
        differentiable: bool,
    ) -> Outputs:
        """Fill `outputs`, or return others in their place.

        `check` is called before any case is redone or found impossible.
        """
        cases = len(inputs.indices)
        while True:
            # The last two are never skipped: wide arithmetic is too slow to use on a guess.
            skippable = len(rungs) > 2
            if skippable and self._skips.get(rungs[0], 0) > 0:
                self._skips[rungs[0]] -= cases
            else:
                attempt, settled = _attempt(run, inputs, outputs, rungs[0])
                if settled:
                    return attempt
                check()
                if not skippable or attempt.sure.count_nonzero() >= (1 - _TOO_MANY_REDONE) * cases:
                    return _redo(run, inputs, attempt, rungs, differentiable)
                self._skips[rungs[0]] = _PATIENCE * cases
                if differentiable:
                    outputs = empty_like(outputs, cases, rungs[1].dtype)
            rungs = rungs[1:]


def _attempt(run: Run, inputs: Inputs, outputs: Outputs, rung: Precision) -> tuple[Outputs, bool]:
    if inputs.per_case is not None:
        inputs = inputs._replace(per_case=inputs.per_case.to(rung.dtype))
    if outputs.marginals.dtype != rung.dtype:
        outputs = empty_like(outputs, len(inputs.indices), rung.dtype)
    return outputs, run(inputs, outputs, rung)


def _redo(
    run: Run, inputs: Inputs, attempt: Outputs, rungs: tuple[Precision, ...], differentiable: bool
) -> Outputs:
    """Mend an attempt at `rungs[0]` in which some case is not sure, or is impossible."""
    groups = [(~attempt.sure, rungs[1:])]
    if differentiable:
        # A NaN anywhere in a graph reaches the gradients of shared tables, so the good cases get
        # a graph of their own.
        groups.append((attempt.settled(), rungs))
        attempt = attempt._replace(
            marginals=attempt.marginals.detach().clone(),
            log_total=attempt.log_total.detach().clone(),
        )
    for chosen, left in groups:
        if len(rows := chosen.nonzero().flatten()):
            some, blank = take_rows(inputs, rows), empty_like(attempt, len(rows), left[0].dtype)
            better, settled = _attempt(run, some, blank, left[0])
            if not settled:
                better = _redo(run, some, better, left, differentiable)
            put_rows(attempt, rows, better)
    return attempt

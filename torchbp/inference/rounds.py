"""Running sweeps in rounds, between which the cases that have finished leave the batch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchbp.backends.base import (
    Arithmetic,
    Inputs,
    Outputs,
    PassingExecutable,
    Precision,
    Request,
    ReversalExecutable,
    Sweeping,
)
from torchbp.backends.einsum.numbers import safe_log
from torchbp.inference.cache import RecentCache
from torchbp.inference.machine import is_transformed
from torchbp.inference.precision import Ladder, empty_like, put_rows, take_rows
from torchbp.plan.passing import Passing
from torchbp.plan.reversal import Wanted

# Finished cases leave the batch after this many sweeps, and then each time the count doubles.
FIRST_ROUND = 12
# On a CPU, torch is no faster for having more cases at a time than fit in this.
_MOST_CPU_BYTES = 2**28


class Settings(NamedTuple):
    max_iter: int
    damping: float = 0.0
    tolerance: float = 0.0


class Prepared(NamedTuple):
    passing: Passing
    executable: PassingExecutable
    ladder: Ladder
    reversals: RecentCache[Wanted, ReversalExecutable]  # The fused gradients made so far.


def cases_that_fit(per_case: int, room: int, device: torch.device) -> int:
    return max(1, (min(room, _MOST_CPU_BYTES) if device.type == "cpu" else room) // per_case)


def split_warm_start(passing: Passing, inputs: Inputs) -> tuple[Inputs, Tensor | None]:
    """Messages to start from travel as further columns of `per_case`."""
    if inputs.per_case is None or inputs.per_case.shape[1] == passing.per_case_columns:
        return inputs, None
    own, messages = inputs.per_case.split([passing.per_case_columns, passing.message_columns], 1)
    return inputs._replace(per_case=own), messages


def run_rounds(
    prepared: Prepared,
    request: Request,
    settings: Settings,
    room: int,
    inputs: Inputs,
    outputs: Outputs,
    precision: Precision,
) -> bool:
    """Run rounds of sweeps, each on the cases that the last one left unfinished."""
    passing, executable, *_ = prepared
    request = request._replace(precision=precision)
    inputs, messages = split_warm_start(passing, inputs)
    if messages is not None and precision.arithmetic == Arithmetic.WIDE:
        messages = safe_log(messages)

    def one_round(
        inputs: Inputs, messages: Tensor | None, sweeping: Sweeping
    ) -> tuple[Outputs, Tensor | None]:
        found = outputs
        if rows is not None or request.differentiable:
            found = empty_like(outputs, len(inputs.indices), precision.dtype)
        return found, executable.run(inputs, messages, found, request, sweeping, room)

    everyone, done = torch.arange(len(inputs.indices), device=outputs.sure.device), 0
    rows: Tensor | None = None
    for count in _rounds(settings, request.differentiable):
        sweeping = Sweeping(
            count, settings.damping, settings.tolerance, done + count < settings.max_iter
        )
        # torch.func cannot take checkpoints.
        if request.differentiable and not is_transformed():
            found, messages = checkpoint(one_round, inputs, messages, sweeping, use_reentrant=False)
        else:
            found, messages = one_round(inputs, messages, sweeping)
        assert found.sweeps is not None
        if found is not outputs:
            sweeps = found.sweeps + done * found.sweeps.sign()
            put_rows(outputs, everyone if rows is None else rows, found._replace(sweeps=sweeps))
        if messages is None:
            break
        if not len(going := ((found.sweeps < 0) & found.sure).nonzero().flatten()):
            break
        rows = going if rows is None else rows[going]
        inputs, messages, done = take_rows(inputs, going), messages[going], done + count
    return bool(outputs.settled().all())


def _rounds(settings: Settings, differentiable: bool) -> Iterator[int]:
    """Under autograd only the messages between rounds are kept, so rounds are equally long."""
    remaining = settings.max_iter
    count = FIRST_ROUND if settings.tolerance else remaining
    while True:
        count = min(math.isqrt(settings.max_iter) if differentiable else count, remaining)
        yield count
        remaining -= count
        count = settings.max_iter - remaining
        if not remaining:
            return

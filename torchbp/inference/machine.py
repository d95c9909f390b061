"""Devices and their memory."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from torchbp.errors import BackendError, quoted

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# A chunk's copies of its inputs and results take at most this, and a quarter of the memory limit.
_CHUNK_BYTES = 2**28
_MOST_CHUNK_CASES = 2**18
# A card is faster for every further case. This keeps a chunk's cells countable in 32 bits.
_CARD_CHUNK_BYTES = 2**34
# Asking a card for its free memory can take longer than a call that needs less than this.
_BYTES_WORTH_ASKING = 2**27
# Planning holds several index arrays over a joint table, so its size is checked before that.
BYTES_PER_REPORTED_ENTRY = 40

# Torch's own threads do not survive a fork, and a child that waited for them would hang.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class Options(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # Of the results.
    memory_limit: int

    def chunks(
        self, cases: int, columns: int, working_bytes: Callable[[], float] = lambda: math.inf
    ) -> tuple[int, int]:
        """How many cases to take at a time, and the bytes that then remain for a backend, which
        would use `working_bytes` for all the cases at once."""
        row_bytes, limit = 16 * (columns + 2), self.memory_limit
        most_bytes = min(_CHUNK_BYTES, _MOST_CHUNK_CASES * row_bytes)
        if self.device.type == "cuda":
            most_bytes = _CARD_CHUNK_BYTES
            if cases * row_bytes + working_bytes() > _BYTES_WORTH_ASKING:
                free = _free_card_memory(self.device)
                results = cases * columns * self.dtype.itemsize
                # The other half allows for the gaps between torch's blocks.
                limit = min(limit, max(free - results, free // 8) // 2)
        length = max(1, min(min(most_bytes, limit // 4) // row_bytes, cases))
        return length, limit - length * row_bytes


def _free_card_memory(device: torch.device) -> int:
    """With what torch has set aside and is not using."""
    # `memory_reserved` and `memory_allocated` would each flatten all of these first.
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, used = (statistics[f"{k}_bytes"]["all"]["current"] for k in ("reserved", "allocated"))
    return torch.cuda.mem_get_info(device)[0] + reserved - used


def checked_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as cause:
        reason = str(cause).splitlines()[0]
        if str(device).startswith("cuda") and not torch.cuda.is_available():
            reason = (
                "torch finds no CUDA card, or no driver for one."
                if torch.backends.cuda.is_built()
                else "this build of torch has no CUDA. Install one that has."
            ) + ' For the CPU, use device="cpu".'
        raise BackendError(f"The device {quoted(str(device))} cannot be used: {reason}") from None


def default_memory_limit(device: torch.device) -> int:
    """Half the device's memory, which leaves room for inputs and results."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1] // 2
    return _host_memory() // 2


@cache
def _host_memory() -> int:
    total = psutil.virtual_memory().total
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            total = min(total, int(Path(path).read_text()))
    return total


def is_transformed() -> bool:
    """Whether derivatives may be flowing through tensors that do not say `requires_grad`."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or torch._C._are_functorch_transforms_active()

"""Sharing blocks of cases among threads, and what each thread needs: memory and addresses."""

from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import suppress

import numpy as np
import torch

from torchbp.backends.fused.encoding import Matrix
from torchbp.backends.fused.memory import CACHE_LINE
from torchbp.jit import threads

ELEMENTS = {torch.float32: np.float32, torch.float64: np.float64}
NO_MATRIX = Matrix(0, 0, 0, 0, 0)
# A small workspace takes slots of several cache lines, which spreads each instruction's overhead.
BROAD_SLOT = 4 * CACHE_LINE

# In multiply-adds on whole slots, of about a nanosecond each: the least work that repays waking a
# thread, and the most that the calling thread does itself, deaf to Ctrl-C.
_WORK_FOR_A_THREAD = 100_000
_LONGEST_UNINTERRUPTED = 100_000_000
_NEVER_CANCELLED = np.zeros(1, np.bool_)

# Takes spans of cases and a flag that asks it to stop. Says whether all were sure and possible.
Serve = Callable[[Iterator[tuple[int, int]], np.ndarray], bool]


def count_workers(blocks: int, work: int, affordable: int) -> int:
    """`work` is that of one block."""
    worthwhile = blocks * work // _WORK_FOR_A_THREAD
    return max(1, min(torch.get_num_threads(), blocks, worthwhile, affordable))


def share_out(
    serve: Serve, cases: int, lanes: int, work: int, workers: int, span_work: int = 0
) -> bool:
    """`span_work` is the least that a span should have, if that leaves one for each worker."""
    blocks = -(-cases // lanes)
    patient = blocks * work <= _LONGEST_UNINTERRUPTED
    if workers == 1 and patient:
        return serve(iter([(0, cases)]), _NEVER_CANCELLED)

    # Several spans for each thread even out their speeds. Taking one from the list is atomic.
    least = min(span_work // max(work, 1), -(-blocks // workers))
    span = lanes * max(-(-blocks // (8 * workers)), least)
    spans = iter([(start, min(start + span, cases)) for start in range(0, cases, span)])
    cancelled = np.zeros(1, np.bool_)
    helpers = []
    try:
        for _ in range(workers - patient):
            helpers.append(threads().submit(serve, spans, cancelled))
        own = [serve(spans, cancelled)] if patient else []
        return all(own + [helper.result() for helper in helpers])
    finally:
        # The kernels hold raw addresses, so they must end before the tensors can be freed.
        cancelled[0] = True
        while not all(helper.done() for helper in helpers):
            with suppress(KeyboardInterrupt):
                wait(helpers)


def borrow(idle: list[np.ndarray], size: int) -> np.ndarray:
    """At least `size` bytes that start at a cache line. Reused memory fills ten times faster."""
    with suppress(IndexError):
        if len(memory := idle.pop()) >= size:
            return memory
        del memory
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :]


def readable(matrix: torch.Tensor | None) -> torch.Tensor | None:
    """Contiguous along one axis. The caller keeps it alive while a kernel has its address."""
    if matrix is None or 1 in matrix.stride():
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def described(matrix: torch.Tensor | None, columns: int) -> Matrix:
    if matrix is None:
        return NO_MATRIX
    itemsize, (row_stride, column_stride) = matrix.element_size(), matrix.stride()
    integer_size = 0 if matrix.is_floating_point() else itemsize
    row_bytes, column_bytes = row_stride * itemsize, column_stride * itemsize
    return Matrix(matrix.data_ptr(), columns, row_bytes, column_bytes, integer_size)

"""Running assembled circuits: the shape of the work, a batch's workspace, and the launches."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbp.backends.base import Arithmetic, Precision
from torchbp.backends.triton.assembly import assemble
from torchbp.backends.triton.circuit import Cells, Circuit
from torchbp.backends.triton.kernel import run_tasks
from torchbp.backends.triton.memory import ACTIVE, SURE, SWEEPS

WARP = 32
_WARPS = 4
THREADS = _WARPS * WARP
OPTIONS = {"num_warps": _WARPS, "enable_fp_fusion": True}
# Programs that one multiprocessor holds at a time, and then how many such waves a launch needs
# before a larger workspace stops paying.
_PROGRAMS_PER_PROCESSOR, _WAVES = 4, 16
# A launch from Python costs as much as about this many steps of a tile, one after another.
_STEPS_PER_LAUNCH = 64
# Triton's interpreter keeps its state in globals.
_INTERPRETER = threading.Lock()


class Tiling(NamedTuple):
    height: int
    lanes: int
    programs: int  # How many fill the device.


def tiling(cases: int, most_lanes: int, device: torch.device) -> Tiling:
    """A few cases, or ones too large for a warp's worth to fit, give the threads rows instead."""
    if device.type == "cpu":
        # The interpreter takes as long over a large tile as over a small one.
        lanes = 1 << (min(2 * cases - 1, most_lanes, 4096).bit_length() - 1)
        return Tiling(max(16, 2048 // lanes), lanes, 1)
    programs = _PROGRAMS_PER_PROCESSOR * _processors(device)
    if cases < WARP // 4 or most_lanes < WARP:
        return Tiling(THREADS, 1, programs)
    return Tiling(2 * _WARPS, WARP, programs)


@cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: int
) -> None:
    """On the device's current stream."""
    with _launching(device):
        kernel[grid](*arguments, **OPTIONS, **options)


@contextmanager
def _launching(device: torch.device) -> Iterator[None]:
    if device.type == "cpu":
        with _INTERPRETER, np.errstate(all="ignore"):
            yield
    else:
        with torch.cuda.device(device):
            yield


def cell_bytes(precision: Precision) -> int:
    return precision.dtype.itemsize * (2 if precision.arithmetic == Arithmetic.WIDE else 1)


class Program:
    """A circuit's tables on a device."""

    def __init__(self, circuit: Circuit, device: torch.device, kept: Cells | None = None) -> None:
        tasks, rows, terms, self._levels, self._work, self.slots, slots = assemble(circuit, kept)
        self.tables = [torch.from_numpy(table).to(device) for table in (tasks, rows, terms)]
        self.kept = torch.from_numpy(slots).to(device)
        self._rows = np.diff(np.append(tasks[:, 1], len(rows))[self._levels])
        self._launches: dict[tuple[int, int], list[tuple[int, int, int]]] = {}

    def launches(self, height: int, crews: int) -> list[tuple[int, int, int]]:
        """The first task, the end of the tasks and the crews of each."""
        if (height, crews) not in self._launches:
            shares = np.minimum(-(-self._rows // height), crews)
            shares[self._work * (1 - 1 / shares) < _STEPS_PER_LAUNCH * height] = 1
            opens = np.flatnonzero((shares > 1) | (np.append(2, shares[:-1]) > 1)[: len(shares)])
            bounds = self._levels[[*opens, -1]].tolist()
            spans = zip(bounds, bounds[1:], shares[opens].tolist(), strict=False)
            self._launches[height, crews] = list(spans)
        return self._launches[height, crews]


class Matrices(NamedTuple):
    """What a circuit reads and writes, each `[cases, columns]`. `results` has contiguous rows."""

    indices: Tensor | None = None
    given: Tensor | None = None
    results: Tensor | None = None

    def of(self, cases: slice) -> "Matrices":
        return Matrices(*[None if matrix is None else matrix[cases] for matrix in self])


def batches(
    cases: int, slots: int, precision: Precision, room: int, device: torch.device
) -> Iterator[tuple[slice, Tiling]]:
    """Spans of cases whose workspaces fit in `room`, and are no larger than pays."""
    affordable = max(1, room // (cell_bytes(precision) * (slots + 1)))
    tiles = tiling(cases, affordable, device)
    length = tiles.lanes * min(affordable // tiles.lanes, _WAVES * tiles.programs)
    for start in range(0, cases, length):
        yield slice(start, min(start + length, cases)), tiles


class Workspace:
    """The memory of some cases, as `torchbp.backends.triton.memory` describes it."""

    def __init__(self, cases: int, slots: int, tiles: Tiling, shared: Tensor, sure: bool) -> None:
        """`shared` is `[cells, parts]`, and sets the arithmetic and the device."""
        self._cases, self._tiles, self._shared = cases, tiles, shared
        blocks = -(-cases // tiles.lanes)
        # A power of two, so that few counts arise. Half a device is as good as a full one.
        self._crews = 1 << max(0, (tiles.programs // blocks).bit_length() - 1)
        self.cells = shared.new_empty(blocks, max(slots, 1), shared.shape[1], tiles.lanes)
        self._tally = shared.new_zeros(self._crews, cases, dtype=torch.float64)
        self._status = shared.new_zeros(4, cases, dtype=torch.int32)
        self._status[SURE.value if sure else ACTIVE.value : ACTIVE.value + 1] = 1
        self.active = self._status[ACTIVE.value]

    def run(
        self, program: Program, matrices: Matrices | None = None, turns: int = 1, collects: int = 0
    ) -> Tensor:
        """Returns the sums of the first `collects` collected columns, in float64."""
        (height, lanes, _), (blocks, slots, parts, _) = self._tiles, self.cells.shape
        indices, given, results = matrices or Matrices()
        sums = self._tally.new_empty(blocks, collects) if collects else self._tally
        arguments = (
            *program.tables,
            *(self.cells, self._shared, self._status, self._tally),
            *strided(indices, program.tables[0]),
            *strided(given, self._shared),
            *strided(results, self._shared)[:2],
            *(sums, collects, self._cases, slots),
        )
        launches = program.launches(height, self._crews)
        inside = turns if [crews for *_, crews in launches] == [1] else 1
        for _ in range(turns // max(inside, 1)):
            for start, stop, crews in launches:
                counts = start, stop, inside, height, lanes, parts == 2
                launch(run_tasks, (blocks, crews), self.cells.device, *arguments, *counts)
        return sums.sum(0) if collects else sums[0, :0]

    @property
    def sure(self) -> Tensor:
        return self._status[SURE.value] != 0

    @property
    def sweeps(self) -> Tensor:
        return self._status[SWEEPS.value]

    def log_total(self, log_scale: float) -> Tensor:
        """In float64. A zero total among those that divide leaves no finite sum either."""
        return (self._tally.sum(0) + log_scale).nan_to_num(-math.inf, -math.inf, -math.inf)


def strided(matrix: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int, int]:
    """A kernel needs some pointer of the right type, even to a matrix that it never touches."""
    if matrix is None or not matrix.numel():
        return stand_in, 0, 0
    return matrix, matrix.stride(0), matrix.stride(1)

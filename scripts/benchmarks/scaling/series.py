"""Timing one task on one network with one contender, at growing batch sizes."""

import gc
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.scaling import networks
from benchmarks.scaling.compiled import CompiledPlans
from benchmarks.scaling.tasks import TASKS, Task
from benchmarks.timing import best_seconds, timed

COMPILED = "compiled"
CPU_PATH = "numba"
# On a card, `einsum` replays a CUDA graph from its fourth call on.
_CALLS_TO_SETTLE = 6
_MOST_COPY_BYTES = 2**30


class Series(NamedTuple):
    network: str
    task: str
    contender: str  # A backend, or COMPILED.
    sizes: tuple[int, ...]

    def device(self, asked: torch.device) -> torch.device:
        return torch.device("cpu") if self.contender == CPU_PATH else asked


class Settings(NamedTuple):
    folder: Path | None
    device: torch.device
    seconds: float  # Roughly, for each figure.
    compiler: str


class Figure(NamedTuple):
    cases: int
    cases_per_second: float
    first_call_seconds: float  # With any planning and compiling that this size brings.
    bytes_per_second: float  # Of the inputs and results alone.
    peak_bytes: int | None  # On a card: the most that torch held beyond the inputs, with results.


class WrongAnswerError(Exception):
    pass


def copy_bandwidth(device: torch.device, most_cases: int) -> Iterator[float]:
    """Bytes read plus bytes written, each second."""
    source = torch.ones(min(1024 * most_cases, _MOST_COPY_BYTES) // 4, device=device)
    target = torch.empty_like(source)
    yield 2 * source.nbytes / best_seconds(lambda: target.copy_(source), device, repeats=5)


def measure(series: Series, settings: Settings) -> Iterator[Figure]:
    """Stops before a batch that would take too long, or too much memory."""
    device, compiles = series.device(settings.device), series.contender == COMPILED
    network = networks.load(settings.folder, series.network)
    backend = "einsum" if compiles else series.contender
    task = TASKS[series.task](network, backend=backend, device=device)
    context = CompiledPlans(settings.compiler).in_use if compiles else nullcontext
    room, done = _cleared_memory(device) // 3, list[tuple[int, float]]()
    for count in series.sizes:
        if count * task.least_bytes() > room or _too_slow(done, count, settings.seconds):
            return
        yield (figure := _figure(task, count, context, settings.seconds))
        done.append((count, count * task.passes / figure.cases_per_second))


def _figure(task: Task, count: int, context: Callable[[], Any], seconds: float) -> Figure:
    cases = task.batch(count)
    device, on_card = cases.device, cases.is_cuda
    if on_card:
        torch.cuda.synchronize(device)
        held = torch.cuda.memory_allocated(device)

    def check(result: Any) -> None:
        if not task.is_right(result, count):
            raise WrongAnswerError(f"the answer for {count:,} cases is wrong")

    with context():
        result, first = timed(lambda: task(cases), device)
    check(result)
    if on_card:
        torch.cuda.reset_peak_memory_stats(device)
    times: list[float] = []
    with context():
        while sum(times) < seconds / (3 if len(times) < _CALLS_TO_SETTLE else 30):
            result = None  # Two results at once might not fit.
            result, elapsed = timed(lambda: task(cases), device)
            times.append(elapsed)
    peak = torch.cuda.max_memory_allocated(device) - held if on_card else None
    # Later calls may have taken another way than the first.
    check(result)
    rate = count * task.passes / min(times)
    return Figure(count, rate, first, rate * task.least_bytes(), peak)


def _too_slow(done: list[tuple[int, float]], count: int, seconds: float) -> bool:
    """From the cases and the seconds of a call at each size so far."""
    if len(done) < 2:
        return False
    (_, shorter), (cases, longer) = done[-2:]
    # Until the time grows with the batch, it is mostly overhead and says little of the next.
    grows = longer > 4 * shorter
    return longer > seconds or (grows and longer * count / cases > 2 * seconds)


def _cleared_memory(device: torch.device) -> int:
    """The bytes that are free once earlier tasks are gone."""
    gc.collect()
    if device.type != "cuda":
        return psutil.virtual_memory().available
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]

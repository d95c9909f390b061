"""Running the series, the most telling first, until all are done or the time is up."""

import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import product
from typing import Any

import torch

from benchmarks.scaling import networks, report
from benchmarks.scaling.series import (
    COMPILED,
    CPU_PATH,
    Series,
    Settings,
    copy_bandwidth,
    measure,
)
from benchmarks.scaling.worker import JobError, Worker
from benchmarks.timing import backends_on

# No series may take more than this share of the whole time.
_MOST_SHARE = 1 / 4
# Kept back for the tables and the plot.
_CLOSING_SECONDS = 20


def run(
    arguments: Namespace, device: torch.device, started: float, save: Callable[[Any], None]
) -> bool:
    """Whether no backend failed or gave a wrong answer. `save` takes the figures so far."""
    seconds = 60 * arguments.minutes
    deadline = started + seconds - min(_CLOSING_SECONDS, seconds / 4)
    settings = Settings(arguments.folder, device, arguments.seconds, arguments.compiler)
    contenders = arguments.contenders or [
        *dict.fromkeys([*backends_on(device), CPU_PATH]),
        COMPILED,
    ]
    names = networks.names(arguments.folder, arguments.only)
    waiting = in_order(names, arguments.tasks, contenders, batch_sizes(arguments.cases))
    found = report.Findings(str(device))

    with closing(Worker()) as worker:

        def results(job: Callable[[], Any]) -> Any:
            return worker.results(job, min(deadline - time.monotonic(), _MOST_SHARE * seconds))

        for each in dict.fromkeys([series.device(device) for series in waiting]):
            try:
                (found.copy_bytes_per_second[str(each)],) = results(
                    partial(copy_bandwidth, each, arguments.cases)
                )
            except JobError as error:
                raise SystemExit(f"Copying on {each} cannot be timed: {error}.") from None
        while waiting and time.monotonic() < deadline:
            series = waiting.pop(0)
            print(f"{time.monotonic() - started:4.0f} s  {report.title(series)}", flush=True)
            try:
                for figure in results(partial(measure, series, settings)):
                    found.add(series, series.device(device), figure)
            except JobError as error:
                found.fail(series, str(error), timed_out=error.timed_out)
                if series.contender == COMPILED:
                    # It would fail again at every other size.
                    waiting = [other for other in waiting if other[:3] != series[:3]]
            save(found.as_json(waiting))

    save(found.as_json(waiting))
    print("\n".join(report.lines(found, waiting)))
    report.plot(found, arguments.json.with_suffix(".png"))
    return not found.has_fault()


def batch_sizes(most: int) -> tuple[int, ...]:
    return (*[16**power for power in range(16) if 16**power < most], most)


def in_order(
    names: Sequence[str], tasks: Sequence[str], contenders: Sequence[str], sizes: tuple[int, ...]
) -> list[Series]:
    """Networks without targets are timed on marginals alone, unless they are all that there is."""
    full = [name for name in names if networks.namesake(name) in networks.SIZES] or names
    target_size = max([size for size in sizes if size <= report.TARGET_CASES])
    chosen = []
    for name, task, contender in product(names, tasks, contenders):
        if contender != COMPILED and (name in full or task == "marginals"):
            chosen.append(Series(name, task, contender, sizes))
        elif name in full:
            # Each size is compiled apart.
            chosen += [Series(name, task, contender, (size,)) for size in sizes]

    def turn(series: Series) -> int:
        marginals, main = series.task == "marginals", series.network == full[0]
        if series.contender == COMPILED:
            return 8 if series.sizes != (target_size,) else 4 if marginals and main else 7
        if series.contender == CPU_PATH:
            return 3 if marginals and series.network in full else 5 if main else 6
        if marginals:
            return 0 if series.network in full else 2
        return 1 if main else 6

    return sorted(chosen, key=turn)

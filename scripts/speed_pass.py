"""Time every feature through every interface on generated networks, and list the worst gaps.

A gap is the ratio of one cell's time to that of a cell which differs in one respect.
"""

import argparse
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from benchmarks.features import INTERFACES, Bench, Call
from benchmarks.kinds import KINDS, generate
from benchmarks.peers import installed_peers, time_peer
from benchmarks.workloads import draw_cases, normalised, observations

CASES = (1, 100, 10_000, 1_000_000)
DTYPES = ("float32", "float64")
OBSERVED = {"few": 0.1, "none": 0.0, "nearly all": 0.9}
# The most numbers in a batch's marginals, and the most labels as Python objects.
_MOST_ENTRIES, _MOST_LABELS = 2**28, 2**22
_MOST_REPEATS = 5


class Cell(NamedTuple):
    model: str
    variables: int
    feature: str
    interface: str
    cases: int
    dtype: str
    observed: str


class Timing(NamedTuple):
    first: float
    warm: float


class Gap(NamedTuple):
    kind: str
    ratio: float
    seconds: float
    cell: Cell


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=KINDS, default=list(KINDS))
    add("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    add("--features", nargs="+", metavar="FEATURE", help="by default all")
    add("--cases", nargs="+", type=int, default=CASES)
    add("--quick", action="store_true", help="vary dtype and evidence for 100 tensor cases alone")
    add("--seconds", type=float, default=1.0, help="skip a cell that is likely to take longer")
    add("--seed", type=int, default=0, help="of the networks")
    add("--cpu-time", action="store_true", help="use one thread and its time, on a busy machine")
    add("--no-peers", dest="peers", action="store_false")
    add("--worst", type=int, default=5, help="how many gaps of each kind to list")
    add("--json", type=Path, default=Path("speed_pass.json"))
    return parser.parse_args()


def timed(call: Call, clock: Callable[[], float], seconds: float) -> Timing:
    times: list[float] = []
    while len(times) < 2 or (len(times) <= _MOST_REPEATS and sum(times[1:]) < seconds / 10):
        start = clock()
        call()
        times.append(clock() - start)
    return Timing(times[0], min(times))


def measure(model: str, options: argparse.Namespace, folder: Path) -> dict[Cell, Timing]:
    kind, timings = KINDS[model], dict[Cell, Timing]()
    clock = time.process_time if options.cpu_time else time.perf_counter

    def record(cell: Cell, calls: dict[str, Call]) -> None:
        for feature, call in calls.items():
            own = cell._replace(feature=feature)
            if feature in (options.features or calls) and _likely(own, timings) <= options.seconds:
                timings[own] = timed(call, clock, options.seconds)

    for variables, dtype in product((kind.variables // 10, kind.variables), DTYPES):
        network = generate(kind, variables, options.seed)
        bench = Bench(network, getattr(torch, dtype), folder)
        for interface, calls in bench.setup_calls().items() if dtype == DTYPES[0] else ():
            if interface in options.interfaces:
                record(Cell(model, variables, "", interface, 0, dtype, "none"), calls)
        for observed, count in product(OBSERVED, sorted(options.cases)):
            cells = [
                Cell(model, variables, "", interface, count, dtype, observed)
                for interface in options.interfaces
            ]
            if cells := [cell for cell in cells if _is_wanted(cell, options.quick)]:
                cases = draw_cases(network, count, OBSERVED[observed])
                for cell in cells:
                    record(cell, bench.calls(cell.interface, cases))

    if options.peers:
        cell = Cell(model, kind.variables, "marginals", "peer", 1, DTYPES[0], "few")
        numbered = observations(draw_cases(network, 3, OBSERVED["few"]))
        families = [
            (list(map(network.position, parents)), normalised(network, name))
            for name, parents in network.parents.items()
        ]
        for _, build in list(installed_peers(1))[:1]:
            if peer := time_peer(build, families, numbered, options.seconds / 10):
                timings[cell] = Timing(*[1 / peer.cases_per_second] * 2)
    return timings


def _is_wanted(cell: Cell, quick: bool) -> bool:
    kind = KINDS[cell.model]
    labels = cell.cases * cell.variables
    if labels * kind.states > _MOST_ENTRIES or (cell.interface == "dict" and labels > _MOST_LABELS):
        return False
    usual = cell.dtype == DTYPES[0] and cell.observed == "few"
    central = cell.interface == "tensor" and cell.cases == 100
    if cell.variables < kind.variables:
        return usual and central
    return usual or central or not quick


def _likely(cell: Cell, timings: dict[Cell, Timing]) -> float:
    """In seconds. A hundred times the cases add a hundred times what the last hundredfold did."""
    usual = cell._replace(dtype=DTYPES[0], observed="few")
    if cell != usual and cell.cases:
        return timings[usual].warm if usual in timings else math.inf
    last, before = (timings.get(cell._replace(cases=cell.cases // step)) for step in (100, 10_000))
    if before is None:
        return last.warm if last else 0.0
    return last.warm + 100 * (last.warm - before.warm) if last else math.inf


def gaps_of(timings: dict[Cell, Timing]) -> Iterator[Gap]:
    for cell, (first, warm) in timings.items():
        if cell.interface == "peer":
            continue
        yield Gap("first call over warm", first / warm, first, cell)
        # Each is a cell to compare with, and the root that scales the ratio.
        others = {
            f"{cell.interface} over tensor": (cell._replace(interface="tensor"), 1),
            "feature over marginals": (cell._replace(feature="marginals"), 1),
            "float64 over float32": (cell._replace(dtype="float32"), 1),
            "evidence over few cells": (cell._replace(observed="few"), 1),
            "ten times the cases": (cell._replace(cases=cell.cases // 100), 2),
            "ten times the variables": (cell._replace(variables=cell.variables // 10), 1),
        }
        if cell.interface == "dict":
            others["over pyAgrum"] = cell._replace(interface="peer"), 1
        for kind, (other, root) in others.items():
            if other != cell and other in timings:
                yield Gap(kind, (warm / timings[other].warm) ** (1 / root), warm, cell)


def print_worst(gaps: list[Gap], count: int) -> None:
    """Of each feature on each model, only the worst cell is listed."""
    for kind in sorted({gap.kind for gap in gaps}):
        print(f"\n{kind}")
        worst: dict[tuple[str, str], Gap] = {}
        for gap in gaps:
            if gap.kind == kind:
                worst.setdefault((gap.cell.model, gap.cell.feature), gap)
        for _, ratio, seconds, cell in list(worst.values())[:count]:
            print(
                f"{ratio:9.1f} {1000 * seconds:10.2f} ms  {cell.feature}, {cell.interface}, "
                f"{cell.model}, {cell.cases:,} cases, {cell.dtype}, {cell.observed} observed"
            )


def main() -> None:
    options, timings = parse_arguments(), dict[Cell, Timing]()
    if options.cpu_time:
        torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for model in options.models:
            timings |= (own := measure(model, options, Path(folder)))
            print(f"{model}: {len(own)} cells", flush=True)
    gaps = sorted(gaps_of(timings), key=lambda gap: -gap.ratio)
    print_worst(gaps, options.worst)
    report = {
        "threads": torch.get_num_threads(),
        "cells": [cell._asdict() | timing._asdict() for cell, timing in timings.items()],
        "gaps": [gap._asdict() | {"cell": gap.cell._asdict()} for gap in gaps],
    }
    options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()

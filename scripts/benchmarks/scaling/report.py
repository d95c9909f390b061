"""The figures as JSON, as tables and as a plot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.scaling.networks import SIZES, namesake
from benchmarks.scaling.series import COMPILED, Figure, Series
from benchmarks.scaling.tasks import TASKS
from benchmarks.timing import number

# For all marginals on an H100.
TARGET_CASES = 2**20
_TARGET_RATIO, _LEAST_RATIO = 10, 1
_TARGET_RATES = {"alarm": 500_000_000}
_LEGEND = {
    "triton": ("triton", "tab:green", "o"),
    "einsum": ("einsum", "tab:blue", "s"),
    "numba": ("numba, on the CPU", "tab:orange", "^"),
    COMPILED: ("einsum under torch.compile", "tab:red", "D"),
}

Row = dict[str, Any]


@dataclass
class Findings:
    device: str
    copy_bytes_per_second: dict[str, float] = field(default_factory=dict)
    figures: list[Row] = field(default_factory=list)
    failures: list[Row] = field(default_factory=list)

    def add(self, series: Series, device: torch.device, figure: Figure) -> None:
        share = figure.bytes_per_second / self.copy_bytes_per_second[str(device)]
        where = {"device": str(device), "share_of_limit": share}
        self.figures.append(_names(series) | figure._asdict() | where)

    def fail(self, series: Series, reason: str, timed_out: bool) -> None:
        self.failures.append(_names(series) | {"reason": reason, "timed_out": timed_out})

    def has_fault(self) -> bool:
        return any(row["contender"] != COMPILED and not row["timed_out"] for row in self.failures)

    def curves(self) -> dict[tuple[str, str], dict[str, dict[int, Row]]]:
        """By task and network, then by contender, then by batch size."""
        curves: dict[tuple[str, str], dict[str, dict[int, Row]]] = {}
        networks = list(dict.fromkeys([row["network"] for row in self.figures]))

        def place(row: Row) -> tuple[int, ...]:
            network, task = row["network"], list(TASKS).index(row["task"])
            return namesake(network) not in SIZES, task, networks.index(network), row["cases"]

        for row in sorted(self.figures, key=place):
            panel = curves.setdefault((row["task"], row["network"]), {})
            panel.setdefault(row["contender"], {})[row["cases"]] = row
        return curves

    def targets(self) -> Iterator[Row]:
        for (task, network), panel in self.curves().items():
            if task != "marginals":
                continue
            triton, einsum = panel.get("triton", {}), panel.get("einsum", {})
            ratios = {
                size: triton[size]["cases_per_second"] / einsum[size]["cases_per_second"]
                for size in triton
                if size in einsum
            }
            for size, ratio in ratios.items():
                if namesake(network) in SIZES and 10**6 <= size <= TARGET_CASES:
                    yield _target(network, "triton over einsum", size, ratio, _TARGET_RATIO)
            if ratios:
                size = min(ratios, key=ratios.__getitem__)
                what = "triton over einsum, at its lowest"
                yield _target(network, what, size, ratios[size], _LEAST_RATIO)
            if triton and (rate := _TARGET_RATES.get(namesake(network))):
                best = max(triton.values(), key=lambda row: row["cases_per_second"])
                what = "cases a second with triton"
                yield _target(network, what, best["cases"], best["cases_per_second"], rate)

    def as_json(self, waiting: Sequence[Series]) -> Row:
        not_reached = [series._asdict() for series in waiting]
        return vars(self) | {"targets": list(self.targets()), "not_reached": not_reached}


def title(series: Series) -> str:
    return ", ".join(series[:3])


def lines(found: Findings, waiting: Sequence[Series]) -> Iterator[str]:
    yield ""
    for device, bandwidth in found.copy_bytes_per_second.items():
        yield f"A copy on {device} reads and writes {number(bandwidth / 1e9)} GB a second."
    yield "The limit is the rate at which that would move just the inputs and the results.\n"
    yield "| task | network | contender | one case, ms | best batch | cases a second | % of limit | peak MB | longest first call, s |"  # noqa: E501
    yield "|---|---|---|--:|--:|--:|--:|--:|--:|"
    for (task, network), panel in found.curves().items():
        for contender, rows in panel.items():
            best = max(rows.values(), key=lambda row: row["cases_per_second"])
            one = 1000 / rows[1]["cases_per_second"] if 1 in rows else None
            peak = None if best["peak_bytes"] is None else best["peak_bytes"] / 1e6
            first = max([row["first_call_seconds"] for row in rows.values()])
            figures = best["cases_per_second"], 100 * best["share_of_limit"], peak, first
            yield _row(
                task, network, contender, number(one), f"{best['cases']:,}", *map(number, figures)
            )
    if targets := list(found.targets()):
        yield "\nTargets for all marginals. They are set for the real networks, on an H100.\n"
        yield "| network | figure | batch | measured | target | |\n|---|---|--:|--:|--:|---|"
        for row in targets:
            figures = map(number, (row["measured"], row["target"]))
            verdict = "met" if row["measured"] >= row["target"] else "missed"
            yield _row(row["network"], row["figure"], f"{row['cases']:,}", *figures, verdict)
    yield ""
    for row in found.failures:
        outcome = "Stopped" if row["timed_out"] else "FAILED"
        yield f"{outcome}: {row['network']}, {row['task']}, {row['contender']}: {row['reason']}"
    if waiting:
        compiled = sum(series.contender == COMPILED for series in waiting)
        yield (
            f"The time ran out before {len(waiting) - compiled} series and {compiled} "
            "compilations, which the JSON lists. --minutes allows more."
        )


def plot(found: Findings, path: Path) -> None:
    if not (curves := found.curves()):
        return
    if find_spec("matplotlib") is None:
        print('There is no plot without Matplotlib: pip install ".[plot]".')
        return
    from matplotlib.figure import Figure as Picture

    columns = min(len(curves), 4 if len(curves) > len(TASKS) else 3)
    rows = -(-len(curves) // columns)
    picture = Picture(figsize=(max(3.6 * columns, 7), 2.8 * rows + 0.8), layout="constrained")
    legend = {}
    for place, ((task, network), panel) in enumerate(curves.items(), 1):
        axes = picture.add_subplot(rows, columns, place, title=f"{task}, {network}")
        for contender, by_size in panel.items():
            label, color, marker = _LEGEND[contender]
            rates = [row["cases_per_second"] for row in by_size.values()]
            (legend[label],) = axes.loglog(list(by_size), rates, color=color, marker=marker, ms=4)
        measured = [row for by_size in panel.values() for row in by_size.values()]
        if row := next((row for row in measured if row["device"] == found.device), None):
            limit = row["cases_per_second"] / row["share_of_limit"]
            legend[f"bandwidth limit on {found.device}"] = axes.axhline(limit, c="gray", ls="--")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    picture.supxlabel("cases in a batch")
    picture.supylabel("cases a second")
    picture.legend(legend.values(), legend, loc="outside upper center", ncols=max(columns, 3))
    picture.savefig(path)
    print(f"The plot is in {path}.")


def _names(series: Series) -> Row:
    return {"network": series.network, "task": series.task, "contender": series.contender}


def _target(network: str, figure: str, cases: int, measured: float, target: float) -> Row:
    return {
        "network": network,
        "figure": figure,
        "cases": cases,
        "measured": measured,
        "target": target,
    }


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"

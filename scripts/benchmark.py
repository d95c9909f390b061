"""Time torchbp beside its peers, after checking that all give the same answers.

Most peers come with `pip install ".[benchmark]"`. Those that are not installed are left out.
On a card, the default is the part `scaling`, which ends within eight minutes.
"""

import argparse
import json
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

PARTS = {
    "marginals": "all marginals of each network, beside pyAgrum and bayesian-cpp",
    "interfaces": "data frames, working memory and start-up",
    "files": "CSV to Parquet beside Arrow, and loading beside pyAgrum",
    "choices": "MPE beside marginals, and sampling beside pgmpy",
    "grids": "loopy BP beside PGMax",
    "learning": "EM, gradients and an HMM, beside pyAgrum and hmmlearn",
    "scaling": "each task and backend from 1 case to 2^24, beside the CPU and torch.compile",
}
TASKS = ["marginals", "log-evidence", "mpe", "training-step", "em", "loopy"]
CONTENDERS = ["triton", "einsum", "numba", "compiled"]


def parse_arguments() -> argparse.Namespace:
    parts = "\n".join(f"  {name:<12}{what}" for name, what in PARTS.items())
    parser = argparse.ArgumentParser(
        description=f"{__doc__}\nparts:\n{parts}", formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("folder", nargs="?", type=Path, help="of BIF files; without one, networks are generated")
    add("--parts", nargs="+", choices=PARTS, metavar="PART")
    add("--only", nargs="+", default=[], metavar="NAME", help="the networks to time")
    add("--main", metavar="NAME", help="the network for parts that take one; alarm by default")
    add("--device", default="cpu")
    add("--cases", type=int, help="the largest batch: a million, or 2^24 for scaling")
    add("--seconds", type=float, default=1.5, help="roughly, for a figure of marginals or scaling")
    add("--no-peers", dest="peers", action="store_false", help="time torchbp alone")
    add("--json", type=Path, default=Path("benchmark.json"), help="where all the figures go")
    add = parser.add_argument_group("scaling").add_argument
    add("--minutes", type=float, default=8, help="the deadline; what tells most is timed first")
    add("--tasks", nargs="+", choices=TASKS, default=TASKS)
    add("--contenders", nargs="+", choices=CONTENDERS, help="by default, all that the device has")
    add("--compiler", default="inductor", help="the backend of torch.compile")
    arguments = parser.parse_args()
    for name in "cases", "seconds", "minutes":
        if (value := getattr(arguments, name)) is not None and not value > 0:
            parser.error(f"--{name} must be more than 0")
    return arguments


def marginals_table(arguments: argparse.Namespace, device: Any) -> dict[str, Any]:
    from benchmarks import marginals, workloads
    from benchmarks.timing import backends_on, number

    backends = backends_on(device)
    print("Cases per second for all marginals, in float32.\n")
    headings = ["network", "batch", *backends, "best peer", "ratio", "one case / pyAgrum", "peer"]
    print(f"| {' | '.join(headings)} |")
    print(f"|---|{'--:|' * (4 + len(backends))}---|")
    rows = {}
    for name, network in workloads.networks(arguments.folder, arguments.only):
        row = rows[name] = marginals.measure(
            network, device, arguments.cases, arguments.seconds, arguments.peers
        )
        peer, rates = row["best_peer"], row["backends"]
        figures = [
            max(row["batch"].values()),
            *[rates[backend] for backend in backends],
            row["peers"].get(peer),
        ]
        cells = map(number, [*figures, row["ratio"], row["one_case_ratio"]])
        print(f"| {' | '.join([name, *cells, peer or 'none'])} |", flush=True)
    ratios = [row["ratio"] for row in rows.values() if row["ratio"]]
    mean = geometric_mean(ratios) if ratios else None
    print(f"\nGeometric mean of the ratios: {number(mean)}")
    for peer in sorted({peer for row in rows.values() for peer in row["wrong_peers"]}):
        count = sum(peer in row["wrong_peers"] for row in rows.values())
        print(f"{peer} answers {count} of the networks wrongly, and does not count on those.")
    return {"networks": rows, "geometric_mean": mean}


def named_figures(
    part: str, arguments: argparse.Namespace, device: Any
) -> Iterator[tuple[str, float]]:
    from benchmarks import case_files, choices, grids, interfaces, learning, loading, workloads

    folder, cases, peers = arguments.folder, arguments.cases, arguments.peers

    def main_network() -> Any:
        name = arguments.main or ("alarm" if folder else "small")
        return next(workloads.networks(folder, [name]))[1]

    if part == "interfaces":
        yield from interfaces.measure(main_network(), device, cases).items()
    elif part == "files":
        yield from case_files.measure(main_network(), device, cases).items()
        for name, times in loading.measure(folder).items() if folder and peers else ():
            yield from ((f"ms to load {name} with {library}", ms) for library, ms in times.items())
    elif part == "choices":
        for name, network in workloads.networks(folder, arguments.only):
            yield (
                f"times as long for MPE as for marginals, {name}",
                choices.mpe_against_marginals(network, device, cases),
            )
        yield from choices.sampling(main_network(), device, cases, peers).items()
    elif part == "grids":
        yield from grids.measure(device, peers)
    else:
        yield from learning.measure(folder, device, peers).items()


def main() -> None:
    started, arguments = time.monotonic(), parse_arguments()
    # Each peer's process imports this file again, and has no need of torch.
    import torch
    from benchmarks.scaling import schedule
    from benchmarks.timing import number

    from torchbp import BackendError
    from torchbp.inference.machine import checked_device

    try:
        device = checked_device(arguments.device)
    except BackendError as error:
        raise SystemExit(str(error)) from None
    report: dict[str, Any] = {
        "machine": platform.machine(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }

    def save(**figures: Any) -> None:
        report.update(figures)
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")

    sound, most_cases = True, arguments.cases
    for part in arguments.parts or ["marginals" if device.type == "cpu" else "scaling"]:
        arguments.cases = most_cases or (2**24 if part == "scaling" else 1_000_000)
        if part == "marginals":
            save(**marginals_table(arguments, device))
        elif part == "scaling":
            sound = schedule.run(arguments, device, started, lambda found: save(scaling=found))
        else:
            print(f"\n{part}: {PARTS[part]}")
            for what, figure in named_figures(part, arguments, device):
                report.setdefault(part, {})[what] = figure
                print(f"{number(figure):>12}  {what}", flush=True)
            save()
        started = time.monotonic()
    if not sound:
        raise SystemExit("A backend failed, or gave a wrong answer.")


if __name__ == "__main__":
    main()

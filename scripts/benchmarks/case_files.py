"""The command line from CSV to Parquet, beside Arrow reading the one and writing the other."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch

import torchbp as tb
from benchmarks.timing import agree, best_seconds, fastest
from benchmarks.workloads import draw_cases
from torchbp.cli import main

_CHECKED_CASES = 1000


def measure(network: tb.BayesianNetwork, device: torch.device, count: int) -> dict[str, float]:
    cases = draw_cases(network, count)
    with tempfile.TemporaryDirectory() as folder:
        model, source, result, copy = (
            str(Path(folder, name)) for name in ("n.bif", "in.csv", "out.parquet", "copy.parquet")
        )
        tb.save(network, model)
        _write_csv(network, cases, source)
        arguments = ["query", model, "--cases", source, "-o", result]
        arguments += [f"--{option}={value}" for option, value in fastest(device).items()]
        if main(arguments):
            raise SystemExit("The command fails.")
        scores = pyarrow.parquet.read_table(result)
        _check(network, cases, scores)

        def arrow_alone(**options: bool) -> None:
            pyarrow.csv.read_csv(source)
            pyarrow.parquet.write_table(scores, copy, **options)

        calls = {
            "ours": lambda: main(arguments),
            "process": lambda: subprocess.check_call([sys.executable, "-m", "torchbp", *arguments]),
            "arrow": arrow_alone,
            # These are the options that the command writes with.
            "tuned": lambda: arrow_alone(use_dictionary=False, write_statistics=False),
        }
        cpu = torch.device("cpu")
        seconds = {name: best_seconds(call, cpu, repeats=1) for name, call in calls.items()}
    return {
        f"seconds for {count:,} cases from CSV to Parquet": seconds["ours"],
        "seconds for the same as a new process": seconds["process"],
        "seconds for Arrow alone to read and write them": seconds["arrow"],
        "seconds for Arrow alone without dictionaries or statistics": seconds["tuned"],
        "times as long as the faster Arrow alone": seconds["ours"]
        / min(seconds["arrow"], seconds["tuned"]),
    }


def _write_csv(network: tb.BayesianNetwork, cases: torch.Tensor, path: str) -> None:
    columns = {
        name: pa.array(network.states[name]).take(pa.array(column, mask=column < 0))
        for name, column in zip(network.variables, cases.numpy().T, strict=True)
    }
    pyarrow.csv.write_csv(pa.table(columns), path)


def _check(network: tb.BayesianNetwork, cases: torch.Tensor, scores: pa.Table) -> None:
    expected = tb.CliqueTreeBP(network).marginals(cases[-_CHECKED_CASES:]).flat
    found = np.stack([column[-len(expected) :].to_numpy() for column in scores.columns[:-1]], 1)
    if len(scores) != len(cases) or not agree(found, expected, 1e-5):
        raise SystemExit("The Parquet file holds a wrong answer.")

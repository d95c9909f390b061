"""What lies around the kernel: data frames, working memory and the start of a process."""

import os
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import torch

import torchbp as tb
from benchmarks.timing import agree, best_seconds, fastest
from benchmarks.workloads import draw_cases

_FIRST_ANSWER = """
import sys, time, torch
start = time.perf_counter()
import torchbp as tb
imported = time.perf_counter()
tb.CliqueTreeBP(tb.load(sys.argv[1]), device=sys.argv[2]).marginals().flat.cpu()
print(imported - start, time.perf_counter() - start)
"""


def measure(network: tb.BayesianNetwork, device: torch.device, count: int) -> dict[str, float]:
    return _batches(network, device, count) | _start_up(network, device)


def _batches(network: tb.BayesianNetwork, device: torch.device, count: int) -> dict[str, float]:
    import pandas

    engine = tb.CliqueTreeBP(network, dtype=torch.float32, **fastest(device))
    cases = draw_cases(network, count)
    categoricals = pandas.DataFrame(
        {
            name: pandas.Categorical.from_codes(column.numpy(), network.states[name])
            for name, column in zip(network.variables, cases.T, strict=True)
        }
    )
    frames = {
        "categoricals": categoricals,
        "strings": categoricals.astype("string"),
        "string objects": categoricals.astype(object),
    }
    expected = engine.marginals(cases).flat.cpu()
    tensor_time = best_seconds(lambda: engine.marginals(cases), device, repeats=5)
    figures = {f"seconds for {count:,} cases from a tensor": tensor_time}
    for kind, frame in frames.items():
        if not agree(engine.marginals(frame).flat, expected, 1e-6):
            raise SystemExit(f"A frame of {kind} gets a wrong answer.")
        elapsed = best_seconds(lambda frame=frame: engine.marginals(frame), device, repeats=5)
        figures[f"times as long from pandas {kind}"] = elapsed / tensor_time
    if device.type == "cpu":
        for rows in (count // 2, count):
            figure = _working_bytes(engine, frames["strings"].iloc[:rows]) / 1e6
            figures[f"MB of working arrays for {rows:,} cases from strings"] = figure
    return figures


def _working_bytes(engine: tb.CliqueTreeBP, frame: object) -> int:
    """The peak of NumPy's allocations, less the result. They are the large ones on the CPU."""
    tracemalloc.start()
    posterior = engine.marginals(frame)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    del posterior
    return peak - held


def _start_up(network: tb.BayesianNetwork, device: torch.device) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        tb.save(network, path := Path(folder, "network.bif"))
        command = [sys.executable, "-c", _FIRST_ANSWER, str(path), str(device)]
        environment = os.environ | {"NUMBA_CACHE_DIR": folder}
        first, *later = [
            list(map(float, subprocess.check_output(command, env=environment).split()))
            for _ in range(4)
        ]
    return {
        "seconds to import torchbp after torch": min(times[0] for times in later),
        "seconds from torch's import to a first answer, compiling": first[1],
        "seconds from torch's import to a first answer, cached": min(times[1] for times in later),
    }

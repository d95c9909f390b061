import importlib
import json
import multiprocessing
import os
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from device_checks import CUDA, chain
from oracles import holmes
from simulated_card import Card

import torchbp as tb

SCRIPTS = Path(__file__).parents[1] / "scripts"
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)


@pytest.fixture
def benchmark(tmp_path, monkeypatch, capsys):
    def run(options):
        path = tmp_path / "b.json"
        monkeypatch.setattr(sys, "argv", ["benchmark.py", *options.split(), "--json", str(path)])
        importlib.import_module("benchmark").main()
        return capsys.readouterr().out, json.loads(path.read_text())

    return run


@pytest.fixture
def measure(monkeypatch):
    """One series in this process, on a chain of two variables."""
    from benchmarks.scaling import series

    monkeypatch.setattr(series.networks, "load", lambda folder, name: chain(2))
    monkeypatch.setattr(series, "gc", SimpleNamespace(collect=lambda: 0))

    def run(task, contender="einsum", sizes=(300,), device=CPU, seconds=1e-6):
        settings = series.Settings(None, device, seconds, "eager")
        return list(series.measure(series.Series("chain", task, contender, sizes), settings))

    return run


def test_the_benchmark_checks_and_times_a_generated_network(benchmark):
    table, report = benchmark("--only tiny --no-peers --cases 200 --seconds 0.01")
    assert "| tiny |" in table
    assert set(report["networks"]["tiny"]["backends"]) == {"numba", "einsum"}


def test_scaling_times_every_task_and_draws_it(benchmark, tmp_path):
    table, report = benchmark(
        "--parts scaling --only asia-sized --cases 2 --seconds 0.001 --contenders einsum"
    )
    found, tasks = report["scaling"], importlib.import_module("benchmark").TASKS
    assert tasks == list(importlib.import_module("benchmarks.scaling.tasks").TASKS)
    assert [(row["task"], row["cases"]) for row in found["figures"]] == [
        (task, cases) for task in tasks for cases in (1, 2)
    ]
    marginals = found["figures"][0]
    moved = (8 + 4 * 17) * marginals["cases_per_second"]
    assert marginals["share_of_limit"] == pytest.approx(
        moved / found["copy_bytes_per_second"]["cpu"]
    )
    assert not found["failures"] + found["not_reached"]
    assert "| loopy | asia-sized | einsum |" in table
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a card")
def test_a_missing_card_is_said_in_a_line(benchmark):
    with pytest.raises(SystemExit, match="no CUDA"):
        benchmark("--device cuda")


def test_scaling_runs_on_a_simulated_card(measure, monkeypatch):
    for name in "synchronize", "reset_peak_memory_stats", "empty_cache":
        monkeypatch.setattr(torch.cuda, name, lambda *device: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 123)
    with Card().installed() as card:
        monkeypatch.setattr(torch.accelerator, "synchronize", lambda device: card.wait())
        for task in "marginals", "mpe", "training-step", "em":
            assert [figure.peak_bytes for figure in measure(task, device=CUDA)] == [123]
        card.free_bytes = 30_000
        assert len(measure("marginals", sizes=(1, 1000), device=CUDA)) == 1


def test_the_compiled_contender_runs_what_the_compiler_returns(measure, monkeypatch):
    from benchmarks.scaling.series import WrongAnswerError

    assert len(measure("log-evidence", "compiled")) == 1

    def miscompile(graph, **options):
        return lambda *given: [
            part * 0.5 if part.is_floating_point() else part for part in graph(*given)
        ]

    monkeypatch.setattr(torch, "compile", miscompile)
    with pytest.raises(WrongAnswerError):
        measure("log-evidence", "compiled")


@pytest.mark.parametrize("row", [0, 260, 599])
def test_one_wrong_row_anywhere_stops_the_timing(measure, monkeypatch, row):
    from benchmarks.scaling.series import WrongAnswerError

    def spoilt(engine, cases, right=tb.CliqueTreeBP.log_evidence):
        return right(engine, cases) + 1e-3 * (torch.arange(len(cases)) == row) * (len(cases) == 600)

    monkeypatch.setattr(tb.CliqueTreeBP, "log_evidence", spoilt)
    with pytest.raises(WrongAnswerError, match="600 cases"):
        measure("log-evidence", sizes=(600,))


def test_a_worker_is_stopped_at_its_deadline_and_outlives_faults():
    from benchmarks.scaling.worker import JobError, Worker

    worker, others = Worker(), set(multiprocessing.active_children())
    for job, seconds, reason in [
        (partial(map, time.sleep, [600]), 0.1, "not finished"),
        (partial(map, os._exit, [3]), 60, "died"),
        (partial(map, int, "x"), 60, "ValueError"),
    ]:
        with pytest.raises(JobError, match=reason):
            list(worker.results(job, seconds))
        assert set(multiprocessing.active_children()) <= others
    assert list(worker.results(partial(map, int, "12"), 60)) == [1, 2]
    worker.close()


def test_the_targets_are_timed_first_and_printed_beside_their_figures():
    from benchmarks.scaling import report, schedule
    from benchmarks.scaling.series import Figure

    names, sizes = ["alarm", "asia", "link"], schedule.batch_sizes(2**24)
    contenders = ["triton", "einsum", "numba", "compiled"]
    waiting = schedule.in_order(names, ["marginals", "em"], contenders, sizes)
    assert (sizes[0], sizes[-2:]) == (1, (2**20, 2**24))
    found = report.Findings("cuda:0", {"cuda:0": 1e12})
    for series, rate in zip(waiting, [6e8, 5e7, 9e8, 1e8], strict=False):
        found.add(series, CUDA, Figure(2**20, rate, 1.0, 1e11, 10**9))
    found.fail(waiting[-1], "no compiler", timed_out=False)
    assert not found.has_fault()
    found.fail(waiting[4], "a wrong answer", timed_out=False)
    assert found.has_fault()
    text = "\n".join(report.lines(found, waiting[5:]))
    assert "| alarm | triton over einsum | 1,048,576 | 12 | 10 | met |" in text
    assert "| asia | triton over einsum | 1,048,576 | 9 | 10 | missed |" in text
    assert "| 600,000,000 | 500,000,000 | met |" in text
    assert "FAILED: alarm, em, triton: a wrong answer" in text


def test_the_benchmark_hands_pyagrum_the_same_network():
    pytest.importorskip("pyagrum")
    from benchmarks.peers import installed_peers

    net = holmes()
    families = [
        (list(map(net.position, net.parents[v])), net.tables[v].numpy()) for v in net.variables
    ]
    solve, as_numbers = next(installed_peers(1))[1](families)
    assert as_numbers(solve({2: 1})[1])[1] == pytest.approx(0.338235, abs=1e-6)

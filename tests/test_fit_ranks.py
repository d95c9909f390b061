"""`fit` on two gloo ranks gives what one process gets from all the data."""

import logging
import multiprocessing
import os
import runpy
import socket
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr
from datetime import timedelta
from functools import partial
from io import StringIO
from pathlib import Path
from threading import Event
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
from oracles import assert_close, holmes, random_bayesian

import torchbp as tb
from torchbp.learning import ranks as ranks_module

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="this torch is not distributed")

EXAMPLES = Path(__file__).parents[1] / "examples"
FEW_UPDATES = {"max_iter": 4, "tol": 0}


def join(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n[:2] == "lo")
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    patience = timedelta(seconds=60)
    dist.init_process_group("gloo", store.as_uri(), patience, world_size=2, rank=rank)


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    """Runs one function on each rank, and gives what each returned or raised."""
    store, spawn = tmp_path_factory.mktemp("ranks") / "store", multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn, join, (0, store)) as first,
        ProcessPoolExecutor(1, spawn, join, (1, store)) as second,
    ):

        def run(on_first, on_second):
            outcomes = first.submit(on_first), second.submit(on_second)
            return [outcome.exception() or outcome.result() for outcome in outcomes]

        yield run


class Fitted(NamedTuple):
    states: dict
    tables: dict
    log_likelihoods: list
    objectives: list
    converged: bool
    warnings: list
    stderr: str


def fitted(model, data, seed=None, **options):
    if seed is not None:
        options["generator"] = torch.Generator().manual_seed(seed)
    with warnings.catch_warnings(record=True) as caught, redirect_stderr(StringIO()) as stderr:
        warnings.simplefilter("always")
        result = tb.fit(model, data, **{"backend": "einsum", **options})
    return Fitted(
        dict(result.model.states),
        {key: table.tolist() for key, table in result.model.tables.items()},
        result.log_likelihoods,
        result.objectives,
        result.converged,
        [(Path(warning.filename).name, str(warning.message)) for warning in caught],
        stderr.getvalue(),
    )


def fit(*arguments, **options):
    return partial(fitted, *arguments, **options)


def assert_both_equal(found, expected):
    assert found[0] == found[1]
    assert (found[0].states, found[0].converged) == (expected.states, expected.converged)
    assert found[0].warnings == expected.warnings
    assert found[0].log_likelihoods == pytest.approx(expected.log_likelihoods, abs=1e-9)
    assert found[0].objectives == pytest.approx(expected.objectives, abs=1e-9)
    for key, table in expected.tables.items():
        assert_close(torch.tensor(found[0].tables[key], dtype=torch.float64), table, 1e-10)


def network(seed=3):
    return random_bayesian(np.random.default_rng(seed), 5)


def cases_of(net, count, missing=0.3):
    random = np.random.default_rng(0)
    cases = random.integers([len(s) for s in net.states.values()], size=(count, len(net.states)))
    return torch.from_numpy(np.where(random.random(cases.shape) < missing, -1, cases))


@pytest.mark.parametrize("split", [0, 1, 17, 40])
def test_uneven_and_empty_shards_with_weights_a_prior_and_soft_evidence(on_ranks, split):
    net, random = network(), torch.Generator().manual_seed(0)
    cases, weights = cases_of(net, 40), torch.rand(40, generator=random)
    soft = torch.rand(40, sum(map(len, net.states.values())), generator=random)

    def part(rows):
        return fit(net, cases[rows], weights=weights[rows], likelihoods=soft[rows], prior=0.5)

    found = on_ranks(part(slice(split)), part(slice(split, None)))
    assert_both_equal(found, part(slice(None))())


@pytest.mark.parametrize("complete", [(0, 20), (20, 40), (0, 40)])
def test_complete_cases_on_one_rank_or_on_both(on_ranks, complete):
    cases, rows = cases_of(network(), 40), slice(*complete)
    cases[rows] = cases_of(network(), 40, missing=0)[rows]
    found = on_ranks(*[fit(network(), shard, tol=1e-3) for shard in cases.split(20)])
    assert_both_equal(found, fitted(network(), cases, tol=1e-3))
    assert (len(found[0].objectives) == 1) == (complete == (0, 40))


def test_random_tables_are_those_of_rank_0(on_ranks):
    cases, options = cases_of(network(), 30), {"start": "random", "restarts": 2, **FEW_UPDATES}
    found = on_ranks(
        fit(network(), cases[:9], seed=5, **options), fit(network(), cases[9:], **options)
    )
    assert_both_equal(found, fitted(network(), cases, seed=5, **options))
    first, second = on_ranks(*[fit(network(), shard, **options) for shard in cases.split(15)])
    assert first == second


@pytest.mark.parametrize("kinds", [["x", "y", "x"], [None] * 3])
def test_a_variable_is_latent_only_if_no_rank_observes_it(on_ranks, kinds):
    frame = pd.DataFrame({"kind": [None] * 4 + kinds, "a": list("ppqqpqp"), "b": list("ppqqpqq")})
    edges, options = [("kind", "a"), ("kind", "b")], {"states": {"kind": list("xy")}, **FEW_UPDATES}
    found = on_ranks(fit(edges, frame[:4], 0, **options), fit(edges, frame[4:], 1, **options))
    assert_both_equal(found, fitted(edges, frame, 0, **options))
    restarted = found[0].tables != fitted(edges, frame, restarts=0, **options).tables
    assert restarted or kinds[0] is not None


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, lambda f: f.astype("category")])
def test_states_are_found_in_all_the_shards(on_ranks, convert):
    frame = pd.DataFrame(
        {"size": [10, 10, 30, 9, 10, None], "sold": ["y", "y", "y", "n", None, "y"]}
    )
    shards, edges = [frame[:3].astype({"size": int}), frame[3:]], [("size", "sold")]
    found = on_ranks(*[fit(edges, convert(shard), **FEW_UPDATES) for shard in shards])
    assert found[0].states == {"size": ("9", "10", "30"), "sold": ("n", "y")}
    assert_both_equal(found, fitted(edges, convert(frame), **FEW_UPDATES))


@pytest.mark.parametrize(
    "nothing",
    [
        None,
        [],
        list,
        pd.DataFrame(),
        pd.DataFrame(columns=["a", "b"]),
        pa.table({}),
        {},
        {"a": []},
        {"id": []},
    ],
    ids=["None", "list", "stream", "frame", "header", "table", "dict", "column", "other column"],
)
def test_every_way_to_say_that_a_shard_is_empty(on_ranks, nothing):
    levels = pd.Categorical(["low", "high", None], ["low", "mid", "high"])
    frame, edges = pd.DataFrame({"a": levels, "b": [1, 2, 2]}), [("a", "b")]
    found = on_ranks(fit(edges, nothing, **FEW_UPDATES), fit(edges, frame, **FEW_UPDATES))
    assert found[0].states["a"] == ("low", "mid", "high")
    assert_both_equal(found, fitted(edges, frame, **FEW_UPDATES))


def test_streams_of_unequal_length(on_ranks):
    cases = cases_of(network(), 40)
    streams = partial(iter, cases[:31].split(4)), list(cases[31:].split(5))
    found = on_ranks(*[fit(network(), stream, **FEW_UPDATES) for stream in streams])
    assert_both_equal(found, fitted(network(), cases, **FEW_UPDATES))


class FailsOnItsThirdReading:
    readings = 0

    def __iter__(self):
        self.readings += 1
        if self.readings == 3:
            raise OSError("The disk is gone.")
        yield {"holmes": ["wet"]}


GOOD = {"holmes": ["wet", "dry"]}


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (fit(holmes(), {"rain": ["no", "ye"]}), tb.EvidenceError, 'Case 1: "ye" is not a state'),
        (fit(holmes(), GOOD, weights=[1, -1]), tb.EvidenceError, "Case 1: the weight is -1"),
        (fit(holmes(), [{"rain": "yes", "watson": "dry"}]), tb.ImpossibleEvidenceError, "Case 0"),
        (fit(holmes(), GOOD, memory_limit=1), tb.IntractableError, "One case needs"),
        (fit(holmes(), GOOD, generator=3), tb.ModelError, "generator must be"),
    ],
)
def test_an_error_on_one_rank_is_raised_on_both(on_ranks, rank, bad, error, message):
    jobs = [fit(holmes(), GOOD), fit(holmes(), GOOD)]
    jobs[rank] = bad
    for raised in on_ranks(*jobs):
        assert type(raised) is error
        assert str(raised).startswith(f"On rank {rank}: {message}")


def test_a_stream_that_breaks_in_a_later_update_stops_both(on_ranks):
    first, second = on_ranks(fit(holmes(), GOOD), fit(holmes(), FailsOnItsThirdReading()))
    assert repr(first) == "TorchBPError('On rank 1: OSError: The disk is gone.')"
    assert repr(second) == "OSError('The disk is gone.')"


def unpickled_only_by(process):
    if process != os.getpid():
        raise ImportError("No such class here.")
    return "local"


class LocalLabel:
    def __reduce__(self):
        return unpickled_only_by, (os.getpid(),)


def fitted_to_a_local_label():
    return fitted([("a", "b")], {"a": [LocalLabel()], "b": [0]})


def test_a_label_that_one_rank_cannot_unpickle_stops_both(on_ranks):
    first, second = on_ranks(fitted_to_a_local_label, fit([("a", "b")], []))
    assert repr(first) == "TorchBPError('On rank 1: ImportError: No such class here.')"
    assert repr(second) == "ImportError('No such class here.')"


def test_no_cases_on_any_rank_is_an_error(on_ranks):
    for raised in on_ranks(fit(holmes(), []), fit(holmes(), None)):
        assert repr(raised) == "EvidenceError('The data has no cases.')"


@pytest.mark.parametrize(
    ("model", "options", "part"),
    [
        (network(), {}, "the model's structure"),
        (holmes().with_tables({"rain": [0.7, 0.3]}), {}, "in the starting tables."),
        ([("rain", "holmes")], {}, "in the kind of model."),
        (holmes(), {"learn": ["rain"]}, "in learn."),
        (holmes(), {"prior": {"rain": 1}}, "in prior."),
        (holmes(), {"tol": 0, "restarts": 1}, "in tol and restarts."),
        (holmes(), {"engine": tb.LoopyBP, "damping": 0.5}, "in engine and damping."),
    ],
)
def test_ranks_that_disagree_are_refused(on_ranks, model, options, part):
    for raised in on_ranks(fit(holmes(), GOOD), fit(model, GOOD, **options)):
        assert type(raised) is tb.ModelError
        assert str(raised).startswith("Ranks 0 and 1 differ")
        assert part in str(raised)


def test_ranks_that_disagree_on_the_edges_are_refused(on_ranks):
    data = {"a": [0, 1], "b": [0, 1]}
    for raised in on_ranks(fit([("a", "b")], data), fit([("b", "a")], data)):
        assert "differ in the edges." in str(raised)


def test_only_rank_0_shows_progress(on_ranks):
    first, second = on_ranks(*[fit(holmes(), d, progress=True, **FEW_UPDATES) for d in ([], GOOD)])
    assert "cases" in first.stderr
    assert second.stderr == ""


def test_data_that_was_not_sharded_gets_a_warning(on_ranks):
    for found in on_ranks(*[fit(holmes(), GOOD, **FEW_UPDATES)] * 2):
        ((place, message),) = found.warnings
        assert place == "test_fit_ranks.py"
        assert "each case counts 2 times" in message


def fitted_in_group(members, data):
    return fitted(holmes(), data, group=dist.new_group(members), **FEW_UPDATES)


def test_a_fit_can_be_local_or_in_a_named_group(on_ranks):
    alone, other = fitted(holmes(), GOOD, **FEW_UPDATES), {"holmes": ["wet"]}
    found, _ = on_ranks(fit(holmes(), GOOD, group="local", **FEW_UPDATES), int)
    assert_both_equal([found] * 2, alone)
    outsider, found = on_ranks(*[partial(fitted_in_group, [1], GOOD)] * 2)
    assert_both_equal([found] * 2, alone)
    assert "a process group that this rank is in" in str(outsider)
    found = on_ranks(*[partial(fitted_in_group, [0, 1], data) for data in (GOOD, other)])
    assert_both_equal(found, fitted(holmes(), [GOOD, other], **FEW_UPDATES))


def fitted_early(note):
    with patch.object(ranks_module, "_PATIENCE_SECONDS", 0.01):
        logging.getLogger("torchbp").addHandler(logging.FileHandler(note))
        return fitted(holmes(), GOOD, **FEW_UPDATES)


def fitted_once_missed(note):
    for _ in range(3000):
        if note.read_text():
            break
        Event().wait(0.01)
    return fitted(holmes(), [], **FEW_UPDATES)


def test_a_rank_that_waits_alone_says_why(on_ranks, tmp_path):
    (note := tmp_path / "log").touch()
    found = on_ranks(partial(fitted_early, note), partial(fitted_once_missed, note))
    assert_both_equal(found, fitted(holmes(), GOOD, **FEW_UPDATES))
    assert 'To fit on one rank alone, pass group="local".' in note.read_text()


def test_torchrun_without_a_process_group_gets_a_warning(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    ((place, message),) = fitted(holmes(), GOOD, **FEW_UPDATES).warnings
    assert place == "test_fit_ranks.py"
    assert "init_process_group" in message
    assert not fitted(holmes(), GOOD, group="local", **FEW_UPDATES).warnings


@pytest.mark.parametrize(
    ("backend", "device"), [("gloo", "cpu"), ("nccl", "cuda"), ("cuda:nccl,cpu:gloo", "cpu")]
)
def test_counts_are_reduced_where_the_backend_takes_them(backend, device):
    config = dist.distributed_c10d.BackendConfig(dist.Backend(backend))
    assert ranks_module.device_for(str(config)) == device


def example_log_likelihoods():
    with patch.object(tb, "fit", partial(tb.fit, backend="einsum")):
        return runpy.run_path(EXAMPLES / "fit_on_ranks.py")["fit_shard"]().log_likelihoods


def test_the_example(on_ranks):
    net = tb.load(EXAMPLES / "espresso.bif")
    expected = fitted(net, tb.load_evidence(EXAMPLES / "cases.csv", net, ignore=["id"]), prior=1)
    for found in on_ranks(example_log_likelihoods, example_log_likelihoods):
        assert found == pytest.approx(expected.log_likelihoods, abs=1e-9)

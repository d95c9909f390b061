"""Engines, layers and results under pickling, threads and forks."""

import copy
import gc
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event, Thread, Timer

import numpy as np
import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock
from oracles import assert_close, enumerate_posterior, holmes, random_indices, random_polytree

import torchbp as tb
from torchbp.inference import passer, planner
from torchbp.inference.cache import RecentCache

ENGINES = [tb.CliqueTreeBP, tb.VariableElimination, tb.PolytreeBP, tb.LoopyBP]
NET = random_polytree(np.random.default_rng(1), 6, zeros=0.2)
CASES = random_indices(np.random.default_rng(0), NET, 40)

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def check_marginals(engine, count=40, asked=6):
    names = NET.variables[:asked]
    logs, _ = enumerate_posterior(NET, CASES[:count], names)
    assert_close(engine(CASES[:count], variables=names).flat, logs.exp(), 1e-5)


def check_gradient(engine, name):
    """The gradient of the log evidence with respect to log-likelihoods is the posterior."""
    logs, total = enumerate_posterior(NET, CASES, [name])
    scores = torch.zeros(logs.shape, requires_grad=True)
    engine.log_evidence(CASES, log_likelihoods={name: scores})[total.isfinite()].sum().backward()
    assert_close(scores.grad, logs.exp().nan_to_num(0), 1e-5)


@pytest.mark.parametrize("kind", ENGINES)
def test_used_engines_and_their_results_can_be_pickled(kind):
    engine = kind(NET, backend="einsum")
    posterior, best = engine.marginals(CASES), engine.mpe(CASES)
    check_marginals(pickled(engine).marginals)
    assert pickled(posterior).to_frame().equals(posterior.to_frame())
    assert pickled(best).to_frame().equals(best.to_frame())


@pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy])
@pytest.mark.parametrize("kind", [tb.CliqueTreeBP, tb.PolytreeBP, tb.LoopyBP])
@pytest.mark.parametrize(
    "evidence", [{"holmes": "wet"}, {"holmes": ["wet", None]}, torch.tensor([[-1, -1, 1, -1]])]
)
def test_a_copy_of_a_calibration_goes_on_sending(duplicate, kind, evidence):
    engine = kind(holmes(), backend="einsum")
    calibrate = partial(engine.calibrate, evidence, likelihoods={"watson": [0.2, 0.7]})
    whole, stepped = calibrate(), calibrate(schedule=[])
    for edge in duplicate(whole).schedule:
        assert len(duplicate(stepped.messages)) == len(whole.messages)
        stepped = duplicate(stepped).send(*edge)
    for found, expected in zip(duplicate(stepped.beliefs), whole.beliefs, strict=True):
        assert_close(found, expected, 1e-6)


def test_a_pickled_calibration_keeps_what_float32_would_lose():
    engine = tb.PolytreeBP(holmes(), backend="einsum")
    doubt = torch.tensor([0.0, -200.0])
    whole = engine.calibrate({"sprinkler": "no", "holmes": "wet"}, log_likelihoods={"rain": doubt})
    for edge in whole.schedule:
        assert_close(pickled(whole).send(*edge).log_evidence, whole.log_evidence, 1e-6)
    assert pickled(whole.belief)["rain"].tolist() == [0, 1]


@pytest.fixture
def restless_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def run_together(jobs):
    with ThreadPoolExecutor(4) as pool:
        for outcome in [pool.submit(job) for job in jobs]:
            outcome.result()


@pytest.mark.usefixtures("restless_threads")
@pytest.mark.parametrize("kind", ENGINES)
def test_threads_with_different_queries_on_a_cold_engine_that_evicts(kind, backend, monkeypatch):
    monkeypatch.setattr(planner, "_MOST_PLANS", 2)
    monkeypatch.setattr(passer, "_MOST_PLANS", 2)
    engine, jobs = kind(NET, backend=backend), []
    for asked, name in enumerate(NET.variables, 1):
        jobs += [partial(check_marginals, engine.marginals, count, asked) for count in (3, 40)]
        jobs.append(partial(check_gradient, engine, name))
    run_together(jobs)
    assert gc.isenabled()


@pytest.mark.usefixtures("restless_threads")
def test_threads_share_a_layer_and_their_gradients_add_up(backend):
    shared, alone = (tb.nn.BeliefLayer(NET, backend=backend) for _ in range(2))
    cases = CASES[enumerate_posterior(NET, CASES)[1].isfinite()]
    run_together(
        [lambda part=part: shared.log_prob(part).sum().backward() for part in cases.split(5)]
    )
    alone.log_prob(cases).sum().backward()
    assert_close(shared.logits.grad, alone.logits.grad, 1e-5)


@pytest.mark.usefixtures("restless_threads")
def test_threads_never_miss_an_item_that_is_cached():
    cache, made = RecentCache(2), []
    get = partial(cache.get, make=lambda: made.append(0) or len(made))
    assert [get(key) for key in "abacab"] == [1, 2, 1, 3, 1, 4]
    run_together([lambda: [get("a") for _ in range(5000)]] * 4)
    assert len(made) == 4


def check_in_a_child(job):
    child = multiprocessing.get_context("fork").Process(target=job, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@forks
@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")
@pytest.mark.parametrize("kind", ENGINES)
def test_a_child_uses_the_engine_and_the_layer_of_its_parent(kind, backend):
    engine, layer = kind(NET, backend=backend), tb.nn.BeliefLayer(NET, engine=kind, backend=backend)

    def job():
        check_marginals(engine.marginals)
        check_marginals(layer)
        check_gradient(engine, "v0")

    job()
    check_in_a_child(job)


@forks
def test_a_fork_while_another_thread_plans(monkeypatch):
    """That thread is inside a cached property and a cache's pause of the cycle collector."""
    engine, inside, forked = tb.LoopyBP(NET, backend="einsum"), Event(), Event()
    decoder = passer.Decoder

    def held_up(*arguments):
        if not inside.is_set():
            inside.set()
            forked.wait()
        return decoder(*arguments)

    def job():
        assert gc.isenabled()
        engine.mpe(CASES)
        check_marginals(engine.marginals)

    monkeypatch.setattr(passer, "Decoder", held_up)
    thread = Thread(target=RecentCache(1).get, args=["key", partial(engine.mpe, CASES)])
    thread.start()
    try:
        assert inside.wait(60)
        check_in_a_child(job)
    finally:
        forked.set()
        thread.join()


@forks
@pytest.mark.parametrize("work", ["compile", "import"])
def test_a_fork_waits_for_another_thread_to(work, tmp_path, monkeypatch):
    inside, release = Event(), Event()
    (tmp_path / "slow_module.py").write_text("import sys\nsys.hold()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "hold", lambda: inside.set() or release.wait(), raising=False)
    job = (
        global_compiler_lock(sys.hold) if work == "compile" else partial(__import__, "slow_module")
    )
    Thread(target=RecentCache(1).get, args=["key", job]).start()
    assert inside.wait(60)
    Timer(0.2, release.set).start()
    check_in_a_child(job)
    sys.modules.pop("slow_module", None)

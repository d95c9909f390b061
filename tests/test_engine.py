"""An engine's life: changing models, memory limits, odd structures, threads and interrupts."""

import math
import multiprocessing
import os
import pickle
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from oracles import assert_close, enumerate_posterior, grid, holmes, random_bayesian, random_indices

import torchbp as tb

EDITS = {
    "replaced": lambda net, new: net.tables.__setitem__("watson", new),
    "in place": lambda net, new: net.tables["watson"].copy_(new),
    "through data": lambda net, new: net.tables["watson"].data.copy_(new),
    "data swapped": lambda net, new: setattr(net.tables["watson"], "data", new),
    "through numpy": lambda net, new: np.copyto(net.tables["watson"].numpy(), new.numpy()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_next_query_sees_an_edit_even_of_a_structural_zero(backend, edit):
    net, cases = holmes(), {"rain": ["yes"] * 3}
    engine = tb.CliqueTreeBP(net, backend=backend)
    assert engine.marginals(cases)["watson"][0].tolist() == [0, 1]
    for dry in (0.25, 0.5):
        EDITS[edit](net, torch.tensor([[0.8, 0.2], [dry, 1 - dry]], dtype=torch.float64))
        assert_close(engine.marginals(cases)["watson"][0], [dry, 1 - dry], 1e-6)


@pytest.mark.parametrize(
    ("value", "message"), [(-1, "holds -1"), (math.nan, "nan"), (3, "sums to")]
)
def test_an_edit_that_spoils_a_table_is_refused(value, message):
    net = holmes()
    engine = tb.CliqueTreeBP(net)
    engine.marginals()
    net.tables["watson"][1, 0] = value
    with pytest.raises(tb.ModelError, match=f"watson.*{message}.*rain=yes"):
        engine.marginals()


def test_the_next_query_sees_a_new_variable(backend):
    net = holmes()
    engine = tb.CliqueTreeBP(net, backend=backend)
    engine.marginals()
    net.add("umbrella", 2, [[1, 0], [0.5, 0.5]], ["rain"])
    assert_close(engine.marginals()["umbrella"], [0.9, 0.1], 1e-6)


def test_queries_renormalise_rows_and_leave_the_model_alone(backend):
    net = tb.BayesianNetwork()
    net.add("rounded", 3, [0.33, 0.33, 0.33])
    net.add("weights", 2, [[1, 3], [2, 6], [5, 15]], ["rounded"], normalize=True)
    posterior = tb.CliqueTreeBP(net, backend=backend).marginals()
    assert_close(posterior.flat, [1 / 3, 1 / 3, 1 / 3, 0.25, 0.75], 1e-6)
    assert_close(posterior.log_evidence, 0, 1e-6)
    assert net.tables["rounded"].tolist() == [0.33] * 3


def test_models_with_nothing_to_multiply(backend):
    assert tb.CliqueTreeBP(tb.BayesianNetwork(), backend=backend).log_evidence() == 0
    posterior = tb.CliqueTreeBP(tb.MarkovNetwork({"a": 4, "b": 1}), backend=backend).marginals()
    assert_close(posterior.flat, [0.25] * 4 + [1], 1e-7)
    assert_close(posterior.log_evidence, math.log(4), 1e-6)


def test_a_table_over_sixty_one_state_parents(backend):
    net = tb.BayesianNetwork()
    for index in range(60):
        net.add(f"p{index}", 1, [1])
    net.add("child", 2, torch.tensor([0.4, 0.6]).reshape([1] * 60 + [2]), net.variables)
    assert_close(tb.CliqueTreeBP(net, backend=backend).marginals()["child"], [0.4, 0.6], 1e-6)


@pytest.mark.parametrize("memory_limit", [30_000, 300_000])
@pytest.mark.large
def test_a_batch_is_cut_to_fit_the_memory_limit(backend, memory_limit):
    random = np.random.default_rng(5)
    net = random_bayesian(random, 7, zeros=0.2)
    indices = random_indices(random, net, 500)
    engine = tb.CliqueTreeBP(net, backend=backend, memory_limit=memory_limit)
    assert engine.explain(500).peak_bytes <= memory_limit
    assert_close(engine.marginals(indices).flat, enumerate_posterior(net, indices)[0].exp(), 1e-5)
    indices[432, 0] = 9
    with pytest.raises(tb.EvidenceError, match="Case 432"):
        engine.marginals(indices)


@pytest.mark.parametrize("side", [34, 60])
def test_a_model_that_cannot_fit_is_refused_before_allocating(backend, side):
    engine = tb.CliqueTreeBP(grid(side), backend=backend, memory_limit=2**30)
    explanation = engine.explain()
    assert not explanation.tractable
    tracemalloc.start()
    try:
        with pytest.raises(tb.IntractableError) as refusal:
            engine.marginals(torch.full((side * side,), -1))
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()
    assert f"{explanation.peak_bytes:,} bytes" in str(refusal.value)
    assert all(name in str(refusal.value) for name in explanation.largest_clique)


def test_barren_variables_are_pruned_so_a_small_query_of_a_hard_network_is_answered(backend):
    net, side = tb.BayesianNetwork(), 60
    for row, column in np.ndindex(side, side):
        parents = [f"{row - 1},{column}"] * (row > 0) + [f"{row},{column - 1}"] * (column > 0)
        net.add(
            f"{row},{column}", 2, torch.tensor([0.3, 0.7]).expand([2] * (len(parents) + 1)), parents
        )
    indices = torch.full((5, side * side), -1)
    indices[2, 1] = 0
    posterior = tb.CliqueTreeBP(net, backend=backend).marginals(indices, ["2,2"])
    assert_close(posterior.flat, [[0.3, 0.7]] * 5, 1e-6)
    assert_close(posterior.log_evidence.exp(), [1, 1, 0.3, 1, 1], 1e-6)


def test_explain_describes_the_clique_tree(backend):
    explanation = tb.CliqueTreeBP(holmes(), backend=backend).explain()
    assert (explanation.backend, explanation.cliques, explanation.width) == (backend, 2, 2)
    assert explanation.largest_clique == ("rain", "sprinkler", "holmes")
    assert "8 entries: rain, sprinkler and holmes" in str(explanation)


@pytest.mark.large
def test_two_engines_find_the_same_plan_and_the_same_bits(backend):
    field = grid(9)
    indices = random_indices(np.random.default_rng(0), field, 40)
    first, second = (tb.CliqueTreeBP(field, backend=backend) for _ in range(2))
    assert first.explain(40) == second.explain(40)
    assert torch.equal(first.marginals(indices).flat, second.marginals(indices).flat)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "jax"}, tb.BackendError, '"jax" is not a backend'),
        ({"dtype": torch.float16}, tb.BackendError, "float32 or torch.float64"),
        ({"device": "cuda:99"}, tb.BackendError, '"cuda:99" cannot be used'),
        ({"device": "meta", "backend": "numba"}, tb.BackendError, "cannot run on meta"),
        ({"memory_limit": "1 GB"}, tb.BackendError, "number of bytes"),
        ({"order": ["rain", "holmes"]}, tb.ModelError, "leaves out sprinkler and watson"),
        ({"order": ["rian"]}, tb.ModelError, 'Did you mean "rain"'),
    ],
)
def test_faulty_options(options, error, message):
    with pytest.raises(error, match=message):
        tb.CliqueTreeBP(holmes(), **options)


def test_reduced_precision_settings_do_not_reach_the_answer():
    field = tb.MarkovNetwork(dict.fromkeys("abcd", 24))
    field.add_factors([tuple(p) for p in ("ab", "bc", "cd", "da")], torch.rand(4, 24, 24))
    cases = {"a": [0, None, 3]}
    expected = tb.CliqueTreeBP(field, dtype=torch.float64).marginals(cases).flat
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            found = tb.CliqueTreeBP(field, backend="einsum").marginals(cases).flat
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(found, expected, 1e-6)


@pytest.mark.large
def test_an_engine_survives_pickling_and_concurrent_callers(backend):
    field = grid(6)
    batches = [random_indices(np.random.default_rng(seed), field, 600) for seed in range(6)]
    engine = tb.CliqueTreeBP(field, backend=backend)
    expected = [engine.marginals(batch).flat for batch in batches]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(pickle.loads(pickle.dumps(engine)).marginals, batches))
    for posterior, flat in zip(found, expected, strict=True):
        assert_close(posterior.flat, flat, 1e-6)


@contextmanager
def pressing_ctrl_c():
    """Until it takes effect, since Python drops one that lands in a finaliser or a callback."""
    # A process started in the background inherits an ignored Ctrl-C, and would never stop.
    inherited, stopped = signal.signal(signal.SIGINT, signal.default_int_handler), threading.Event()

    def press():
        while not stopped.wait(1):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    (presser := threading.Thread(target=press)).start()
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        stopped.set()
        presser.join()
        signal.signal(signal.SIGINT, inherited)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="this system cannot send signals")
@pytest.mark.large
def test_ctrl_c_stops_a_long_call_and_the_engine_still_works(backend):
    field = grid(14)
    engine = tb.CliqueTreeBP(field, order=field.variables, backend=backend)
    cases = random_indices(np.random.default_rng(0), field, 3)
    before = engine.log_evidence(cases)
    days_of_work = cases[:1].expand(10**8, -1)
    with pytest.raises(KeyboardInterrupt), pressing_ctrl_c():
        engine.log_evidence({name: days_of_work[:, i] for i, name in enumerate(field.variables)})
    assert torch.equal(engine.log_evidence(cases), before)


def test_a_joint_too_large_is_refused_before_planning():
    with pytest.raises(tb.IntractableError, match=f"{2**49:,} entries"):
        tb.CliqueTreeBP(grid(7)).joint(grid(7).variables)


@pytest.mark.large
def test_sums_over_many_states_keep_their_accuracy(backend):
    net = tb.BayesianNetwork()
    net.add("wide", 100_000, torch.full([100_000], 1e-5, dtype=torch.float64))
    posterior = tb.CliqueTreeBP(net, backend=backend).marginals([{}] * 4)
    assert_close(posterior.flat.double().sum(1), [1] * 4, 1e-6)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_answers_after_its_parent_has():
    engine, cases = tb.CliqueTreeBP(holmes()), torch.zeros(100_000, 4, dtype=torch.int64)

    def answer():
        assert_close(engine.log_evidence(cases).mean().exp(), 0.8 * 0.9 * 0.8, 1e-5)

    answer()
    child = multiprocessing.get_context("fork").Process(target=answer, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0

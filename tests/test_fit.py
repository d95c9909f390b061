"""Counting and EM."""

import math
from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_close, grid, holmes, log_joint, random_bayesian, randoms
from torch.utils.data import DataLoader, TensorDataset

import torchbp as tb
from torchbp.cli import main


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def draw(net, count, missing=0.0, seed=0):
    """By ancestral sampling, which owes nothing to the engines."""
    random, drawn = np.random.default_rng(seed), {}
    while len(drawn) < len(net.variables):
        for name, parents in net.parents.items():
            if name not in drawn and all(parent in drawn for parent in parents):
                bounds = net.tables[name].numpy()[tuple(drawn[p] for p in parents)].cumsum(-1)
                drawn[name] = (random.random((count, 1)) * bounds[..., -1:] >= bounds).sum(-1)
    cases = np.stack([drawn[name] for name in net.variables], 1)
    return torch.from_numpy(np.where(random.random(cases.shape) < missing, -1, cases))


def enumerated_counts(net, cases, weights, **soft):
    """Each table's expected counts, and the log-likelihood."""
    joint = log_joint(net, cases, **soft)
    posterior = joint.flatten(1).softmax(1).view_as(joint)
    axes = list(range(joint.ndim))
    counts = {
        key: torch.einsum(posterior, axes, weights, [0], [1 + net.position(v) for v in f.scope])
        for key, f in net.factors.items()
    }
    return counts, float(joint.flatten(1).logsumexp(1) @ weights)


def assert_same_tables(found, expected, tolerance=1e-9):
    for key, table in expected.tables.items():
        assert_close(found.tables[key], table, tolerance)


@settings(max_examples=20)
@given(randoms, st.sampled_from([0.0, 0.3, 0.9]), st.sampled_from([0.0, 0.5]), st.booleans())
def test_one_update_equals_that_of_enumeration(backend, random, missing, prior, soft):
    net = random_bayesian(random, 5, zeros=0.3)
    before = net.with_tables({})
    cases, weights = draw(net, 30, missing), torch.tensor(random.integers(4, size=30) / 2)
    logs = {"v1": torch.tensor(random.normal(size=(30, len(net.states["v1"]))))} if soft else None
    options = {"prior": prior, "weights": weights, "log_likelihoods": logs, "backend": backend}
    result = tb.fit(net, cases, max_iter=1, tol=0, restarts=0, **options)
    counts, total = enumerated_counts(net, cases, weights, log_likelihoods=logs)
    assert result.log_likelihoods == pytest.approx([total], abs=1e-9)
    for key, count in counts.items():
        sums = (count + prior).sum(-1, keepdim=True)
        expected = ((count + prior) / sums).where(sums > 0, net.tables[key])
        assert_close(result.model.tables[key], expected, 1e-9)
    assert_same_tables(net, before, 0)


@settings(max_examples=8)
@given(randoms, st.sampled_from([0.0, 2.0]))
def test_the_objective_never_falls(random, prior):
    net = random_bayesian(random, 6, zeros=0.2)
    cases = draw(net, 50, 0.4)
    cases[:, 0] = -1
    options = {"prior": prior, "tol": 0, "start": "random", "restarts": 0}
    result = tb.fit(net, cases, max_iter=30, generator=seeded(), **options)
    assert all(later >= earlier - 1e-9 for earlier, later in pairwise(result.objectives))
    last = tb.fit(net, cases, max_iter=29, generator=seeded(), **options).model
    total = enumerated_counts(last, cases, torch.ones(50).double())[1]
    log_prior = sum(float(torch.xlogy(prior, table).sum()) for table in last.tables.values())
    assert result.objectives[-1] == pytest.approx(total + log_prior)


def test_a_prior_is_recovered_from_values_missing_at_random():
    net = tb.BayesianNetwork()
    net.add("ill", 2, [0.7, 0.3])
    net.add("test", 2, [[0.9, 0.1], [0.2, 0.8]], ["ill"])
    cases = draw(net, 20_000)
    unrecorded = (cases[:, 1] == 0) & (torch.rand(20_000, generator=seeded()) < 0.8)
    assert cases[~unrecorded, 0].double().mean() > 0.5
    frame = pd.DataFrame({"ill": np.where(unrecorded, np.nan, cases[:, 0]), "test": cases[:, 1]})
    result = tb.fit([("ill", "test")], frame)
    assert result.converged
    assert result.model.states == net.states
    assert_same_tables(result.model, net, 0.015)


def test_alarm_from_a_random_start(reference_data):
    net = tb.load(next((reference_data / "networks").glob("alarm.bif*")))
    result = tb.fit(net, draw(net, 10_000, 0.2), prior=0.5, start="random", generator=seeded())
    held_out = draw(net, 5000, seed=1)
    found, true = (
        tb.CliqueTreeBP(model, dtype=torch.float64).log_prob(held_out).mean()
        for model in (result.model, net)
    )
    assert abs(found / true - 1) < 0.01


def test_a_latent_variable_does_not_stay_uniform():
    net = tb.BayesianNetwork()
    net.add("kind", 2, [0.3, 0.7])
    for name in "abcd":
        net.add(name, 2, [[0.9, 0.1], [0.15, 0.85]], ["kind"])
    frame = pd.DataFrame(draw(net, 3000)[:, 1:].numpy(), columns=list("abcd"))
    edges = [("kind", name) for name in "abcd"]
    first, second = (tb.fit(edges, frame, states={"kind": 2}, generator=seeded()) for _ in "12")
    assert_close(first.model.tables["kind"].sort().values, [0.3, 0.7], 0.03)
    assert first.log_likelihoods == second.log_likelihoods
    stuck = tb.fit(edges, frame, states={"kind": 2}, restarts=0)
    assert_close(stuck.model.tables["kind"], [0.5, 0.5], 1e-12)


@pytest.mark.parametrize("missing", [0.0, 0.3])
def test_tied_tables_pool_their_counts_and_frozen_ones_stay(missing):
    step, net = torch.tensor([[0.7, 0.3], [0.4, 0.6]], dtype=torch.float64), tb.BayesianNetwork()
    net.add("x0", 2, [0.51, 0.5])
    for time in (1, 2, 3):
        net.add(f"x{time}", 2, step, [f"x{time - 1}"])
    cases = draw(net, 40, missing)
    fitted = tb.fit(net, cases, learn=["x2"], prior=1, max_iter=1, tol=0).model
    counts = enumerated_counts(net, cases, torch.ones(40).double())[0]
    pooled = counts["x1"] + counts["x2"] + counts["x3"] + 1
    assert_close(fitted.tables["x1"], pooled / pooled.sum(1, keepdim=True), 1e-9)
    assert fitted.tables["x1"] is fitted.tables["x3"]
    assert fitted.tables["x0"].tolist() == [0.51, 0.5]


def test_a_noisy_or_is_recovered_and_keeps_its_form():
    def network(probabilities, leak):
        net = tb.BayesianNetwork()
        for name in "ab":
            net.add(name, 2, [0.5, 0.5])
        net.add_or("either", ["a", "b"])
        net.add_noisy_or("c", ["a", "b"], probabilities, leak)
        return net

    cases = [{"a": a, "b": b, "either": a | b, "c": c} for a, b, c in np.ndindex(2, 2, 2)]
    fails = [0.9 * 0.2 ** case["a"] * 0.6 ** case["b"] for case in cases]
    weights = [1e6 * abs(case["c"] - p) for case, p in zip(cases, fails, strict=True)]
    fitted = tb.fit(network(0.5, 0.5), cases, weights=weights, prior=1, tol=1e-12).model
    assert_same_tables(fitted, network([0.8, 0.4], 0.1), 1e-4)
    assert fitted.tables["c"][[0, 2], 1].tolist() == [0, 0]


def test_a_prior_by_cell_can_leave_zeros_alone():
    net = holmes()
    cases = [{"rain": "no", "watson": "dry"}, {"rain": "yes", "watson": "wet"}]
    fitted = tb.fit(net, cases, prior={"watson": [[1, 2], [0, 1]], "rain": 3}).model
    assert_close(fitted.tables["watson"], [[0.5, 0.5], [0, 1]], 1e-12)


def test_complete_data_needs_no_inference_and_unseen_rows_are_the_models():
    cases = [{"rain": "no", "sprinkler": "no", "holmes": "dry", "watson": w} for w in ["dry"] * 3]
    result = tb.fit(holmes(), cases, start="random", memory_limit=1)
    assert result.converged
    assert len(result.log_likelihoods) == 1
    assert_close(result.model.tables["watson"], [[1, 0], [0, 1]], 0)
    assert_close(result.model.tables["holmes"], holmes().tables["holmes"], 1e-15)


def test_every_form_of_stream_gives_the_same_fit():
    net = holmes()
    cases, weights = draw(net, 100, 0.3), torch.rand(100, generator=seeded())
    expected = tb.fit(net, cases, weights=weights, max_iter=3, tol=0)
    pairs = list(zip(cases.split(30), weights.split(30), strict=True))
    streams = [
        pairs,
        iter(pairs),
        lambda: (tb.Chunk(*pair) for pair in pairs),
        DataLoader(TensorDataset(cases, weights), 30, shuffle=True, generator=seeded()),
    ]
    for stream in streams:
        with torch.inference_mode():
            result = tb.fit(net, stream, max_iter=3, tol=0)
        assert result.log_likelihoods == pytest.approx(expected.log_likelihoods)
        assert_same_tables(result.model, expected.model)
    once = iter(pairs)
    with pytest.raises(tb.EvidenceError, match="gave 100 cases and then 0"):
        tb.fit(net, lambda: once)


@pytest.mark.parametrize(
    "convert",
    [
        dict,
        pd.DataFrame,
        pl.DataFrame,
        pa.table,
        lambda columns: pd.DataFrame(columns).to_dict("records"),
        lambda columns: iter([pd.DataFrame(columns)[:2], pd.DataFrame(columns)[2:]]),
    ],
)
def test_edges_and_a_table_are_enough(convert):
    columns = {"id": [1, 2, 3, 4, 5], "size": [10, 9, 10, 10, None], "sold": list("ynyny")}
    columns["sold"][4] = None
    net = tb.fit([("size", "sold")], convert(columns), tol=1e-14).model
    assert net.states == {"size": ("9", "10"), "sold": ("n", "y")}
    assert_close(net.tables["size"], [0.25, 0.75], 1e-6)
    assert_close(net.tables["sold"], [[1, 0], [1 / 3, 2 / 3]], 1e-6)


def test_edges_with_indices_need_their_states():
    columns = {"a": torch.tensor([0, -1, 2]), "b": torch.tensor([0, 1, 1])}
    with pytest.raises(tb.EvidenceError, match="states="):
        tb.fit([("a", "b")], columns)
    net = tb.fit([("a", "b")], columns, states={"a": list("xyz"), "b": 2}).model
    assert_close(net.tables["b"][0], [1, 0], 0.01)


def test_categories_keep_their_order_even_if_unused():
    frame = pd.DataFrame({"a": pd.Categorical(["low", "high"], ["low", "mid", "high"])})
    net = tb.fit([("a", "b")], frame.assign(b=[True, False])).model
    assert net.states == {"a": ("low", "mid", "high"), "b": ("False", "True")}
    assert_close(net.tables["b"], [[0, 1], [0.5, 0.5], [1, 0]], 1e-15)


@pytest.mark.parametrize("impossible", [[1, 0, 1, 0], [1, -1, -1, 0]])
def test_an_impossible_case_is_named_unless_it_has_no_weight(impossible):
    cases = draw(holmes(), 20, 0.2)
    cases[13] = torch.tensor(impossible)
    with pytest.raises(tb.ImpossibleEvidenceError, match="Case 13 "):
        tb.fit(holmes(), cases.split(6))
    found = tb.fit(holmes(), cases, weights=torch.arange(20) != 13, max_iter=2, tol=0)
    expected = tb.fit(holmes(), cases[torch.arange(20) != 13], max_iter=2, tol=0)
    assert_same_tables(found.model, expected.model)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (holmes(), {"prior": -1}, "prior must be finite"),
        (holmes(), {"prior": {"rain": [1, 2, 3]}}, r"shape \[2\]"),
        (holmes(), {"learn": ["rian"]}, 'Did you mean "rain"'),
        (holmes(), {"weights": [1, math.nan]}, "Case 1: the weight is nan"),
        (holmes(), {"weights": [1]}, r"needs \[2\]"),
        (holmes(), {"max_iter": 0}, "max_iter must be"),
        (holmes(), {"generator": 3}, "generator must be a torch.Generator.*not 3"),
        (holmes(), {"engine": tb.LoopyBP(holmes())}, "takes a class.*not a LoopyBP object"),
        (holmes(), {"group": False}, 'group must be "local" or a process group'),
        (grid(2), {}, "BeliefLayer"),
        ([("rain", "hidden")], {}, 'states={"hidden": 2}'),
        ([("rain", "rain")], {}, "cycle"),
        ([("rain", "hidden")], {"states": ["hidden"]}, "states must be a dict"),
        (["rain"], {}, "An edge is a pair"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(tb.TorchBPError, match=message):
        tb.fit(model, {"rain": ["no", "yes"]}, **options)


def test_stopping_early_warns_and_progress_shows_only_when_wanted(capsys):
    with pytest.warns(tb.ConvergenceWarning):
        assert not tb.fit(holmes(), draw(holmes(), 50, 0.5), max_iter=2).converged
    assert capsys.readouterr().err == ""
    tb.fit(holmes(), draw(holmes(), 50), progress=True)
    assert "cases" in capsys.readouterr().err


@pytest.mark.parametrize("extra", ["", "--stream"])
def test_the_command(tmp_path, monkeypatch, capfd, extra):
    monkeypatch.chdir(tmp_path)
    tb.save(holmes(), "net.bif")
    (tmp_path / "cases.csv").write_text("id,rain,n\na,no,1\nb,yes,5\n")
    command = f"fit net.bif --cases cases.csv --keep id --prior 1 --freeze watson {extra}".split()
    assert main([*command, "--weights", "n", "-o", "out.bif"]) == 0
    assert_close(tb.load("out.bif").tables["rain"], [0.25, 0.75], 1e-12)
    assert_close(tb.load("out.bif").tables["watson"], holmes().tables["watson"], 0)
    for wrong, message in [
        ("--keep n --weights id -o out.bif", "must be numbers"),
        ("-o net.bif", "overwrite"),
        ("-o out.txt", "extension"),
    ]:
        assert main([*command, *wrong.split()]) == 1
        assert message in capfd.readouterr().err


def test_an_update_counts_a_leaf_that_only_complete_cases_observe():
    net = tb.BayesianNetwork()
    net.add("a", 2, [0.5, 0.5])
    net.add("b", 2, [[0.9, 0.1], [0.2, 0.8]], ["a"])
    cases = torch.tensor([[0, 1], [1, 0], [1, -1]] + [[0, -1]] * 4)
    fitted = tb.fit(net, cases, max_iter=1, tol=0).model
    assert_close(fitted.tables["b"], [[0.72, 0.28], [0.6, 0.4]], 1e-9)


def test_noisy_nodes_made_from_one_tensor_stay_tied():
    net, strengths = tb.BayesianNetwork(), torch.tensor([0.5], dtype=torch.float64)
    net.add("a", 2, [0.5, 0.5])
    for name in "yz":
        net.add_noisy_or(name, ["a"], strengths)
    cases = torch.tensor([[1, 1, 0], [1, 1, 0], [1, 1, 1], [1, 1, 1]])
    fitted = tb.fit(net, cases, max_iter=1, tol=0).model
    for name in "yz":
        assert_close(fitted.tables[name][1], [0.25, 0.75], 1e-9)


def test_the_default_device_of_torch_is_left_alone():
    net, options = holmes(), {"prior": 1, "max_iter": 2, "tol": 0, "backend": "einsum"}
    cases = draw(net, 20, 0.2)
    expected = tb.fit(net, cases, **options).model
    with torch.device("meta"):
        found = tb.fit(net, cases, **options).model
        layer = tb.nn.BeliefLayer(net, learn=["rain"], backend="einsum")
        marginal = layer()["rain"]
    assert_same_tables(found, expected)
    assert_close(marginal, [0.8, 0.2], 1e-6)

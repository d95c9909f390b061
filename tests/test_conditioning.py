"""Cutting variables out, choosing which, and slicing."""

import gc
import weakref
from itertools import combinations, product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import (
    assert_close,
    enumerate_posterior,
    grid,
    log_joint,
    models,
    random_indices,
    randoms,
)
from test_choices import assert_frequencies, assert_most_probable

import torchbp as tb
from torchbp.inference.cuts import Cuts


@pytest.fixture
def random_cuts():
    """Small models then take the paths that are meant for hard ones, in arbitrary groups."""

    def groups(cuts, job, possible):
        random = np.random.default_rng(len(job.sizes))
        choices = random.integers(2, size=possible.cases)
        for choice in np.unique(choices):
            cut = [v for v in job.sliceable | possible.always if random.random() < 0.6]
            shape = job._replace(shape=cuts._first.shape).cutting(cut).shape
            yield np.flatnonzero(choices == choice), job.planner.prepared(shape)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchbp.inference.conditioning._LEAST_WORK_PER_VARIABLE", -1)
        patch.setattr("torchbp.inference.cuts._ENTRY_PRICE", 0)
        patch.setattr("torchbp.inference.slicing._SLICES_AT_ONCE", 100)
        patch.setattr(Cuts, "may_help", lambda cuts, job: True)
        patch.setattr(Cuts, "groups", groups)
        yield


@settings(max_examples=50)
@given(models(spreads=(1, 100)), randoms, st.sampled_from([1, 3, 150]), st.booleans())
def test_conditioned_answers_match_enumeration(random_cuts, backend, model, random, cases, log):
    indices = random_indices(random, model, cases, observed=0.6)
    indices[:, 0] = indices[:, 0].clamp_min(0)
    soft = {"v0": torch.tensor(random.normal(size=(cases, len(model.states["v0"]))))}
    columns = {
        name: indices[:, v] for v, name in enumerate(model.variables) if indices[:, v].max() >= 0
    }
    engine = tb.CliqueTreeBP(model, backend=backend, dtype=torch.float64)
    logs, total = enumerate_posterior(model, indices, log_likelihoods=soft)
    for evidence in (indices, columns):
        posterior = engine.marginals(evidence, log=log, log_likelihoods=soft)
        assert_close(posterior.flat, logs if log else logs.exp(), 1e-9)
        assert_close(posterior.log_evidence, total, 1e-9)
    assert_most_probable(
        engine.mpe(indices, log_likelihoods=soft), log_joint(model, indices, soft), 1e-9
    )


def test_an_impossible_case_keeps_its_evidence_in_its_slice(random_cuts):
    net = tb.BayesianNetwork()
    net.add("a", 2, [0.3, 0.7])
    for name in "bcd":
        net.add(name, 2, np.eye(2), ["a"])
    indices = torch.tensor(list(product([-1, 0, 1], repeat=4)))
    logs, total = enumerate_posterior(net, indices)
    posterior = tb.CliqueTreeBP(net, backend="einsum").marginals(indices)
    assert_close(posterior.flat, logs.exp(), 1e-6)
    assert_close(posterior.log_evidence, total, 1e-6)


@pytest.mark.large
def test_observed_variables_are_cut_out_of_a_grid_too_wide_for_any_tree(backend):
    side, options = 60, {"backend": backend, "dtype": torch.float64}
    field = grid(side)
    evidence = {
        f"{r},{c}": [0, 1, (r + c) // 2 % 2] for r, c in np.ndindex(side, side) if (r + c) % 2
    }
    posterior = tb.CliqueTreeBP(field, **options).marginals(evidence, ["0,0"])
    across, down = (f.table for f in field.factors.values() if f.scope[0] == "0,0")
    weights = across[:, evidence["0,1"]].T * down[:, evidence["1,0"]].T
    assert_close(posterior.flat, weights / weights.sum(1, keepdim=True), 1e-9)


def complete_graph():
    random, names = np.random.default_rng(0), list("abcdefgh")
    field = tb.MarkovNetwork(dict.fromkeys(names, 5))
    pairs = [(first, second) for first in names for second in names if first < second]
    field.add_factors(pairs, log_tables=1.5 * random.normal(size=(len(pairs), 5, 5)))
    return field, random_indices(random, field, 3)


@pytest.mark.large
def test_slices_give_the_same_answers_within_a_quarter_of_the_memory(backend):
    field, indices = complete_graph()
    limit = tb.CliqueTreeBP(field, backend=backend).explain().peak_bytes // 4
    engine = tb.CliqueTreeBP(field, backend=backend, memory_limit=limit)
    assert not engine.explain().tractable
    logs, total = enumerate_posterior(field, indices)
    posterior = engine.marginals(indices)
    assert_close(posterior.flat, logs.exp(), 1e-5)
    assert_close(posterior.log_evidence, total, 1e-5)
    assert_most_probable(engine.mpe(indices), log_joint(field, indices), 1e-5)
    indices[2, 3] = 5
    with pytest.raises(tb.EvidenceError, match=r"Case 2.* out of range for d"):
        engine.marginals(indices)


def test_an_engine_that_cuts_is_freed_without_the_cycle_collector(random_cuts):
    engine = tb.CliqueTreeBP(grid(2), backend="einsum")
    engine.marginals()
    planner = weakref.ref(engine._cache["planner"][1])
    gc.disable()
    del engine
    freed = planner() is None
    gc.enable()
    assert freed


def test_samples_from_slices(random_cuts):
    field = grid(2, states=3)
    engine, generator = tb.CliqueTreeBP(field), torch.Generator().manual_seed(0)
    nothing = torch.full((1, 4), -1)
    assert_frequencies(engine.sample(2000, nothing, generator), field, nothing)


def test_slices_keep_their_weights_where_float32_cannot_hold_the_logs(random_cuts):
    net = tb.BayesianNetwork()
    for name in "abcd":
        net.add(name, 3, [0.2, 0.3, 0.5])
    soft = {name: torch.tensor([[-3000, -3000.5, -3001]] * 20) for name in "abcd"}
    nothing = torch.full((20, 4), -1)
    logs, _ = enumerate_posterior(net, nothing, log_likelihoods=soft)
    assert_close(
        tb.CliqueTreeBP(net).marginals(nothing, log_likelihoods=soft).flat, logs.exp(), 1e-6
    )


@pytest.mark.parametrize("height", [-1e12, torch.finfo(torch.float32).min])
def test_slices_keep_their_weights_where_float64_cannot_hold_the_logs(random_cuts, height):
    field, nothing = grid(2, states=3), torch.full((4, 4), -1)
    logs, total = enumerate_posterior(field, nothing)
    flat = torch.full((4, 3), height, dtype=torch.float64)
    keys = field.add_factors(zip(field.variables[:2]), log_tables=flat[0])
    given = {"log_likelihoods": flat.repeat(1, 4), "tables": {keys[0]: flat}}
    engine = tb.CliqueTreeBP(field, backend="einsum", dtype=torch.float64)
    posterior = engine.marginals(nothing, **given)
    assert_close(posterior.flat, logs.exp(), 1e-9)
    assert_close(posterior.log_evidence, total + 6 * height, 1e-9)


def test_plans_that_cut_are_gathered_where_evidence_rules_out_states(monkeypatch):
    """Each pair of causes has an effect, and each cause a symptom that leaves it two states."""
    random, net, causes = np.random.default_rng(0), tb.BayesianNetwork(), list("abcdefg")
    for cause in causes:
        net.add(cause, 5, random.dirichlet(np.ones(5)))
        net.add(cause.upper(), 5, (np.eye(5) + np.eye(5)[[1, 2, 3, 4, 0]]) / 2, [cause])
    for pair in combinations(causes, 2):
        net.add("".join(pair), 2, random.dirichlet([1, 1], (5, 5)), pair)
    indices = tb.CliqueTreeBP(net).sample(200, generator=torch.Generator().manual_seed(0))
    indices[:, : 2 * len(causes) : 2] = -1
    indices[random.random(indices.shape) < 0.2] = -1
    whole = tb.CliqueTreeBP(net, backend="einsum", dtype=torch.float64)
    with monkeypatch.context() as patch:
        patch.setattr(Cuts, "may_help", lambda cuts, job: False)
        expected, best = whole.marginals(indices[:20]), whole.marginal_map(causes[:4], indices[:20])

    monkeypatch.setattr("torchbp.inference.job.Job.repays_planning", lambda job, saving: True)
    monkeypatch.setattr("torchbp.inference.cuts._SEARCHED_WORK", 1)
    monkeypatch.setattr("torchbp.inference.prices._GROUP_PRICE", 0)
    used, groups = set(), Cuts.groups

    def watched(*arguments):
        used.update(prepared.shape.cut for _, prepared in groups(*arguments))
        return groups(*arguments)

    monkeypatch.setattr(Cuts, "groups", watched)
    engine = tb.CliqueTreeBP(net)
    assert_close(engine.marginals(indices).flat[:20], expected.flat, 1e-5)
    assert any(used)
    assert_close(engine.marginal_map(causes[:4], indices).log_prob[:20], best.log_prob, 1e-4)


def test_grids_11_within_a_quarter_of_its_memory(reference_data):
    field = tb.load(reference_data / "uai2014" / "Grids_11.uai")
    usual = tb.CliqueTreeBP(field)
    tight = tb.CliqueTreeBP(field, memory_limit=usual.explain().peak_bytes // 4)
    assert_close(tight.marginals().flat, usual.marginals().flat, 1e-6)

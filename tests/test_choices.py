"""Most probable explanations, marginal MAP and samples."""

import json
import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import (
    TOLERANCE,
    assert_close,
    enumerate_joint,
    grid,
    holmes,
    log_joint,
    models,
    random_bayesian,
    random_indices,
    random_markov,
    randoms,
)
from test_exact import NETWORKS, some
from test_underflow import CONTRADICTION, contested_root

import torchbp as tb


def assert_most_probable(found, joint, tolerance):
    """`joint` is `[cases, states of each variable...]`, in logs."""
    best = joint[..., None].flatten(1).amax(1)
    assert_close(found.log_prob, best, tolerance)
    assert torch.equal(found.possible, best > -np.inf)
    assert (found.indices[~found.possible] == -1).all()
    assert_close(joint[(torch.arange(len(joint)), *found.indices.T)], best, tolerance)


# A spread of 0 makes every entry equal, so that ties are everywhere.
@settings(max_examples=80)
@given(models(spreads=(0, 1, 100)), randoms, st.sampled_from([1, 19, 70]))
def test_mpe_and_marginal_map_match_enumeration(backend, dtype, model, random, cases):
    indices = random_indices(random, model, cases)
    soft = {
        "v0": torch.tensor(random.integers(2, size=(cases, len(model.states["v0"]))), dtype=dtype)
    }
    joint, engine = (
        log_joint(model, indices, soft),
        tb.CliqueTreeBP(model, backend=backend, dtype=dtype),
    )
    assert_most_probable(engine.mpe(indices, log_likelihoods=soft), joint, TOLERANCE[dtype])

    variables = some(random, model.variables)
    axes = [1 + model.position(name) for name in variables]
    summed = (
        joint.movedim(axes, list(range(1, 1 + len(axes))))[..., None]
        .flatten(1 + len(axes))
        .logsumexp(-1)
    )
    assert_most_probable(
        engine.marginal_map(variables, indices, log_likelihoods=soft), summed, TOLERANCE[dtype]
    )


def test_a_tie_gives_one_consistent_assignment(backend):
    field = tb.MarkovNetwork(dict.fromkeys("abc", 2))
    field.add_factors([("a", "b"), ("b", "c")], 1 - torch.eye(2))
    assert tb.VariableElimination(field, backend=backend).mpe().indices.tolist() in (
        [0, 1, 0],
        [1, 0, 1],
    )


@pytest.mark.parametrize("name", NETWORKS)
def test_reference_explanations(reference_data, name):
    net = tb.load(reference_data / "networks" / f"{name}.bif.gz")
    cases = json.loads((reference_data / "posteriors" / f"{name}.json").read_text())
    found = tb.CliqueTreeBP(net).mpe([case["evidence"] for case in cases])
    expected = [case["mpe_log_prob"] for case in cases]
    assert_close(found.log_prob, expected, 1e-5)
    states, scores = dict(zip(net.variables, found.indices.T, strict=True)), 0
    for factor in net.factors.values():
        cpt = factor.table / factor.table.sum(-1, keepdim=True)
        scores += cpt[tuple(states[variable] for variable in factor.scope)].log()
    assert_close(scores, expected, 1e-5)
    for number, case in enumerate(cases):
        assert all(found[variable][number] == label for variable, label in case["evidence"].items())


def test_an_assignment_has_labels_and_becomes_a_frame():
    engine = tb.CliqueTreeBP(holmes())
    assert engine.mpe({"holmes": "wet"})["rain"] == "yes"
    with pytest.raises(tb.ImpossibleEvidenceError):
        engine.mpe(CONTRADICTION)
    with pytest.raises(tb.EvidenceError, match=r"marginal_map takes a list .* not None"):
        engine.marginal_map(None)
    found = engine.marginal_map(["sprinkler", "rain"], [{"holmes": "wet"}, CONTRADICTION])
    assert pa.table(found.to_frame()).to_pydict() == {
        "sprinkler": ["no", None],
        "rain": ["yes", None],
        "log_prob": [pytest.approx(math.log(0.18)), -math.inf],
    }


def assert_frequencies(samples, model, indices):
    """Within five standard errors of the exact joint, and never where that is zero."""
    exact = enumerate_joint(model, indices, model.variables)
    for case, joint in enumerate(exact):
        if joint.isnan().any():
            assert (samples[:, case] == -1).all()
            continue
        counts = torch.zeros_like(joint).index_put_(
            tuple(samples[:, case].T), joint.new_ones(()), True
        )
        expected = len(samples) * joint
        assert ((counts - expected).abs() <= 5 * expected.sqrt() + 2 * (joint > 0)).all()


@pytest.mark.parametrize("build", [random_bayesian, random_markov])
@pytest.mark.parametrize("count", [1500, 20_000])
@pytest.mark.parametrize("seed", range(4))
def test_sample_frequencies_match_the_exact_joint(backend, seed, count, build):
    random, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    model = build(random, 5, zeros=0.3)
    engine, indices = tb.CliqueTreeBP(model, backend=backend), random_indices(random, model, 4)
    samples = engine.sample(count, indices, generator)
    assert samples.shape == (count, 4, 5)
    assert_frequencies(samples, model, indices)
    assert_frequencies(
        engine.sample(count, generator=generator)[:, None], model, torch.full((1, 5), -1)
    )


def test_samples_repeat_from_a_generator(backend):
    engine = tb.CliqueTreeBP(holmes(), backend=backend)
    first, again, other = (
        engine.sample(99, {"holmes": "wet"}, torch.Generator().manual_seed(s)) for s in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert (first[:, 2] == 1).all()
    assert engine.sample(0).shape == (0, 4)
    with pytest.raises(tb.ImpossibleEvidenceError):
        engine.sample(5, CONTRADICTION)


@pytest.mark.large
def test_choices_survive_underflow(backend):
    engine = tb.CliqueTreeBP(contested_root(400, copied=True), backend=backend)
    evidence = {f"sensor{index}": int(index >= 200) for index in range(400)}
    assert engine.mpe(evidence)["root"] == "1"
    samples = engine.sample(2000, evidence, torch.Generator().manual_seed(0))
    assert abs(samples[:, 0].float().mean() - 0.7) < 0.04
    assert torch.equal(samples[:, 0], samples[:, -2])


@pytest.mark.large
def test_forward_sampling_needs_no_clique_tree(backend):
    net, side = tb.BayesianNetwork(), 60
    for row, column in np.ndindex(side, side):
        parents = [f"{row - 1},{column}"] * (row > 0) + [f"{row},{column - 1}"] * (column > 0)
        net.add(
            f"{row},{column}", 2, torch.tensor([0.3, 0.7]).expand([2] * (len(parents) + 1)), parents
        )
    samples = tb.CliqueTreeBP(net, backend=backend).sample(
        50, generator=torch.Generator().manual_seed(0)
    )
    assert abs(samples.float().mean() - 0.7) < 0.01


def test_a_seed_gives_the_same_samples_whatever_was_asked_before():
    field = grid(3, states=3)
    fresh, used = tb.CliqueTreeBP(field), tb.CliqueTreeBP(field)
    for name in field.variables[:4]:
        used.marginals(variables=[name])
    for name in field.variables:
        draws = [e.sample(9, {name: 0}, torch.Generator().manual_seed(0)) for e in (fresh, used)]
        assert torch.equal(*draws)

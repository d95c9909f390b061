"""Max-product message passing against enumeration."""

import math

import numpy as np
import pytest
import torch
from oracles import (
    assert_close,
    grid,
    holmes,
    log_joint,
    random_indices,
    random_markov,
    random_polytree,
)
from test_underflow import CONTRADICTION, contested_root

import torchbp as tb
from torchbp.backends.base import Inputs
from torchbp.inference.weights import Weigher
from torchbp.plan.query import Table

CASES = 9


def loopy(model, backend, *arguments, **options):
    return tb.LoopyBP(model, *arguments, backend=backend, dtype=torch.float64, **options)


def weights_of(joint, states):
    return joint[torch.arange(len(joint)), *states.T]


def assert_most_probable(found, joint):
    best = joint.flatten(1).amax(1)
    assert found.possible.tolist() == (best > -math.inf).tolist()
    assert (found.indices[~found.possible] == -1).all()
    assert_close(found.log_prob, best, 1e-9)
    assert_close(weights_of(joint, found.indices), best, 1e-9)


@pytest.mark.parametrize("schedule", ["sequential", "parallel"])
@pytest.mark.parametrize("seed", range(5))
def test_mpe_is_exact_on_a_tree(backend, seed, schedule):
    random = np.random.default_rng(seed)
    net = random_polytree(random, 7, zeros=0.3)
    indices = random_indices(random, net, CASES)
    logs = {"v2": torch.tensor(random.normal(size=(CASES, len(net.states["v2"]))))}
    tables = {"v3": torch.tensor(random.random((CASES, *net.tables["v3"].shape)))}
    found = loopy(net, backend, "bethe", schedule).mpe(indices, log_likelihoods=logs, tables=tables)
    assert_most_probable(found, log_joint(net, indices, logs, tables))
    assert found.converged.all()
    assert found.iterations.shape == (CASES,)


@pytest.mark.parametrize("seed", range(12))
def test_ties_on_a_clique_tree_give_one_consistent_assignment(backend, seed):
    random = np.random.default_rng(seed)
    field = random_markov(random, 7)
    for key, table in field.tables.items():
        coarse = torch.tensor(random.choice([0.0, 1, 2], table.shape, p=[0.1, 0.4, 0.5]))
        field.tables[key] = coarse.log() if field.factors[key].log else coarse
    indices = random_indices(random, field, CASES, observed=0.15)
    found = loopy(field, backend, "join", cluster_size=math.inf).mpe(indices)
    assert_most_probable(found, log_joint(field, indices))


def test_a_chain_whose_every_marginal_ties_alternates(backend):
    field = tb.MarkovNetwork(dict.fromkeys("adbec", 2))
    field.add_factors([tuple(pair) for pair in ("de", "ab", "cd", "bc")], [[1, 3], [3, 1]])
    found = loopy(field, backend, "bethe").mpe({"a": [None] * CASES})
    assert_close(found.log_prob, [4 * math.log(3)] * CASES, 1e-12)


@pytest.mark.parametrize("sweeps", [0, 1, 20])
def test_on_a_loopy_graph_the_score_is_that_of_the_assignment(backend, sweeps):
    random, field = np.random.default_rng(0), grid(3, states=3)
    indices = random_indices(random, field, CASES)
    logs = {"1,1": torch.tensor(random.normal(size=(CASES, 3)))}
    engine = loopy(field, backend, "bethe", max_iter=sweeps, tol=0, memory_limit=60_000)
    found = engine.mpe(indices, log_likelihoods=logs)
    assert_close(found.log_prob, weights_of(log_joint(field, indices, logs), found.indices), 1e-12)
    assert (found.indices == indices)[indices >= 0].all()
    assert found.iterations.tolist() == [sweeps] * CASES


def test_a_contradiction_that_messages_miss_gives_states_of_weight_zero():
    field = tb.MarkovNetwork(dict.fromkeys("abcd", 2))
    field.add_factors([("a", "b"), ("b", "c"), ("c", "a")], 1 - torch.eye(2))
    found = loopy(field, "einsum", "bethe").mpe({"d": 1})
    assert found.possible
    assert found.log_prob == -math.inf
    assert found["d"] == "1"


def test_a_contradiction_spoils_no_other_case(backend):
    engine = loopy(holmes(), backend)
    found = engine.mpe([CONTRADICTION, {"holmes": "wet"}, {}])
    assert found.indices.tolist() == [[-1] * 4, [1, 0, 1, 1], [0] * 4]
    assert_close(found.log_prob.exp(), [0, 0.18, 0.576], 1e-12)
    assert engine.mpe(torch.zeros(0, 4, dtype=torch.int64)).indices.shape == (0, 4)
    with pytest.raises(tb.EvidenceError, match="out of range for rain"):
        engine.mpe(torch.tensor([[5, 0, 0, 0]] * 3))
    with pytest.raises(tb.ImpossibleEvidenceError):
        loopy(holmes(), "einsum").mpe(CONTRADICTION)


@pytest.mark.large
def test_strong_evidence_does_not_underflow(backend):
    evidence = {f"sensor{i}": [int(i >= 200)] * 3 for i in range(400)}
    found = loopy(contested_root(400, True), backend, "bethe").mpe(evidence)
    assert found.indices[:, found.variables.index("root")].tolist() == [1] * 3
    assert_close(found.log_prob, [math.log(0.7) + 200 * math.log(0.0099)] * 3, 1e-9)


def test_a_score_sums_hidden_variables_out():
    random = np.random.default_rng(0)
    first, second, third = random.random((3, 2)), random.random((2, 2, 3)), random.random((2, 2))
    shared = torch.tensor(np.concatenate([[1], first.ravel(), np.log(third).ravel()]))
    tables = [Table((2, 0), 1), Table((3, 1, 2), 0, batched=True), Table((0, 1), 7, log=True)]
    states = np.array([[0, 1, 2, 1], [1, 0, 0, 1]])
    inputs = Inputs(shared, torch.tensor(second).reshape(1, -1).expand(2, -1), None)
    expected = np.einsum("ga,hbg,ab->ab", first, second, third)[[0, 1], [1, 0]]
    found = Weigher([2, 2, 3, 2], 2, tables).log_weights(states, inputs)
    assert_close(found, np.log(expected), 1e-12)


def test_a_noisy_node_is_scored_as_its_full_table():
    net, strengths = tb.BayesianNetwork(), torch.tensor([0.3, 0.9, 0.5, 0.6], dtype=torch.float64)
    for name in "abcd":
        net.add(name, 2, [0.6, 0.4])
    net.add_noisy_or("effect", list("abcd"), strengths, leak=0.1)
    found = loopy(net, "einsum").mpe({"effect": 1, "a": 1})
    causes = found.indices[:4].double()
    prior, spared = (0.6 - 0.2 * causes).prod(), 0.9 * (1 - strengths * causes).prod()
    assert_close(found.log_prob.exp(), prior * (1 - spared), 1e-12)


def test_parity_checks_on_a_tree_decode_to_the_likeliest_word():
    field = tb.MarkovNetwork(dict.fromkeys("abcdefghi", 2))
    field.add_parities([list("abcde"), list("efghi")])
    logs = torch.tensor(np.random.default_rng(0).normal(size=(CASES, 9, 2)))
    words = torch.cartesian_prod(*[torch.arange(2)] * 9)
    words = words[(words[:, :5].sum(1) % 2 == 0) & (words[:, 4:].sum(1) % 2 == 0)]
    best = logs[:, torch.arange(9), words].sum(2).max(1)
    found = loopy(field, "einsum", "bethe").mpe(log_likelihoods=logs.flatten(1))
    assert found.indices.equal(words[best.indices])
    assert_close(found.log_prob, best.values, 1e-12)


def test_sampling_and_marginal_map_are_refused():
    with pytest.raises(tb.TorchBPError, match=r"cannot sample.*CliqueTreeBP"):
        tb.LoopyBP(holmes()).sample(3)
    with pytest.raises(tb.TorchBPError, match=r"no marginal_map.*CliqueTreeBP"):
        tb.LoopyBP(holmes()).marginal_map(["rain"])

"""Evidence far less likely than a float can say, and evidence that is truly impossible."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from oracles import TOLERANCE, assert_close, enumerate_posterior, holmes, large

import torchbp as tb

SENSOR = torch.tensor([[0.99, 0.01], [0.01, 0.99]], dtype=torch.float64)


def contested_root(children, copied):
    """A root seen by many sensors: directly, or each through its own link in a chain of copies."""
    net, root, copy = tb.BayesianNetwork(), "root", torch.eye(2)
    net.add(root, 2, [0.3, 0.7])
    for index in range(children):
        if copied:
            net.add(f"copy{index}", 2, copy, [root])
            root = f"copy{index}"
        net.add(f"sensor{index}", 2, SENSOR, [root])
    return net


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("children", [60, large(2000)])
def test_balanced_evidence_leaves_the_prior(backend, dtype, children, copied):
    net = contested_root(children, copied)
    halves = np.arange(children) >= children // 2
    orders = [
        halves,
        ~halves,
        np.arange(children) % 2,
        np.random.default_rng(0).permutation(halves),
    ]
    readings = torch.tensor(np.array(orders, int))
    evidence = {f"sensor{index}": readings[:, index] for index in range(children)}
    posterior = tb.CliqueTreeBP(net, backend=backend, dtype=dtype).marginals(evidence)
    last = net.parents[f"sensor{children - 1}"][0]
    for name in ("root", last):
        assert_close(posterior[name], [[0.3, 0.7]] * 4, TOLERANCE[dtype])
    assert_close(posterior.log_evidence, [children / 2 * math.log(0.0099)] * 4, TOLERANCE[dtype])


@pytest.mark.parametrize("children", [15, 40, large(400)])
def test_log_marginals_are_finite_wherever_the_probability_is_not_zero(backend, dtype, children):
    engine = tb.CliqueTreeBP(contested_root(children, False), backend=backend, dtype=dtype)
    posterior = engine.marginals({f"sensor{i}": [1, 1, 1] for i in range(children)}, log=True)
    expected = math.log(3 / 7) - children * math.log(99)
    assert_close(posterior["root"], [[expected, 0]] * 3, TOLERANCE[dtype])
    assert posterior["sensor0"].tolist() == [[-math.inf, 0]] * 3


def test_only_the_unlikely_cases_of_a_batch_are_redone(backend, dtype):
    children = 400
    counts = torch.tensor([0, 2, 30, 1, 400, 3, 0, 1, 2, 5] * 7)
    readings = torch.where(torch.arange(children) < counts[:, None], 1, -1)
    evidence = torch.cat([torch.zeros(len(counts), 1, dtype=int), readings], 1)
    engine = tb.CliqueTreeBP(contested_root(children, False), backend=backend, dtype=dtype)
    posterior = engine.marginals(evidence)
    expected = math.log(0.3) + counts.double() * math.log(0.01)
    assert_close(posterior.log_evidence, expected, TOLERANCE[dtype])
    assert_close(posterior["sensor399"][:, 1], torch.where(counts == 400, 1, SENSOR[0, 1]), 1e-7)


@pytest.mark.parametrize("size", [1e-44, 1e-310, 1e38, 1e300])
def test_tables_and_likelihoods_of_any_magnitude(backend, dtype, size):
    field = tb.MarkovNetwork({"a": 2, "b": 2})
    field.add_factor(["a", "b"], np.array([[1, 2], [3, 4]]) * size)
    field.add_factor(["b"], log_table=[-5000, -5000 + math.log(2)])
    engine = tb.CliqueTreeBP(field, backend=backend, dtype=dtype)
    posterior = engine.marginals(likelihoods={"a": np.full((3, 2), size)})
    assert_close(posterior["a"], [[5 / 16, 11 / 16]] * 3, TOLERANCE[dtype])
    expected = math.log(16) + 2 * math.log(size) - 5000
    assert_close(posterior.log_evidence, [expected] * 3, TOLERANCE[dtype])


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min, -math.inf])
def test_a_huge_negative_log_likelihood_masks_a_state(backend, mask):
    logs = {"holmes": torch.tensor([[mask, 0.0]] * 3)}
    posterior = tb.CliqueTreeBP(holmes(), backend=backend).marginals(log_likelihoods=logs)
    assert_close(posterior["rain"][:, 1], [0.735294] * 3, 1e-6)
    assert_close(posterior.log_evidence, [math.log(0.272)] * 3, 1e-6)


@pytest.mark.large
def test_a_long_hidden_markov_model_matches_forward_backward(backend):
    # The einsum backend makes some twenty torch calls for each product.
    steps = 100_000 if backend == "numba" else 5_000
    random = np.random.default_rng(0)
    transition, emission = random.dirichlet([1, 1, 1], 3), random.dirichlet([1, 1], 3)
    start, seen = np.array([0.2, 0.3, 0.5]), random.integers(2, size=steps)

    forward, backward, log_total = np.zeros((steps, 3)), np.ones((steps, 3)), 0.0
    for t in range(steps):
        weights = (forward[t - 1] @ transition if t else start) * emission[:, seen[t]]
        forward[t], log_total = weights / weights.sum(), log_total + math.log(weights.sum())
    for t in reversed(range(steps - 1)):
        weights = transition @ (emission[:, seen[t + 1]] * backward[t + 1])
        backward[t] = weights / weights.sum()
    expected = forward * backward / (forward * backward).sum(1, keepdims=True)

    net, tied = tb.BayesianNetwork(), [torch.from_numpy(transition), torch.from_numpy(emission)]
    for t in range(steps):
        net.add(f"h{t}", 3, tied[0] if t else start, [f"h{t - 1}"] if t else [])
        net.add(f"o{t}", 2, tied[1], [f"h{t}"])
    evidence = {f"o{t}": state for t, state in enumerate(seen.tolist())}
    engine = tb.CliqueTreeBP(net, backend=backend, dtype=torch.float64)
    posterior = engine.marginals(evidence, net.variables[::2])
    assert_close(posterior.flat, expected.ravel(), 1e-9)
    assert_close(posterior.log_evidence, log_total, 1e-12)


CONTRADICTION = {"rain": "yes", "watson": "dry"}


def test_one_impossible_case_is_an_error(backend, dtype):
    net = holmes()
    net.add("apart", 2, [0.5, 0.5])
    engine = tb.CliqueTreeBP(net, backend=backend, dtype=dtype)
    for variables in [None, *[[name] for name in net.variables]]:
        with pytest.raises(tb.ImpossibleEvidenceError, match="rain=yes and watson=dry"):
            engine.marginals(CONTRADICTION, variables)
    assert engine.log_evidence(CONTRADICTION) == engine.log_prob(CONTRADICTION) == -math.inf


@pytest.mark.parametrize("log", [False, True])
def test_an_impossible_row_leaves_the_others_untouched(backend, dtype, log):
    engine = tb.CliqueTreeBP(holmes(), backend=backend, dtype=dtype)
    good = [{"rain": "no", "watson": "wet"}, {"watson": "dry"}, {"rain": "yes"}]
    posterior = engine.marginals([*good, CONTRADICTION], log=log)
    assert posterior.possible.tolist() == [True, True, True, False]
    assert posterior.log_evidence[3] == -math.inf
    assert posterior.flat[3].isnan().all()
    assert_close(posterior.flat[:3], engine.marginals(good, log=log).flat, 1e-7)


def test_asia_has_no_either_without_lung_or_tub(reference_data, backend):
    net = tb.load(reference_data / "networks" / "asia.bif.gz")
    for name in net.variables:
        with pytest.raises(tb.ImpossibleEvidenceError):
            tb.CliqueTreeBP(net, backend=backend).marginals(
                {"either": "yes", "lung": "no", "tub": "no"}, [name]
            )


def test_a_model_with_no_possible_assignment(backend):
    field = tb.MarkovNetwork({"a": 2, "b": 2})
    field.add_factor(["a"], [1, 0])
    field.add_factor(["a"], [0, 1])
    engine = tb.CliqueTreeBP(field, backend=backend)
    assert engine.log_prob({"b": [0, 1, None]}).tolist() == [-math.inf] * 3
    with pytest.raises(tb.ImpossibleEvidenceError, match="every assignment"):
        engine.marginals(variables=["b"])


MASKS = [-1e15, torch.finfo(torch.float32).min]


@pytest.mark.large
@pytest.mark.parametrize("engine_type", [tb.CliqueTreeBP, tb.LoopyBP])
@pytest.mark.parametrize("mask", MASKS)
def test_a_huge_mask_that_all_assignments_share_changes_only_the_total(
    backend, dtype, engine_type, mask
):
    net, cases = holmes(), torch.tensor([[-1, -1, -1, 1]] * 3)
    masks = torch.tensor([[0, mask], [mask, mask], [0, 0]], dtype=dtype)
    scores = torch.tensor([0.5, -1], dtype=dtype, requires_grad=True)
    logs, total = enumerate_posterior(net, cases, log_likelihoods={"rain": scores.detach()})
    soft = {"rain": scores, net.variables[3]: masks, net.variables[2]: masks[1]}
    engine = engine_type(net, backend=backend, dtype=dtype)
    posterior = engine.marginals(cases, log_likelihoods=soft)
    assert_close(posterior.flat, logs.exp(), TOLERANCE[dtype])
    expected = total + mask * torch.tensor([2, 2, 1], dtype=torch.float64)
    assert_close(posterior.log_evidence / expected.clamp_min(torch.finfo(dtype).min), [1] * 3, 1e-6)
    posterior.log_evidence.sum().backward()
    assert_close(scores.grad, logs[:, :2].exp().sum(0), 3 * TOLERANCE[dtype])


@pytest.mark.parametrize("mask", MASKS)
def test_a_case_left_only_with_masked_assignments_is_refused(mask):
    field = tb.MarkovNetwork({"a": 2, "b": 2, "c": 2})
    field.add_factor(["a", "b"], log_table=[[0, mask], [mask, 0]])
    field.add_factor(["b", "c"], [[1, 2], [3, 4]])
    engine, cases = tb.CliqueTreeBP(field, backend="einsum"), {"a": [0, 0], "b": [0, 1]}
    assert_close(engine.log_evidence(cases) / torch.tensor([1, mask]), [math.log(3), 1], 1e-6)
    scores = {"c": torch.zeros(2, requires_grad=True)}
    with_gradient = partial(engine.log_evidence, log_likelihoods=scores)
    for query in engine.marginals, engine.mpe, partial(engine.sample, 3000), with_gradient:
        with pytest.raises(tb.EvidenceError, match=r"Case 1: .* too large .* Give -inf"):
            query(cases)


@pytest.mark.parametrize("mask", [-1e30, torch.finfo(torch.float64).min])
def test_a_masked_table_cancels_in_log_prob(mask):
    field, masked = (
        tb.MarkovNetwork({"a": 2, "b": 2}),
        torch.full([2, 2], mask, dtype=torch.float64),
    )
    key = field.add_factor(["a"], log_table=masked[0])
    field.add_factor(["a", "b"], [[1, 2], [3, 4]])
    engine = tb.CliqueTreeBP(field, backend="einsum")
    for tables in None, {key: masked[0]}, {key: masked}:
        assert_close(engine.log_prob({"b": [0, 1]}, tables=tables).exp(), [0.4, 0.6], 1e-6)


def test_masks_whose_sum_overflows_are_refused(dtype):
    field, mask = tb.MarkovNetwork({"a": 2, "b": 2}), torch.finfo(dtype).min
    field.add_factor(["a"], log_table=[0, mask])
    field.add_factor(["a", "b"], log_table=[[0, 0], [mask, mask]])
    with pytest.raises(tb.EvidenceError, match="too large"):
        tb.CliqueTreeBP(field, dtype=dtype, backend="einsum").marginals({"a": [1]})


@pytest.mark.parametrize("in_model", [False, True])
def test_huge_logs_that_cancel_in_the_total_are_noticed(in_model):
    field, high = tb.MarkovNetwork({"a": 2, "b": 2}), [1e30, 1e30]
    field.add_factor(["a", "b"], [[1, 2], [3, 4]])
    field.add_factor(["b"], log_table=high if in_model else [0, 0])
    soft = {"a": [0, -1e30], "b": [0, 0] if in_model else high}
    posterior = tb.CliqueTreeBP(field).marginals({"a": [1]}, log_likelihoods=soft)
    assert_close(posterior["b"], [[3 / 7, 4 / 7]], 1e-6)
    assert_close(posterior.log_evidence, [math.log(7)], 1e-6)

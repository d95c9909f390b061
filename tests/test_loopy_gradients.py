"""Gradients of message passing: against differences, enumeration, and the other backend."""

import math

import numpy as np
import pytest
import torch
from oracles import (
    assert_close,
    enumerate_posterior,
    grid,
    holmes,
    random_indices,
    random_markov,
    random_polytree,
)
from test_loopy import frustrated_batch
from test_underflow import CONTRADICTION, contested_root

import torchbp as tb
from torchbp.backends.einsum.passing import EinsumPassing
from torchbp.inference import TableVector
from torchbp.plan.reversal import states_needed

DOUBLE = {"dtype": torch.float64}
CASES = 3


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def gradients_of(results, sources):
    """Of one fixed mixture of the results' finite entries."""
    random = np.random.default_rng(1)
    weighted = [(r * torch.tensor(random.normal(size=r.shape)))[r.isfinite()] for r in results]
    return torch.autograd.grad(torch.cat(weighted).sum(), sources, materialize_grads=True)


def assert_same_gradients(found, expected, sources, tolerance=1e-9):
    for pair in zip(gradients_of(found, sources), gradients_of(expected, sources), strict=True):
        assert pair[0].isfinite().all()
        assert_close(*pair, tolerance)


def both(posterior):
    return posterior.flat, posterior.log_evidence


@pytest.fixture
def in_the_kernel(backend, monkeypatch):
    """A fused backend may not get its answer from the einsum one."""
    if backend != "einsum":
        monkeypatch.setattr(EinsumPassing, "run", None)


def ring():
    random, field = np.random.default_rng(0), tb.MarkovNetwork({"a": 2, "b": 3, "c": 2, "d": 2})
    for scope in ("ab", "cb", "cd", "da", "a"):
        shape = [len(field.states[name]) for name in scope]
        field.add_factor(list(scope), random.uniform(0.2, 3, shape))
    field.tables[1] = field.tables[1] * torch.tensor([[1, 0, 1], [1, 1, 0]])
    return field


@pytest.mark.usefixtures("in_the_kernel")
@pytest.mark.parametrize("damping", [0, 0.3])
@pytest.mark.parametrize("schedule", ["parallel", "sequential", "listed"])
@pytest.mark.parametrize("graph", ["bethe", "join"])
@pytest.mark.large
def test_gradients_match_differences(backend, graph, schedule, damping):
    random, field = np.random.default_rng(0), ring()
    options = {"cluster_size": 4, "backend": backend, **DOUBLE}
    if schedule == "listed":
        edges = list(tb.LoopyBP(field, graph, **options).graph.sepsets)
        schedule = random.permutation([*edges[:3], *edges, *[(j, i) for i, j in edges]]).tolist()
    engine = tb.LoopyBP(field, graph, schedule, damping, max_iter=2, tol=0, **options)
    evidence = {"c": [None, 1, None], "b": [None, None, 0]}

    def query(shared, own, likelihood, logs):
        given = {"likelihoods": {"d": likelihood}, "log_likelihoods": {"b": logs}}
        return both(engine.marginals(evidence, tables={0: shared, 2: own}, **given))

    shapes = (2, 3), (CASES, 2, 2), (2,), (CASES, 3)
    inputs = [leaf(random.uniform(0.3, 5, shape)) for shape in shapes]
    assert torch.autograd.gradcheck(query, inputs, fast_mode=backend != "numba")


@pytest.mark.usefixtures("in_the_kernel")
@pytest.mark.parametrize("log", [False, True])
def test_on_a_tree_gradients_are_those_of_enumeration(backend, log):
    random = np.random.default_rng(2)
    net = random_polytree(random, 6)
    sources = [table.requires_grad_() for table in net.tables.values()]
    logs = {"v1": leaf(random.normal(size=(CASES, len(net.states["v1"]))))}
    indices = torch.full((CASES, 6), -1)
    engine = tb.LoopyBP(net, "bethe", backend=backend, **DOUBLE)
    marginals, total = enumerate_posterior(net, indices, log_likelihoods=logs)
    assert_same_gradients(
        both(engine.marginals(indices, log=log, log_likelihoods=logs)),
        (marginals if log else marginals.exp(), total),
        [*sources, logs["v1"]],
    )


@pytest.mark.usefixtures("in_the_kernel")
@pytest.mark.parametrize("damping", [0, 0.4])
@pytest.mark.large
def test_zeros_have_the_derivatives_of_exact_inference(backend, damping):
    net = holmes()
    table, likelihood = leaf([[0.8, 0.2], [0, 1]]), leaf([[1, 0], [0.5, 2], [0, 3]])
    given = {"tables": {"watson": table}, "likelihoods": {"sprinkler": likelihood}}
    evidence = {"watson": ["dry", "dry", None]}
    engine = tb.LoopyBP(net, "bethe", "sequential", damping, 40, 0, backend=backend, **DOUBLE)
    exact = tb.CliqueTreeBP(net, backend="einsum", **DOUBLE)
    found, expected = (both(each.marginals(evidence, **given)) for each in (engine, exact))
    assert_same_gradients(found, expected, [table, likelihood])


@pytest.mark.parametrize("seed", range(4))
def test_the_backends_agree_on_random_models(fused, seed):
    random = np.random.default_rng(seed)
    field = random_markov(random, 7, zeros=0.2)
    field.add_factor(["v0"], random.uniform(1, 2, len(field.states["v0"])))
    sources = [table.requires_grad_() for table in field.tables.values()]
    indices = random_indices(random, field, 11, observed=0.15)
    schedule = ["parallel", "sequential"][seed // 2]

    def results(backend):
        options = {"cluster_size": 9, "backend": backend, **DOUBLE}
        engine = tb.LoopyBP(field, ["bethe", "join"][seed % 2], schedule, 0.2, 3, 0, **options)
        return *both(engine.marginals(indices, log=seed > 1)), engine.log_evidence(indices)

    assert_same_gradients(results(fused), results("einsum"), sources)


@pytest.mark.parametrize(
    ("graph", "dtype", "tolerance"),
    [("join", torch.float64, 1e-9), ("bethe", torch.float32, 1e-4)],
    ids=["float64", "float32"],
)
@pytest.mark.large
def test_a_tied_table_gets_the_gradient_of_all_its_uses(fused, graph, dtype, tolerance):
    random, untied = np.random.default_rng(0), grid(6)
    field = tb.MarkovNetwork(dict.fromkeys(untied.variables, 2))
    scopes, tied = [f.scope for f in untied.factors.values()], leaf([[0.4, -0.2], [0.1, 0.3]])
    field.add_factors(scopes, log_tables=tied)
    logs = torch.tensor(random.normal(size=(21, 72)), dtype=dtype, requires_grad=True)

    def results(backend, dtype):
        options = {"cluster_size": 4, "backend": backend, "dtype": dtype}
        engine = tb.LoopyBP(field, graph, "parallel", 0.1, 19, 0, **options)
        return both(engine.marginals(log_likelihoods=logs))

    found, expected = results(fused, dtype), results("einsum", torch.float64)
    assert_same_gradients(found, expected, [tied, logs], tolerance)


@pytest.mark.filterwarnings("ignore::torchbp.ConvergenceWarning")
@pytest.mark.usefixtures("in_the_kernel")
@pytest.mark.large
def test_each_case_is_differentiated_through_its_own_sweeps(backend):
    field, logs = frustrated_batch()
    logs, table = logs[:11].requires_grad_(), leaf([[-0.8, 1], [1, -1.1]])

    def query(rows, sweeps, tol):
        engine = tb.LoopyBP(field, "bethe", "parallel", 0.1, sweeps, tol, backend=backend, **DOUBLE)
        return engine.marginals(log_likelihoods=logs[rows], tables={0: table})

    together = query(slice(None), 20, 1e-3)
    counts = together.iterations.tolist()
    assert len(set(counts)) > 3
    assert max(counts) == 20
    alone = [both(query([case] * CASES, count, 0)) for case, count in enumerate(counts)]
    expected = [torch.stack([pair[part][0] for pair in alone]) for part in range(2)]
    assert_same_gradients(both(together), expected, [logs, table])


@pytest.mark.usefixtures("in_the_kernel")
@pytest.mark.parametrize("engine", [tb.CliqueTreeBP, tb.PolytreeBP, tb.LoopyBP])
@pytest.mark.large
def test_calibrated_beliefs_and_messages_have_gradients(backend, engine):
    engine = engine(holmes(), backend=backend, **DOUBLE)

    def query(table):
        found = engine.calibrate({"holmes": ["wet", "dry", None]}, tables={"watson": table})
        return *found.beliefs, *found.sepset_beliefs.values(), *found.messages.values()

    assert torch.autograd.gradcheck(query, leaf([[0.5, 0.7], [0.2, 1.5]]), fast_mode=True)


@pytest.mark.usefixtures("in_the_kernel")
@pytest.mark.large
def test_a_joint_and_a_warm_start_have_gradients(backend):
    engine = tb.LoopyBP(ring(), "bethe", "parallel", 0.3, 2, 0, backend=backend, **DOUBLE)

    def query(constant, other):
        messages = {(4, 5): constant, (0, 6): other}
        return engine.joint(["b", "a"], {"c": [0, 1, None]}, messages=messages)

    assert torch.autograd.gradcheck(query, (leaf([0.2, 0.7]), leaf([[1, 2, 3]] * CASES)))


@pytest.mark.usefixtures("in_the_kernel")
@pytest.mark.large
def test_a_vector_of_logs_has_a_gradient(backend):
    field = ring()
    vector = TableVector(field, list(field.tables))
    engine = tb.LoopyBP(field, "bethe", max_iter=2, tol=0, backend=backend, **DOUBLE)

    def query(change):
        return both(engine.marginals({"c": [0, 1, None]}, vector=vector.bind(vector.logs + change)))

    change = torch.zeros_like(vector.logs, requires_grad=True)
    assert torch.autograd.gradcheck(query, change, fast_mode=True)


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("damping", [0, 0.3])
def test_a_dropped_impossible_row_leaves_gradients_untouched(backend, damping, log):
    net = holmes()
    sources = [net.tables[name].requires_grad_() for name in ("sprinkler", "holmes")]
    engine = tb.LoopyBP(net, "bethe", damping=damping, backend=backend, **DOUBLE)
    good = [{"holmes": "wet"}, {"holmes": "wet", "watson": "dry"}, {}]
    found = [part[1:] for part in both(engine.marginals([CONTRADICTION, *good], log=log))]
    assert_same_gradients(found, both(engine.marginals(good, log=log)), sources)


@pytest.mark.parametrize("copied", [False, True])
def test_gradients_survive_evidence_that_underflows(backend, copied):
    count, strength = 40, 45.0
    net = contested_root(count, copied)
    prior = net.tables["root"].requires_grad_()
    sensors = [f"copy{index}" if copied else "root" for index in range(count)]
    if not copied:
        sensors = [f"sensor{index}" for index in range(count)]
        for sensor in sensors:
            net.tables[sensor] = torch.eye(2)
    # Three cases stay within float64 and three do not. In each, the evidence cancels out.
    signs = torch.tensor([[(-1) ** i for i in range(count)], [-1] * 20 + [1] * 20]).repeat(3, 1)
    logs = (strength * (signs[..., None] * torch.tensor([1, -1]) > 0).double()).requires_grad_()
    engine = tb.LoopyBP(net, "bethe", backend=backend, **DOUBLE)
    posterior = engine.marginals(
        None, ["root"], log_likelihoods=dict(zip(sensors, logs.unbind(1), strict=True))
    )
    weights = (prior / prior.sum()).log() + logs.sum(1)
    expected = weights.softmax(1), weights.logsumexp(1)
    assert_same_gradients(both(posterior), expected, [prior, logs])


@pytest.mark.parametrize("damping", [0, 0.2])
@pytest.mark.large
def test_a_zero_keeps_its_derivative_beside_evidence_beyond_float64(backend, damping):
    field, likelihood = tb.MarkovNetwork(dict.fromkeys("abc", 2)), leaf([1, 0])
    field.add_factors([("a", "b"), ("b", "c")], [[2, 1], [1, 2]])
    engine = tb.LoopyBP(field, "bethe", "sequential", damping, 20, 0, backend=backend, **DOUBLE)
    logs = {"c": torch.tensor([[0, -2000.0]] * CASES)}
    engine.log_evidence(likelihoods={"a": likelihood}, log_likelihoods=logs).mean().backward()
    assert_close(likelihood.grad, [1, 4 / 5], 1e-9)


def test_higher_orders_go_through_torch():
    engine = tb.LoopyBP(ring(), "bethe", damping=0.2, max_iter=2, tol=0, **DOUBLE)

    def query(table):
        return both(engine.marginals({"c": [0, 1, None]}, ["a"], tables={4: table}))

    table = leaf([0.5, 1.5])
    assert torch.autograd.gradgradcheck(query, table, fast_mode=True)
    by_transform = torch.func.grad(lambda table: query(table)[1].sum())(table.detach())
    for create_graph in (False, True):
        (found,) = torch.autograd.grad(query(table)[1].sum(), table, create_graph=create_graph)
        assert_close(found, by_transform, 1e-12)


def test_the_backward_pass_keeps_few_states_and_refuses_what_cannot_fit():
    assert states_needed(10_000, math.isqrt(10_000)) == 200
    table = leaf([[1, 2], [2, 1]])
    engine = tb.LoopyBP(grid(4), "bethe", max_iter=2500, tol=0, memory_limit=100_000, **DOUBLE)
    total = engine.log_evidence({"0,0": [0, 1, None]}, tables={0: table}).sum()
    with pytest.raises(tb.IntractableError):
        total.backward()

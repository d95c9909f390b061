"""Loopy belief propagation against a plain implementation, and at its extremes."""

import math

import numpy as np
import pytest
import torch
from oracles import TOLERANCE, assert_close, grid, holmes, random_indices, random_markov
from test_underflow import CONTRADICTION, contested_root
from torch.overrides import TorchFunctionMode

import torchbp as tb
from torchbp.graphs.schedules import Schedule


def plain_bethe(field, unary, sweeps, damping):
    """Parallel sweeps with a dict of messages. Returns the marginals and the Bethe log total."""
    factors = {
        key: (f.scope, (f.table.exp() if f.log else f.table).numpy())
        for key, f in field.factors.items()
    }
    links = [(key, name) for key, (scope, _) in factors.items() for name in scope]
    to_factor = {
        (key, name): np.full(len(unary[name]), 1 / len(unary[name])) for key, name in links
    }
    to_variable = dict(to_factor)

    def at_variable(name, but=None):
        return math.prod(
            [to_variable[k, n] for k, n in links if n == name and k != but], start=unary[name]
        )

    def at_factor(key, but=None):
        scope, table = factors[key]
        for axis, name in enumerate(scope):
            if name != but:
                table = np.moveaxis(np.moveaxis(table, axis, -1) * to_factor[key, name], -1, axis)
        return table

    def mixed(new, old):
        return np.where(new > 0, (1 - damping) * new / new.sum() + damping * old, 0)

    for _ in range(sweeps):
        to_factor = {(k, n): mixed(at_variable(n, k), to_factor[k, n]) for k, n in links}
        for key, name in links:
            others = tuple(axis for axis, n in enumerate(factors[key][0]) if n != name)
            to_variable[key, name] = mixed(at_factor(key, name).sum(others), to_variable[key, name])

    def free_energy(weights, table):
        belief = weights[weights > 0] / weights.sum()
        return (belief * np.log(belief / np.broadcast_to(table, weights.shape)[weights > 0])).sum()

    log_total = -sum(free_energy(np.asarray(at_factor(key)), factors[key][1]) for key in factors)
    for name in field.variables:
        degree = sum(n == name for _, n in links)
        log_total += degree * free_energy(at_variable(name), 1) - free_energy(
            at_variable(name), unary[name]
        )
    return np.concatenate(
        [at_variable(n) / at_variable(n).sum() for n in field.variables]
    ), log_total


def unary_of(field, row):
    return {
        name: np.ones(len(states)) if index < 0 else np.eye(len(states))[index]
        for (name, states), index in zip(field.states.items(), row.tolist(), strict=True)
    }


@pytest.mark.parametrize("cases", [1, 21])
@pytest.mark.parametrize(
    ("side", "sweeps", "damping"), [(3, 1, 0), (3, 4, 0), (3, 30, 0.5), (11, 4, 0), (11, 4, 0.4)]
)
def test_each_sweep_matches_a_plain_implementation(backend, dtype, side, sweeps, damping, cases):
    field = grid(side, states=2 + side % 3)
    indices = random_indices(np.random.default_rng(0), field, cases, observed=0.1)
    engine = tb.LoopyBP(
        field, "bethe", "parallel", damping, sweeps, 0, backend=backend, dtype=dtype
    )
    posterior = engine.marginals(indices)
    expected, _ = plain_bethe(field, unary_of(field, indices[-1]), sweeps, damping)
    assert_close(posterior.flat[-1], expected, TOLERANCE[dtype])
    assert posterior.iterations.tolist() == [sweeps] * cases


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_listed_schedule_acts_as_one_message_after_another(backend, seed, monkeypatch):
    random = np.random.default_rng(seed)
    field = random_markov(random, 6)
    edges = list(tb.ClusterGraph.bethe(field).sepsets)
    schedule = random.choice(edges + [(j, i) for i, j in edges], 60).tolist()

    def marginals():
        options = {"max_iter": 2, "tol": 0, "backend": backend, "dtype": torch.float64}
        return tb.LoopyBP(field, "bethe", schedule, 0.3, **options).marginals().flat

    in_stages = marginals()
    monkeypatch.setattr(
        "torchbp.inference.passing.listed_schedule",
        lambda messages, graph: Schedule(np.array(messages), np.arange(len(messages))),
    )
    assert_close(in_stages, marginals(), 1e-12)


@pytest.mark.parametrize("schedule", ["parallel", "sequential", "listed"])
@pytest.mark.parametrize("seed", range(6))
def test_every_schedule_reaches_the_bethe_fixed_point(backend, seed, schedule):
    random = np.random.default_rng(seed)
    field = random_markov(random, 6, zeros=0.05 * (seed % 2), spread=0.5)
    indices = random_indices(random, field, 3, observed=0.1)
    if schedule == "listed":
        edges = list(tb.ClusterGraph.bethe(field).sepsets)
        schedule = random.permutation(edges + [(j, i) for i, j in edges]).tolist()
    engine = tb.LoopyBP(field, "bethe", schedule, tol=1e-13, backend=backend, dtype=torch.float64)
    posterior = engine.marginals(indices)
    assert posterior.converged.all()
    for case, row in enumerate(indices):
        marginals, log_total = plain_bethe(field, unary_of(field, row), 150, 0.1)
        assert_close(posterior.flat[case], marginals, 1e-9)
        assert_close(posterior.log_evidence[case], log_total, 1e-9)


def test_a_leaf_with_a_likelihood_is_not_mistaken_for_a_variable_with_two_neighbours(backend):
    field = tb.MarkovNetwork(dict.fromkeys("abc", 2))
    field.add_factors([("a", "b"), ("b", "c")], [[2, 1], [1, 2]])
    engine = tb.LoopyBP(field, "bethe", backend=backend, dtype=torch.float64)
    posterior = engine.marginals(likelihoods={"c": [[1.0, 0]] * 3})
    assert_close(posterior.flat[0], [5 / 9, 4 / 9, 2 / 3, 1 / 3, 1, 0], 1e-12)
    assert_close(posterior.log_evidence[0], math.log(9), 1e-12)


def test_a_parallel_sweep_reads_only_the_sweep_before(backend):
    field = tb.MarkovNetwork(dict.fromkeys("abcde", 2))
    field.add_factors([tuple(p) for p in ("ab", "bc", "cd", "de")], torch.eye(2))
    for sweeps in range(4):
        engine = tb.LoopyBP(field, "join", "parallel", max_iter=sweeps, tol=0, backend=backend)
        found = engine.calibrate({"a": 1})
        assert sum(belief[1, 1] == 1 for belief in found.beliefs) == sweeps + 1


@pytest.mark.parametrize("graph", [None, "bethe"])
@pytest.mark.large
def test_the_defaults_carry_evidence_along_a_long_chain(backend, graph):
    net = tb.BayesianNetwork()
    net.add("0", 2, [0.5, 0.5])
    for index in range(1, 1000):
        net.add(str(index), 2, [[0.9995, 0.0005], [0.0005, 0.9995]], [str(index - 1)])
    posterior = tb.LoopyBP(net, graph, backend=backend).marginals(
        {"0": [1, None], "999": [None, 1]}
    )
    far_ends = torch.stack([posterior["999"][0, 1], posterior["0"][1, 1]])
    assert_close(far_ends, [(1 + 0.999**999) / 2] * 2, 1e-5)
    assert posterior.converged.all()


@pytest.mark.large
def test_a_larger_bound_lowers_the_error_and_reaches_the_exact_answer(backend):
    field = grid(5)
    for key in field.tables:
        field.tables[key] = field.tables[key] * (1 + 2 * torch.eye(2))
    evidence, options = {"0,0": 1}, {"backend": backend, "dtype": torch.float64}
    exact = tb.CliqueTreeBP(field, **options).marginals(evidence).flat

    def error(*arguments, **bound):
        return (
            (tb.LoopyBP(field, *arguments, **bound, **options).marginals(evidence).flat - exact)
            .abs()
            .mean()
        )

    assert error("bethe") > error("join", cluster_size=16) > 1e-9 > error("join", cluster_size=1024)


def frustrated_batch():
    """Cases that take from a few sweeps to more than the limit."""
    random, field = np.random.default_rng(3), tb.MarkovNetwork(dict.fromkeys("abcdef", 2))
    pairs = [(first, second) for first in "abcdef" for second in "abcdef" if first < second]
    field.add_factors(pairs, log_tables=torch.tensor([[-1.0, 1], [1, -1]]))
    strengths = np.geomspace(0.01, 30, 40)[random.permutation(40), None]
    return field, torch.tensor(strengths * random.normal(size=(40, 12)))


@pytest.mark.large
def test_convergence_is_judged_for_each_case_alone(backend):
    field, logs = frustrated_batch()
    engine = tb.LoopyBP(field, "bethe", "parallel", 0, 60, backend=backend, dtype=torch.float64)
    with pytest.warns(tb.ConvergenceWarning) as caught:
        together = engine.marginals(log_likelihoods=logs)
    failed = int((~together.converged).sum())
    assert 0 < failed < 40
    assert [str(w.message).split(" cases")[0] for w in caught] == [f"{failed} of 40"]
    assert caught[0].filename == __file__
    assert (together.iterations[~together.converged] == 60).all()
    assert together.iterations.min() < 12 < together.iterations[together.converged].max()
    for case in together.converged.nonzero().flatten():
        alone = engine.marginals(log_likelihoods=logs[case])
        assert alone.iterations == together.iterations[case]
        assert_close(alone.flat, together.flat[case], 1e-12)


def test_a_warm_start_goes_on_where_the_last_call_stopped(backend):
    field, evidence = grid(4), {"0,0": [0, 1, None]}

    def engine(sweeps, tol=0):
        return tb.LoopyBP(
            field, "bethe", "parallel", 0.3, sweeps, tol, backend=backend, dtype=torch.float64
        )

    three = engine(3)
    earlier = three.calibrate(evidence)
    for messages in (earlier, dict(earlier.messages)):
        assert_close(
            three.marginals(evidence, messages=messages).flat,
            engine(6).marginals(evidence).flat,
            1e-10,
        )
    patient = engine(200, 1e-8)
    settled = patient.calibrate(evidence)
    assert patient.marginals(evidence, messages=settled).iterations.tolist() == [1, 1, 1]


def test_a_warm_start_from_contrary_evidence_is_no_contradiction(backend):
    field = tb.MarkovNetwork(dict.fromkeys("abc", 2))
    field.add_factors([("a", "b"), ("b", "c"), ("c", "a")], torch.eye(2))
    engine = tb.LoopyBP(field, "bethe", backend=backend)
    assert engine.marginals({"a": 1}, messages=engine.calibrate({"a": 0}))["c"].tolist() == [0, 1]


@pytest.mark.parametrize("graph", ["bethe", "join"])
@pytest.mark.parametrize("damping", [0, 0.5])
def test_contradictions_are_found_and_spoil_no_other_case(backend, graph, damping):
    engine = tb.LoopyBP(holmes(), graph, damping=damping, backend=backend)
    posterior = engine.marginals([CONTRADICTION, {"holmes": "wet"}, {"watson": "dry"}])
    assert posterior.possible.tolist() == [False, True, True]
    assert posterior.flat[0].isnan().all()
    assert_close(posterior["rain"][1:], [[0.264706, 0.735294], [1, 0]], 1e-5)
    assert posterior["rain"][2, 1] == 0
    with pytest.raises(tb.ImpossibleEvidenceError):
        engine.marginals(CONTRADICTION, ["sprinkler"])
    with pytest.raises(tb.EvidenceError, match="out of range for rain"):
        engine.marginals(torch.tensor([[5, 0, 0, 0]]))


@pytest.mark.parametrize(("children", "copied"), [(2000, False), (60, True), (400, True)])
@pytest.mark.large
def test_strong_evidence_does_not_underflow(backend, children, copied):
    evidence = {f"sensor{i}": [int(i >= children // 2), i % 2, 1] for i in range(children)}
    engine = tb.LoopyBP(contested_root(children, copied), "bethe", backend=backend)
    posterior = engine.marginals(evidence, ["root"])
    assert_close(posterior.flat, [[0.3, 0.7], [0.3, 0.7], [0, 1]], 1e-5)
    assert_close(posterior.log_evidence[:2], [children / 2 * math.log(0.0099)] * 2, 1e-5)


@pytest.mark.large
def test_a_batch_is_cut_to_fit_the_memory_limit(backend):
    field = grid(4)
    indices = random_indices(np.random.default_rng(0), field, 70)
    expected = tb.LoopyBP(field, "bethe", backend=backend).marginals(indices)
    found = tb.LoopyBP(field, "bethe", backend=backend, memory_limit=100_000).marginals(indices)
    assert_close(found.flat, expected.flat, 1e-5)
    assert found.converged.all()


def test_the_torch_calls_of_a_parallel_sweep_do_not_grow_with_the_grid():
    class Counter(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **(kwargs or {}))

    def calls(side):
        engine = tb.LoopyBP(grid(side), "bethe", "parallel", max_iter=2, tol=0, backend="einsum")
        engine.marginals()
        with Counter() as counter:
            engine.marginals()
        return counter.calls

    assert calls(4) == calls(24)


def test_a_joint_that_no_cluster_holds_is_refused():
    with pytest.raises(tb.EvidenceError, match="No cluster holds watson and holmes"):
        tb.LoopyBP(holmes(), "bethe").joint(["watson", "holmes"])


@pytest.mark.parametrize(
    "options",
    [
        {"graph": "kikuchi"},
        {"schedule": "random"},
        {"schedule": [(0, 99)]},
        {"damping": 1},
        {"max_iter": -1},
        {"tol": math.nan},
    ],
)
def test_faulty_options_are_named(options):
    with pytest.raises(tb.ModelError, match=r"must be|\(0, 99\) is not"):
        tb.LoopyBP(holmes(), **options)


@pytest.mark.large
def test_a_damped_message_has_not_converged_while_its_tiny_entry_matters(backend):
    net = tb.BayesianNetwork()
    net.add("a", 2, [0.3, 0.7])
    net.add("b", 2, np.eye(2), ["a"])
    evidence = {}
    for index in range(20):
        net.add(f"sensor{index}", 2, [[0.99, 0.01], [0.01, 0.99]], ["ab"[index % 2]])
        evidence[f"sensor{index}"] = index % 2
    engine = tb.LoopyBP(net, "bethe", damping=0.05, max_iter=900, backend=backend)
    posterior = engine.marginals(evidence, ["a", "b"])
    assert posterior.converged
    assert_close(posterior.flat, [0.3, 0.7] * 2, 1e-4)


def test_a_schedule_that_leaves_messages_out_is_pointed_out():
    with pytest.warns(tb.ConvergenceWarning, match="never sends 13 "):
        tb.LoopyBP(holmes(), "bethe", [(0, 4)])

"""Gradients of the exact engines."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import (
    assert_close,
    enumerate_posterior,
    holmes,
    large,
    models,
    random_bayesian,
    random_indices,
    random_polytree,
    randoms,
)
from test_underflow import CONTRADICTION, contested_root

import torchbp as tb
from torchbp.inference import TableVector


@settings(max_examples=25)
@given(randoms, st.booleans())
def test_gradients_match_those_of_enumeration(backend, dtype, random, log):
    net = random_bayesian(random, 5)
    tables = [table.requires_grad_() for table in net.tables.values()]
    logs = torch.tensor(
        random.normal(size=(6, len(net.states["v1"]))), dtype=dtype
    ).requires_grad_()
    indices = torch.full((6, 5), -1)
    indices[:, net.position("v4")] = random_indices(random, net, 6, 0.7)[:, net.position("v4")]
    asked = ["v0", "v2"]
    posterior = tb.CliqueTreeBP(net, backend=backend, dtype=dtype).marginals(
        indices, asked, log, log_likelihoods={"v1": logs}
    )
    marginals, total = enumerate_posterior(net, indices, asked, log_likelihoods={"v1": logs})
    weights = torch.tensor(random.normal(size=marginals.shape))
    found = (posterior.flat * weights).sum() + posterior.log_evidence.sum()
    expected = ((marginals if log else marginals.exp()) * weights).sum() + total.sum()
    for pair in zip(
        *[torch.autograd.grad(loss, [*tables, logs]) for loss in (found, expected)], strict=True
    ):
        assert_close(*pair, 1e-4 if dtype == torch.float32 else 1e-9)


def test_first_second_and_forward_derivatives_of_a_stand_in():
    engine = tb.CliqueTreeBP(holmes(), dtype=torch.float64)

    def query(table):
        posterior = engine.marginals({"holmes": ["wet", "dry", None]}, tables={"watson": table})
        return posterior.flat, posterior.log_evidence

    table = torch.tensor([[0.5, 0.7], [0.2, 1.5]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(query, table, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(query, table)
    by_transform = torch.func.grad(lambda table: query(table)[1].sum())(table.detach())
    assert_close(by_transform, torch.autograd.grad(query(table)[1].sum(), table)[0], 1e-12)


def test_a_zero_that_starts_to_need_a_gradient_is_no_longer_structural(backend):
    field = tb.MarkovNetwork({"a": 2})
    weights = torch.tensor([2.0, 0.0])
    field.add_factor(["a"], weights)
    field.add_factor(["a"], [1, 3])
    engine = tb.CliqueTreeBP(field, backend=backend)
    assert_close(engine.log_evidence(), math.log(2), 1e-6)
    weights.requires_grad_()
    engine.log_evidence().backward()
    assert_close(weights.grad, [0.5, 1.5], 1e-6)


@pytest.mark.parametrize("log", [False, True])
def test_a_dropped_impossible_row_leaves_gradients_untouched(backend, log):
    def gradients(cases):
        net = holmes()
        prior = net.tables["sprinkler"].requires_grad_()
        posterior = tb.CliqueTreeBP(net, backend=backend).marginals(cases, log=log)
        (posterior["sprinkler"][:2, 1].sum() + posterior.log_evidence[:2].sum()).backward()
        return prior.grad

    good = [{"holmes": "wet"}, {"holmes": "wet", "watson": "dry"}]
    assert gradients(good).abs().min() > 0
    assert_close(gradients([*good, CONTRADICTION]), gradients(good), 1e-5)


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("children", [60, large(400)])
def test_gradients_survive_underflow(backend, dtype, children, copied):
    logs = torch.zeros(3, 2, dtype=dtype, requires_grad=True)
    evidence = {f"sensor{index}": int(index >= children // 2) for index in range(children)}
    engine = tb.CliqueTreeBP(contested_root(children, copied), backend=backend, dtype=dtype)
    engine.log_evidence(evidence, log_likelihoods={"root": logs}).sum().backward()
    assert_close(logs.grad, [[0.3, 0.7]] * 3, 1e-5)


@pytest.mark.parametrize("children", [60, large(400)])
def test_gradients_are_finite_where_a_zero_overrules_strong_evidence(backend, dtype, children):
    net = contested_root(children, copied=True)
    logs = torch.zeros(3, 2, dtype=dtype, requires_grad=True)
    evidence = {"root": 0} | {f"sensor{index}": 1 for index in range(children)}
    soft = {"root": logs, f"copy{children - 1}": logs}
    engine = tb.CliqueTreeBP(net, net.variables, backend=backend, dtype=dtype)
    engine.log_evidence(evidence, log_likelihoods=soft).sum().backward()
    assert_close(logs.grad, [[2, 0]] * 3, 1e-5)


def test_gradients_do_not_depend_on_the_memory_limit(backend):
    def gradient(limit):
        net = random_bayesian(np.random.default_rng(1), 7)
        table = net.tables["v3"].requires_grad_()
        engine = tb.CliqueTreeBP(net, backend=backend, dtype=torch.float64, memory_limit=limit)
        engine.log_evidence(random_indices(np.random.default_rng(2), net, 100)).sum().backward()
        return table.grad

    assert_close(gradient(100_000), gradient(None), 1e-12)


@pytest.mark.parametrize("engine", [tb.CliqueTreeBP, tb.VariableElimination, tb.PolytreeBP])
@pytest.mark.parametrize("log", [False, True])
@pytest.mark.large
def test_gradcheck_to_first_and_second_order(backend, engine, log):
    net = random_polytree(np.random.default_rng(4), 5)
    solver, indices = engine(net, backend=backend, dtype=torch.float64), torch.full((3, 5), -1)

    def query(shared, own, weights, logs):
        given = {"tables": {"v1": shared, "v2": own}, "likelihoods": {"v0": weights}}
        posterior = solver.marginals(indices, log=log, log_likelihoods={"v3": logs}, **given)
        joint = solver.joint(["v4", "v0"], indices, **given)
        return posterior.flat, posterior.log_evidence, joint, solver.log_prob(indices, **given)

    shapes = [net.tables["v1"].shape, (3, *net.tables["v2"].shape)]
    shapes += [(len(net.states["v0"]),), (3, len(net.states["v3"]))]
    torch.manual_seed(0)
    inputs = [(0.2 + torch.rand(shape, dtype=torch.float64)).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(query, inputs)
    assert torch.autograd.gradgradcheck(query, inputs, fast_mode=True)


@settings(max_examples=60)
@given(models(spreads=(1, 40, 200)), randoms, st.sampled_from([1, 21]), st.booleans())
def test_gradients_for_logs_are_right_with_zeros_underflow_and_impossible_cases(
    backend, dtype, model, random, cases, log
):
    indices = random_indices(random, model, cases)
    vector = TableVector(model, list(model.tables))
    logs = vector.logs.clone().requires_grad_()
    posterior = tb.CliqueTreeBP(model, backend=backend, dtype=dtype).marginals(
        indices, log=log, vector=vector.bind(logs)
    )
    weights = torch.tensor(random.normal(size=posterior.flat.shape)) * (posterior.flat > -np.inf)
    kept = posterior.possible
    loss = (
        posterior.flat[kept].nan_to_num(neginf=0) * weights[kept]
    ).sum() + posterior.log_evidence[kept].sum()
    found = torch.autograd.grad(loss + logs[:0].sum(), logs)[0]

    # Enumeration, with -1e5 for log 0 so that its own gradients are finite.
    field = tb.MarkovNetwork(model.states)
    for key, factor in model.factors.items():
        field.add_factor(
            factor.scope, log_table=logs[vector.span(key)].clamp_min(-1e5).view(factor.table.shape)
        )
    soft = {
        v: torch.where(
            (column[:, None] == torch.arange(len(model.states[v]))) | (column[:, None] < 0), 0, -1e5
        )
        for v, column in zip(model.variables, indices.T, strict=True)
    }
    marginals, total = enumerate_posterior(
        field, torch.full_like(indices, -1), log_likelihoods=soft
    )
    loss = ((marginals if log else marginals.exp()) * weights)[kept].sum() + total[kept].sum()
    expected = torch.autograd.grad(loss + logs[:0].sum(), logs)[0]
    assert_close(found, expected, 1e-4 if dtype == torch.float32 else 1e-8)


@pytest.mark.parametrize("children", [60, large(400)])
@pytest.mark.large
def test_gradients_of_marginals_survive_underflow(backend, dtype, children):
    logs = torch.zeros(3, 2, dtype=dtype, requires_grad=True)
    evidence = {f"sensor{index}": int(index >= children // 2) for index in range(children)}
    engine = tb.CliqueTreeBP(contested_root(children, True), backend=backend, dtype=dtype)
    last = engine.marginals(evidence, log_likelihoods={"root": logs})[f"copy{children - 1}"]
    last[:, 1].sum().backward()
    assert_close(logs.grad, [[-0.21, 0.21]] * 3, 1e-5)


def test_an_optimiser_step_is_seen_and_causes_no_replanning(backend, monkeypatch):
    field = tb.MarkovNetwork({"a": 2, "b": 2})
    logs = torch.nn.Parameter(torch.zeros(2, 2))
    field.add_factor(["a", "b"], log_table=logs)
    engine, optimiser = tb.CliqueTreeBP(field, backend=backend), torch.optim.SGD([logs], 1)
    for step in range(3):
        optimiser.zero_grad()
        loss = -engine.log_prob({"a": [0], "b": [1]}).sum()
        assert_close(loss, -logs.flatten().log_softmax(0)[1], 1e-6)
        loss.backward()
        optimiser.step()
        if step == 0:
            monkeypatch.delattr("torchbp.inference.planner.make_plan")


def test_a_derivative_that_is_not_finite_shows_in_the_gradient(backend):
    soft = torch.ones(3, 2, requires_grad=True)
    posterior = tb.CliqueTreeBP(holmes(), backend=backend).marginals(likelihoods={"rain": soft})
    (posterior["watson"][:, 0] * torch.tensor([1, math.nan, 1])).sum().backward()
    assert soft.grad.isnan().any(1).tolist() == [False, True, False]


def test_the_numba_backend_refuses_transforms_by_name():
    engine = tb.CliqueTreeBP(holmes(), backend="numba")
    with pytest.raises(tb.BackendError, match=r"cannot compute torch\.func"):
        torch.func.grad(lambda soft: engine.log_evidence(likelihoods={"rain": soft}))(torch.ones(2))


def test_a_call_in_inference_mode_does_not_spoil_later_gradients():
    engine, soft = tb.CliqueTreeBP(holmes(), backend="einsum"), torch.ones(2, requires_grad=True)
    with torch.inference_mode():
        engine.log_evidence(likelihoods={"rain": soft})
    engine.log_evidence(likelihoods={"rain": soft}).backward()
    assert_close(soft.grad, [0.8, 0.2], 1e-6)


def test_a_float32_engine_gives_float64_inputs_gradients_beyond_its_own_range(backend):
    logits, net = (
        torch.tensor([0, -100.0], dtype=torch.float64, requires_grad=True),
        tb.BayesianNetwork(),
    )
    net.add("a", 2, logits.softmax(0))
    tb.CliqueTreeBP(net, backend=backend).log_evidence({"a": [1] * 5}).sum().backward()
    assert_close(logits.grad, [-5, 5], 1e-5)


def test_indices_may_be_overwritten_before_the_backward_pass(backend):
    logs, indices = torch.zeros(2, requires_grad=True), torch.tensor([[0, -1, -1, -1]] * 5)
    loss = tb.CliqueTreeBP(holmes(), backend=backend).log_evidence(
        indices, log_likelihoods={"rain": logs}
    )
    indices.numpy()[:, 0] = 1
    loss.sum().backward()
    assert_close(logs.grad, [5, 0], 1e-6)


def test_an_empty_batch_has_a_gradient_of_zero(backend):
    logs = torch.zeros(2, requires_grad=True)
    engine = tb.CliqueTreeBP(holmes(), backend=backend)
    engine.log_evidence([], log_likelihoods={"rain": logs}).sum().backward()
    assert logs.grad.tolist() == [0, 0]


@pytest.mark.parametrize("unlikely", [-3, -92, -800])
def test_a_large_table_collects_each_case_once(dtype, unlikely):
    """At -92, a case overflows float32 only when its gradient is already being summed."""
    prior = torch.full([500], 1 / 499, dtype=torch.float64).index_fill(0, torch.tensor(0), 0)
    field = tb.MarkovNetwork({"v": 500})
    field.add_factor(["v"], prior.requires_grad_())
    logs = torch.randn(100, 500, generator=torch.Generator().manual_seed(0), dtype=dtype)
    logs[[7, 70], 1:] += unlikely
    logs[9, 1:] = -torch.inf
    found = tb.CliqueTreeBP(field, dtype=dtype).log_evidence(log_likelihoods={"v": logs})
    found[found.isfinite()].sum().backward()
    shares = logs[found.isfinite(), 1:].double().softmax(1)
    assert_close(prior.grad[1:] / (499 * shares.sum(0)), [1] * 499, 1e-5)

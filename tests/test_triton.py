"""What is particular to the Triton backend. The tests that all backends share cover the rest."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import device_checks as checks
import imitation
import numpy as np
import pytest
import torch
from oracles import (
    TOLERANCE,
    assert_close,
    enumerate_joint,
    enumerate_posterior,
    grid,
    holmes,
    log_joint,
    random_bayesian,
    random_indices,
    random_markov,
)
from races import check_levels
from simulated_card import CARD, Card, place_of
from test_choices import assert_most_probable
from torch.utils._python_dispatch import _disable_current_modes

import torchbp as tb
from torchbp.backends import choice
from torchbp.backends.triton.assembly import assemble
from torchbp.backends.triton.circuit import ONE, Circuit, Op, region
from torchbp.inference import evaluation, exact, passer, precision
from torchbp.inference.model_tables import ModelTables
from torchbp.inference.planner import Planner, Shape

pytest.importorskip("triton")

import triton

from torchbp.backends.triton import launching, recomputation, unrolled
from torchbp.backends.triton.plans import PlanCircuits
from torchbp.backends.triton.reversal import TritonReversal
from torchbp.backends.triton.source import source_of

without_card = pytest.mark.skipif(torch.cuda.is_available(), reason="a card runs the kernels")


@pytest.fixture(
    params=[pytest.param("cpu", marks=without_card), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def unrolling(request, monkeypatch):
    """Makes an engine that unrolls every plan, and checks at the end that one ran."""
    if request.param == "cpu":
        imitation.interpret(monkeypatch)
    else:
        imitation.move_engines(monkeypatch, "triton", "cuda")
    runs, run = [], unrolled.Unrolled.run
    monkeypatch.setattr(unrolled, "FEWEST_CASES", 1)
    monkeypatch.setattr(recomputation, "_FEW_CELLS", 0)
    monkeypatch.setattr(unrolled.Unrolled, "run", lambda *given: runs.append(run(*given)))
    yield lambda model, dtype: tb.CliqueTreeBP(model, backend="triton", dtype=dtype)
    assert runs


def problem(seed, cases=150):
    random = np.random.default_rng(seed)
    model = [random_bayesian, random_markov][seed % 2](random, 6, zeros=0.3 * (seed % 3 > 0))
    logs = {
        "v1": torch.tensor(
            random.normal(size=(cases, len(model.states["v1"]))), dtype=torch.float32
        )
    }
    return model, random_indices(random, model, cases, observed=0.5), logs


@pytest.mark.parametrize("seed", range(4))
def test_unrolled_marginals_and_maxima_match_enumeration(unrolling, dtype, seed):
    model, indices, soft = problem(seed)
    engine, (logs, total) = (
        unrolling(model, dtype),
        enumerate_posterior(model, indices, log_likelihoods=soft),
    )
    for log in False, True:
        found = engine.marginals(indices, log=log, log_likelihoods=soft)
        assert_close(found.flat, logs if log else logs.exp(), TOLERANCE[dtype])
        assert_close(found.log_evidence, total, TOLERANCE[dtype])
    best = engine.mpe(indices, log_likelihoods=soft)
    assert_most_probable(best, log_joint(model, indices, soft), TOLERANCE[dtype])


@pytest.mark.parametrize("children", [3, 30])
def test_unrolled_kernels_notice_underflow_and_collect_only_sure_cases(unrolling, children):
    """Half the children say one thing and half the other, so the cause keeps its prior."""
    prior = torch.tensor([0.3, 0.7], requires_grad=True)
    net = tb.BayesianNetwork()
    net.add("cause", 2, prior)
    for child in range(2 * children):
        net.add(f"c{child}", 2, [[0.999, 0.001], [0.001, 0.999]], parents=["cause"])
    indices = torch.tensor([[-1] + [0] * children + [1] * children, [-1] * (2 * children + 1)])
    engine = unrolling(net, torch.float32)
    with torch.no_grad():
        assert_close(engine.marginals(indices.repeat(2, 1), ["cause"]).flat, [[0.3, 0.7]] * 4, 1e-5)
    engine.marginals(indices.repeat(2, 1), ["cause"], log=True).flat[:, 0].sum().backward()
    assert_close(prior.grad, [4 * (1 / 0.3 - 1), -4], 1e-5)


def test_unrolled_gradients_match_those_of_enumeration(unrolling):
    net, cases = holmes(), checks.CASES[:3]
    soft = {"rain": checks.SOFT[:3].clone().requires_grad_()}
    sources = soft["rain"], net.tables["sprinkler"].requires_grad_()
    weights = torch.linspace(-1, 2, 8, dtype=torch.float64)
    found = unrolling(net, torch.float64).marginals(cases, likelihoods=soft)
    weighed = log_joint(net, cases, {"rain": soft["rain"].log()}).exp()
    totals = weighed.flatten(1).sum(1)
    flat = torch.cat([weighed.movedim(v, 1).flatten(2).sum(2) for v in range(1, 5)], 1)
    losses = (
        (found.flat @ weights + found.log_evidence).sum(),
        (flat @ weights / totals + totals.log()).sum(),
    )
    for gradient, expected in zip(*[torch.autograd.grad(x, sources) for x in losses], strict=True):
        assert_close(gradient, expected, 1e-9)


def test_unrolled_draws_from_tables_cut_by_the_evidence(unrolling, monkeypatch):
    monkeypatch.setattr(exact, "Evaluation", lambda job, _: evaluation.Evaluation(job.cutting({0})))
    field, cases = grid(2, states=3), torch.tensor([[0, -1, -1, -1], [2, -1, -1, 1]])
    draws = unrolling(field, torch.float32).sample(20_000, cases, torch.Generator().manual_seed(0))
    cells = draws @ torch.tensor([27, 9, 3, 1])
    found = torch.stack([column.bincount(minlength=81) for column in cells.T]) / len(draws)
    assert_close(found, enumerate_joint(field, cases, field.variables).flatten(1), 0.012)


def test_an_unrolled_kernel_holds_no_more_numbers_than_a_thread_has_registers(monkeypatch):
    net = random_bayesian(np.random.default_rng(0), 40, most_parents=2)
    structure = ModelTables(net, None).current(transformed=False)[0]
    shape = Shape("triton", structure.everything, structure.all_targets, (), expected_cases=1)
    circuit = PlanCircuits(Planner(structure, None).prepared(shape).plan, log=False).circuit

    def most_held():
        names = re.findall(r"\bv\d+", source_of(circuit, guarded=False))
        held, most = set(), 0
        last = {name: place for place, name in enumerate(names)}
        for place, name in enumerate(names):
            held = held | {name} if place < last[name] else held - {name}
            most = max(most, len(held))
        return most

    recomputing = most_held()
    monkeypatch.setattr(recomputation, "_HOLDING_COST", 0)
    assert recomputing < 200 < 255 < most_held()


@pytest.fixture
def wide(monkeypatch):
    """Every case starts in the arithmetic that is otherwise the last resort."""
    last = precision.precisions(torch.float64, plain=False)[-1:]
    for module in evaluation, passer:
        monkeypatch.setattr(module, "precisions", lambda *_, **__: last)
    monkeypatch.setattr(TritonReversal, "arithmetics", TritonReversal.arithmetics[-1:])


@pytest.mark.usefixtures("wide")
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("loopy", [False, True])
@without_card
def test_wide_arithmetic_agrees_with_plain_torch(backend, loopy):
    field = tb.MarkovNetwork({"a": 2, "b": 3, "c": 2})
    table = torch.tensor([[1e-200, 0, 3], [2e-200, 1e150, 4]], dtype=torch.float64)
    field.add_factors([("a", "b"), ("c", "b")], table.requires_grad_())
    logs = torch.tensor([[-900.0, -901], [0, -5000], [3, -torch.inf]], dtype=torch.float64)
    given = {"evidence": {"b": [0, None, 2]}, "log_likelihoods": {"a": logs.requires_grad_()}}

    def answers(backend):
        options = {"backend": backend, "dtype": torch.float64}
        engine = tb.CliqueTreeBP(field, **options)
        if loopy:
            engine = tb.LoopyBP(field, "join", "parallel", 0.3, 2, 0, **options)
        found = engine.marginals(log=True, **given)
        loss = found["c"][:, 0].sum() - found.log_evidence.sum()
        of_table, of_logs = torch.autograd.grad(loss, [table, logs])
        best = engine.mpe(**given).log_prob
        return found.flat, found.log_evidence, of_table * table.detach(), of_logs, best

    for pair in zip(answers(backend), answers("einsum"), strict=True):
        assert_close(*pair, 1e-9)


@pytest.fixture
def card(monkeypatch):
    """A simulated one, with eight processors. Holds the grid of each launch."""
    from triton.runtime.interpreter import InterpretedFunction

    imitation.interpret(monkeypatch)
    simulated, run = Card(), InterpretedFunction.run
    simulated.grids = []

    def run_on_card(self, *arguments, grid, **options):
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            assert {place_of(tensor) for tensor in tensors} == {CARD}
            simulated.launch(tensors, [])
            simulated.grids.append(grid)
            return run(self, *arguments, grid=grid, **options)

    monkeypatch.setattr(InterpretedFunction, "run", run_on_card)
    properties = SimpleNamespace(multi_processor_count=8)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(launching, "_processors", launching._processors.__wrapped__)
    with simulated.installed(), np.errstate(all="ignore"):
        yield simulated


@without_card
@pytest.mark.parametrize("engine_type", [tb.CliqueTreeBP, tb.LoopyBP])
def test_every_tensor_of_every_launch_is_on_the_card(card, engine_type):
    net = holmes()
    soft = {"rain": checks.SOFT[:3].clone().requires_grad_()}
    sources = soft["rain"], net.tables["sprinkler"].requires_grad_()
    found, expected = (
        engine_type(net, **options).marginals(
            checks.CASES[:1], likelihoods={"rain": soft["rain"][:1]}
        )
        for options in ({"backend": "triton", "device": "cuda"}, {"backend": "einsum"})
    )
    checks.check(found.flat, expected.flat.detach())
    gradients = [torch.autograd.grad(each.flat[:, 0].sum(), sources) for each in (found, expected)]
    for pair in zip(*gradients, strict=True):
        assert_close(*pair, 1e-5)


@without_card
def test_a_batch_that_fills_the_card_takes_one_launch_and_few_waits(card, monkeypatch):
    monkeypatch.setattr(launching, "_processors", lambda device: 1)
    monkeypatch.setattr(launching, "_PROGRAMS_PER_PROCESSOR", 2)
    engine, cases = (
        tb.CliqueTreeBP(holmes(), backend="triton", device="cuda"),
        checks.CASES[:3].repeat(12, 1),
    )
    engine.marginals(on_card := cases.cuda())
    for fewest, grids in (unrolled.FEWEST_CASES, [(2, 1)]), (1, [(1,)]):
        monkeypatch.setattr(unrolled, "FEWEST_CASES", fewest)
        card.count_afresh(), card.grids.clear()
        found = engine.marginals(on_card)
        assert (card.grids, card.waits) == (grids, 1)
        checks.check_marginals(found, holmes(), cases)


@without_card
@pytest.mark.parametrize("engine_type", [tb.CliqueTreeBP, tb.LoopyBP])
def test_one_case_spreads_its_large_levels_over_the_card(card, monkeypatch, engine_type):
    monkeypatch.setattr(launching, "_STEPS_PER_LAUNCH", 1)
    field, random = tb.MarkovNetwork(dict.fromkeys("abcde", 4)), np.random.default_rng(0)
    field.add_factors([list("abcd"), list("bcde")], random.random((2, 4, 4, 4, 4)))
    cases = torch.tensor([[1, -1, -1, -1, -1]])
    engine = engine_type(field, backend="triton", device="cuda")
    checks.check_marginals(engine.marginals(cases), field, cases)
    assert {1} < {crews for _, crews in card.grids}


def test_the_check_for_races_finds_one():
    circuit = Circuit(lasting=2)
    circuit.copy(region(0, 1), region(1, 1))
    check_levels(assemble(circuit), 2)
    circuit.copy(ONE, region(0, 1))
    with pytest.raises(AssertionError, match="while another writes"):
        check_levels(assemble(circuit), 2)


def test_a_long_chain_of_steps_reuses_its_slots():
    circuit = Circuit()
    cells = circuit.read(Op.READ, 10)
    for _ in range(100):
        cells = circuit.copy(cells)
    assert assemble(circuit).slots == 20


@pytest.fixture(scope="module")
def compiled():
    printed = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("compile_kernels.py"), "80", "90"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    return json.loads(printed)


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles(compiled, capability):
    kernels = compiled[capability]
    assert [kernel["name"] for kernel in kernels] == ["run_tasks"] * 6 + ["unrolled"] * 5
    for kernel in kernels:
        assert kernel["cubin"] > 0
        assert kernel["shared_bytes"] <= 48 * 1024
    # A poor layout has many threads repeat each case's arithmetic.
    assert 50 < kernels[6]["products"] < 2 * kernels[6]["products_in_source"]


@pytest.mark.xfail(not triton.__version__.startswith("3.6"), reason="3.9 lays threads along rows")
@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_keeps_cases_across_threads(compiled, capability):
    for kernel in compiled[capability]:
        if kernel["lanes"] > 1:
            assert set(kernel["threads_of_loads"]) <= {"[32, 1]"}


def test_without_triton_or_a_card_the_backend_says_what_it_needs(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(tb.BackendError, match=r'triton backend cannot run on cpu.*device="cuda"'):
        tb.CliqueTreeBP(holmes(), backend="triton")
    monkeypatch.setattr(choice, "find_spec", lambda name: None)
    with pytest.raises(tb.BackendError, match="without the triton package"):
        choice.choose_backend("triton", checks.CUDA)
    assert choice.choose_backend("auto", checks.CUDA) == "einsum"

"""`BeliefLayer`: its answers, its gradients, and its life as a torch module."""

import copy
import math
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from oracles import (
    assert_close,
    enumerate_joint,
    enumerate_posterior,
    grid,
    holmes,
    models,
    random_indices,
    randoms,
)
from torch.utils.data import DataLoader

import torchbp as tb

CASES = torch.tensor([[-1, -1, 1, -1], [-1, 0, -1, 1], [0, -1, 1, 0], [-1, -1, -1, -1]])


def shaken(layer):
    with torch.no_grad():
        layer.logits += torch.randn(len(layer.logits), generator=torch.Generator().manual_seed(0))
    return layer


def chain(states=("off", "on"), tied=True, step=((0.7, 0.3), (0.0, 1.0))):
    net, step = tb.BayesianNetwork(), torch.tensor(step)
    net.add("x.0 é", states, [0.5, 0.5])
    net.add("x.1", states, step, ["x.0 é"])
    net.add("x.2", states, step if tied else step.clone(), ["x.1"])
    return net


@settings(max_examples=20)
@given(models(), randoms)
def test_any_logits_answer_as_their_model_does_and_keep_its_zeros(model, random):
    layer = shaken(tb.nn.BeliefLayer(model, list(model.tables)[::2], dtype=torch.float64))
    learned, cases = layer.to_model(), random_indices(random, model, 5)
    logs, total = enumerate_posterior(learned, cases)
    assert_close(layer(cases).flat, logs.exp(), 1e-9)
    assert_close(layer.log_evidence(cases), total, 1e-9)
    for place, (key, factor) in enumerate(model.factors.items()):
        zero = -math.inf if factor.log else 0
        assert torch.equal(learned.tables[key] == zero, factor.table == zero)
        assert place % 2 == 0 or torch.equal(learned.tables[key], factor.table)


@pytest.mark.parametrize(
    "engine", [tb.CliqueTreeBP, tb.VariableElimination, tb.PolytreeBP, tb.LoopyBP]
)
def test_gradients_of_the_logits(engine):
    layer = tb.nn.BeliefLayer(holmes(), engine=engine).double()

    def query(logits):
        posterior = torch.func.functional_call(layer, {"logits": logits}, (CASES,))
        return posterior["rain"], posterior.log_evidence

    assert torch.autograd.gradcheck(query, layer.logits, fast_mode=True)


def test_the_other_queries():
    layer = shaken(tb.nn.BeliefLayer(holmes(), dtype=torch.float64))
    net = layer.to_model()
    scope = ["watson", "sprinkler"]
    assert_close(layer.joint(scope, CASES), enumerate_joint(net, CASES, scope), 1e-9)
    calibration = layer.calibrate(CASES)
    assert calibration.beliefs[0].requires_grad
    assert_close(
        calibration.beliefs[0], enumerate_joint(net, CASES, calibration.graph.clusters[0]), 1e-9
    )
    assert layer.mpe(CASES).indices.equal(tb.CliqueTreeBP(net).mpe(CASES).indices)
    assert_close(layer.table("holmes"), net.tables["holmes"], 1e-12)
    with pytest.raises(tb.ModelError, match=r'no table "holms"\. Did you mean "holmes"'):
        layer.table("holms")
    with pytest.raises(tb.ModelError, match="engine= takes a class"):
        tb.nn.BeliefLayer(net, engine=tb.LoopyBP(net))


def test_a_markov_network_with_one_tied_table_has_the_gradient_of_enumeration():
    logs = torch.tensor([[0.5, -1.0], [-math.inf, 2.0]], dtype=torch.float64, requires_grad=True)
    field = tb.MarkovNetwork(dict.fromkeys("abc", 2))
    field.add_factors([("a", "b"), ("b", "c"), ("a", "c")], log_tables=logs)
    layer = tb.nn.BeliefLayer(field, dtype=torch.float64)
    layer.log_prob(torch.tensor([0, -1, 1])).backward()
    totals = enumerate_posterior(field, torch.tensor([[0, -1, 1], [-1, -1, -1]]))[1]
    assert logs.grad is None
    (totals[0] - totals[1]).backward()
    assert_close(layer.logits.grad, logs.grad.flatten(), 1e-9)


def test_adam_recovers_a_network_from_its_posteriors():
    net = tb.BayesianNetwork()
    net.add("a", 2, [0.3, 0.7])
    net.add("b", 3, [[0.6, 0.3, 0.1], [0.2, 0.0, 0.8]], ["a"])
    net.add("c", 2, [[0.9, 0.1], [0.5, 0.5], [0.25, 0.75]], ["b"])
    cases = torch.cartesian_prod(torch.arange(-1, 2), torch.tensor([-1]), torch.arange(-1, 2))
    target = enumerate_posterior(net, cases)[0].exp().float()
    flat = {key: (table > 0) / (table > 0).sum(-1, True) for key, table in net.tables.items()}
    layer = tb.nn.BeliefLayer(net.with_tables(flat))
    optimiser = torch.optim.AdamW(layer.parameters(), 0.1, weight_decay=1e-6)
    planners = set()
    for _ in range(300):
        optimiser.zero_grad()
        (layer(cases).flat - target).square().sum().backward()
        optimiser.step()
        planners.add(layer._engine._cache["planner"][1])
    assert len(planners) == 1
    for key, table in layer.to_model().tables.items():
        assert_close(table, net.tables[key], 0.02)


def test_extreme_logits_and_a_dropped_impossible_case_leave_gradients_finite():
    layer = tb.nn.BeliefLayer(holmes())
    layer.logits.data[:2] = torch.tensor([2000.0, -2000.0])
    log_prob = layer.log_prob(torch.tensor([[1, -1, -1, 0], [1, -1, -1, -1]]))
    assert log_prob.tolist() == [-math.inf, pytest.approx(-4000)]
    log_prob[1].backward()
    assert_close(layer.logits.grad, [-1, 1] + [0] * 14, 1e-6)


def test_a_frozen_layer_has_no_parameters_and_passes_gradients_on():
    layer = tb.nn.BeliefLayer(holmes(), learn=False).double()
    assert list(layer.parameters()) == []
    logs = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    layer.log_evidence(log_likelihoods={"rain": logs}).backward()
    assert_close(logs.grad, [0.8, 0.2], 1e-15)


def test_structured_factors_learn_their_parameters():
    net = tb.BayesianNetwork()
    for name in "ab":
        net.add(name, 2, [0.5, 0.5])
    net.add_and("both", ["a", "b"])
    net.add_noisy_or("c", ["a", "both"], [0.5, 0.25], 0.1)
    layer, twin = shaken(tb.nn.BeliefLayer(net)), tb.nn.BeliefLayer(net)
    assert [name.split("@")[0] for name in layer.state_dict()] == ["a", "b", "c"]
    twin.load_state_dict(layer.state_dict())
    fails = twin.to_model().tables["c"][:, 0]
    assert fails[[0, 2]].tolist() == [1, 1]
    assert_close(layer({"a": 1, "b": 1})["c"][0], fails.prod(), 1e-6)


def test_the_stored_format():
    saved = {
        "0.x%2E0%20%C3%A9@683e1c6c0379": torch.tensor([0.0, math.log(3)]),
        "0.x%2E1@1cd826913c14": torch.tensor([[1.0, 1.0], [0.0, 5.0]]),
    }
    for learn in (True, False, "x.2"):
        module = torch.nn.Sequential(tb.nn.BeliefLayer(chain(), learn))
        module.load_state_dict(saved)
        assert_close(module[0].to_model().tables["x.2"], [[0.5, 0.5], [0, 1]], 1e-7)
        assert_close(module[0]()["x.2"], [0.0625, 0.9375], 1e-6)
        torch.testing.assert_close(module.state_dict(), saved, check_dtype=False)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "other", [chain(("on", "off")), chain(tied=False), chain(step=((0.5, 0.5), (0.5, 0.5)))]
)
def test_the_state_of_another_model_is_refused(other, strict):
    layer = tb.nn.BeliefLayer(chain())
    before = layer.logits.clone()
    with pytest.raises(RuntimeError, match=r'"x\.1" is of another model'):
        layer.load_state_dict(shaken(tb.nn.BeliefLayer(other)).state_dict(), strict)
    assert layer.logits.equal(before)


def test_copies_are_independent_and_stacks_survive():
    layer = shaken(tb.nn.BeliefLayer(grid(2), learn=[1]))
    expected = layer().flat.detach()
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    shaken(layer)
    for twin in copies:
        assert twin().flat.equal(expected)
    assert not layer().flat.equal(expected)
    assert [factor.row for factor in layer.to_model().factors.values()] == [0, 1, 2, 3]


def test_autocast_and_half_precision_infer_in_float32(backend):
    layer = tb.nn.BeliefLayer(holmes(), backend=backend)
    logs = torch.tensor([[0.5, -1.0]] * 4, dtype=torch.bfloat16, requires_grad=True)
    expected = enumerate_posterior(holmes(), CASES, log_likelihoods={"rain": logs})[0].exp()
    with torch.autocast("cpu"):
        found = layer(CASES, log_likelihoods={"rain": logs}).flat
    assert_close(found, expected, 1e-5)
    found[:, 0].sum().backward()
    assert_close(logs.grad[:, 0], expected[:, 0] * expected[:, 1], 1e-2)
    assert layer.bfloat16()(CASES).flat.dtype == torch.float32


class Scorer:
    def __init__(self, layer):
        self.layer = layer

    @torch.no_grad()
    def __call__(self, cases):
        return self.layer(torch.stack(cases)).flat


def test_data_loader_workers():
    score = Scorer(tb.nn.BeliefLayer(holmes()))
    score(list(CASES))
    found = torch.cat(list(DataLoader(CASES, 4, collate_fn=score, num_workers=1)))
    assert_close(found, enumerate_posterior(holmes(), CASES)[0].exp(), 1e-5)


class Classifier(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.layer = torch.nn.Linear(3, 2), tb.nn.BeliefLayer(holmes(), **options)

    def forward(self, features, cases):
        soft = {"watson": self.linear(features)}
        posterior = self.layer(cases, log_likelihoods=soft, variables=["sprinkler", "rain"])
        observed = {"holmes": cases[:, 2]}
        extra = self.layer.log_prob(observed) + self.layer.joint(["rain", "holmes"])[0, 1]
        return posterior["rain"][:, 0] + posterior.log_evidence + extra


def features(count):
    return torch.from_numpy(np.random.default_rng(0).standard_normal((count, 3), np.float32))


def assert_compiles(module, call, **options):
    torch.compiler.reset()
    compiled = torch.compile(call, backend="aot_eager", **options)
    for count in (4, 3):
        results = [run(features(count), CASES[:count]) for run in (compiled, call)]
        torch.testing.assert_close(*results)
        parameters = list(module.parameters())
        torch.testing.assert_close(*[torch.autograd.grad(r.sum(), parameters) for r in results])
        shaken(module.layer)


@pytest.mark.parametrize("engine", [tb.CliqueTreeBP, tb.LoopyBP])
def test_compiling_a_whole_graph(engine):
    module = copy.deepcopy(Classifier(engine=engine))
    assert_compiles(module, module, fullgraph=True)


def test_compiling_around_labels_and_calibration():
    module = Classifier()

    def call(features, cases):
        soft = {"watson": module.linear(features)}
        posterior = module.layer({"holmes": "wet"}, log_likelihoods=soft)
        return posterior["rain"][:, 0] + module.layer.calibrate(cases).log_evidence

    assert_compiles(module, call)


RANK = """
import sys, torch
from test_layer import CASES, Classifier, features
rank, folder = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
module = Classifier()
if rank == 0:
    module.load_state_dict(torch.load(f"{folder}/start.pt"))
parallel = torch.nn.parallel.DistributedDataParallel(module)
optimiser = torch.optim.SGD(parallel.parameters(), 0.5)
for _ in range(2):
    optimiser.zero_grad()
    parallel(features(4)[rank::2], CASES[rank::2]).mean().backward()
    optimiser.step()
torch.save(module.state_dict(), f"{folder}/{rank}.pt")
torch.distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is named for Linux")
def test_two_new_processes_load_a_state_and_train_as_one(tmp_path):
    module = Classifier()
    shaken(module.layer)
    torch.save(module.state_dict(), tmp_path / "start.pt")
    optimiser = torch.optim.SGD(module.parameters(), 0.5)
    for _ in range(2):
        optimiser.zero_grad()
        sum(module(features(4)[r::2], CASES[r::2]).mean() / 2 for r in (0, 1)).backward()
        optimiser.step()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, rank, tmp_path], cwd=Path(__file__).parent, env=environment
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    for rank in "01":
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), module.state_dict())


def test_queries_without_gradients_see_every_edit():
    layer = tb.nn.BeliefLayer(holmes(), learn=["rain"])
    with torch.inference_mode():
        layer()
    for table, name in zip(layer.state_dict().values(), ["rain", "sprinkler"], strict=False):
        table.numpy()[:] = np.log([0.25, 0.75])
        with torch.no_grad():
            assert_close(layer()[name], [0.25, 0.75], 1e-6)

"""Every query on a device, against enumeration. They run on a simulated card and on a real one."""

import math
from itertools import combinations

import numpy as np
import pytest
import torch
from oracles import (
    assert_close,
    enumerate_joint,
    enumerate_posterior,
    holmes,
    log_joint,
)

import torchbp as tb

CUDA = torch.device("cuda", 0)
# The last case is impossible.
CASES = torch.tensor([[-1, -1, 1, -1], [-1, 0, 1, 1], [0, -1, -1, 0], [1, -1, 0, -1]])
SOFT = torch.tensor([[0.2, 0.9], [0.5, 0.1], [1.0, 3.0], [0.3, 0.3]], dtype=torch.float64)
ENGINES = [tb.CliqueTreeBP, tb.VariableElimination, tb.PolytreeBP, tb.LoopyBP]


def moved(model, device, keys=None):
    model = model.with_tables({})
    for key in model.tables if keys is None else keys:
        model.tables[key] = model.tables[key].to(device)
    return model


def chain(length, states=2):
    """Every third variable never takes its first state."""
    random, net = np.random.default_rng(length), tb.BayesianNetwork()
    for index in range(length):
        table = random.uniform(0.1, 1, [states] * (1 + bool(index)))
        table[..., 0] *= index % 3 != 1
        net.add(f"v{index}", states, table, parents=[f"v{index - 1}"][:index], normalize=True)
    return net


def check(found, expected, tolerance=1e-5):
    assert found.device == CUDA
    assert_close(found.detach().cpu(), expected, tolerance)


def check_marginals(posterior, model, indices, **soft):
    logs, total = enumerate_posterior(model, indices, **soft)
    check(posterior.flat, logs.exp())
    check(posterior.log_evidence, total)


def check_every_query(engine_type, tables, evidence, **options):
    net = holmes()
    engine = engine_type(moved(net, tables), device="cuda", **options)
    indices, given = CASES.to(evidence), {"likelihoods": {"rain": SOFT.to(evidence)}}
    soft = {"log_likelihoods": {"rain": SOFT.log()}}
    logs, total = enumerate_posterior(net, CASES, ["watson", "rain"], **soft)

    check_marginals(engine.marginals(indices, **given), net, CASES, **soft)
    check(engine.marginals(indices, ["watson", "rain"], log=True, **given).flat, logs)
    check(engine.log_prob(indices, **given), total)
    scope = ["watson", "rain"]
    check(engine.joint(scope, indices, **given), enumerate_joint(net, CASES, scope, **soft))

    joint = log_joint(net, CASES, **soft)
    best = engine.mpe(indices, **given)
    check(best.log_prob, joint.flatten(1).amax(1))
    check(best.possible, [1, 1, 1, 0])
    assert best.indices.device == CUDA
    assert_close(joint[range(3), *best.indices[:3].cpu().T], joint.flatten(1).amax(1)[:3], 1e-9)
    assert best.to_frame("pandas")["rain"].tolist()[:3] == best["rain"][:3]

    if engine_type is not tb.VariableElimination:
        calibration = engine.calibrate(indices, **given)
        for cluster, belief in zip(calibration.graph.clusters, calibration.beliefs, strict=True):
            check(belief, enumerate_joint(net, CASES, cluster, **soft))
        edge = calibration.schedule[0]
        check(calibration.send(*edge).messages[edge][:3], calibration.messages[edge][:3].cpu())
    if engine_type is tb.LoopyBP:
        for start in calibration, dict(calibration.messages):
            warm = engine.marginals(indices, messages=start, **given)
            check_marginals(warm, net, CASES, **soft)
            assert warm.converged.device == warm.iterations.device == CUDA
        return

    by_rain = joint.flatten(2).logsumexp(2)
    check(engine.marginal_map(["rain"], indices, **given).log_prob, by_rain.amax(1))
    samples = engine.sample(2000, indices, torch.Generator().manual_seed(0), **given)
    check(samples[:, :3, 0].double().mean(0), by_rain.softmax(1)[:3, 1], 0.05)
    check(samples[:, 3], -torch.ones(2000, 4))


def check_gradients(engine_type, tables, evidence, **options):
    """Of a table and of likelihoods, each of which gets its gradient where it lies."""

    def loss(marginals, total):
        return (marginals[:, 1] + total).sum()

    def leaves(table_device, soft_device):
        table = torch.tensor([[0.7, 0.3], [0.2, 0.8]], dtype=torch.float64)
        net = moved(holmes(), table_device)
        net.tables["watson"] = table = table.to(table_device).requires_grad_()
        return net, table, SOFT[:3].log().to(soft_device).requires_grad_()

    net, *sources = leaves("cpu", "cpu")
    net.tables["holmes"] = positive = net.tables["holmes"] * 0.8 + 0.1
    weights = log_joint(net, torch.full((3, 4), -1), {"rain": sources[1]}).exp()
    weights = weights * (log_joint(net, CASES[:3]).detach() > -math.inf)
    totals = weights.flatten(1).sum(1)
    by_rain = weights.flatten(2).sum(2) / totals[:, None]
    expected = torch.autograd.grad(loss(by_rain, totals.log()), sources)

    net, *sources = leaves(tables, evidence)
    net.tables["holmes"] = positive.to(tables)
    engine = engine_type(net, device="cuda", **options)
    posterior = engine.marginals(CASES[:3].to(evidence), log_likelihoods={"rain": sources[1]})
    found = torch.autograd.grad(loss(posterior.flat, posterior.log_evidence), sources)
    for gradient, source, right in zip(found, sources, expected, strict=True):
        assert gradient.device == source.device
        assert_close(gradient.cpu(), right, 1e-5)


def check_layer(tables, evidence, **options):
    on_host = tb.nn.BeliefLayer(holmes(), backend="einsum", dtype=torch.float64)
    layer = tb.nn.BeliefLayer(moved(holmes(), tables), **options).to("cuda")
    indices = CASES[:3].to(evidence)
    check_marginals(layer(indices), holmes(), CASES[:3])
    layer.log_prob(indices).sum().backward()
    on_host.log_prob(CASES[:3]).sum().backward()
    check(layer.logits.grad, on_host.logits.grad)
    check(layer.table("rain"), [0.8, 0.2])
    layer.load_state_dict(on_host.state_dict())
    check(layer.mpe(indices).log_prob, log_joint(holmes(), CASES[:3]).flatten(1).amax(1))
    assert_close(layer.to_model().tables["rain"].cpu(), [0.8, 0.2], 1e-6)


def check_fit(tables, evidence, **options):
    """One update of a root's table is the mean of its posteriors."""
    net, cases = holmes(), torch.cat([CASES[:3], torch.tensor([[1, 0, 1, 1]])])
    fitted = tb.fit(
        moved(net, tables), cases.to(evidence), max_iter=1, tol=0, device="cuda", **options
    )
    logs, total = enumerate_posterior(net, cases, ["rain"])
    assert_close(fitted.model.tables["rain"].cpu(), logs.exp().mean(0), 1e-9)
    assert fitted.log_likelihoods == pytest.approx([total.sum().item()])


def check_forms_of_evidence(**options):
    import pandas as pd

    net = holmes()
    engine = tb.CliqueTreeBP(moved(net, "cuda", ["holmes"]), device="cuda", **options)
    frame = pd.DataFrame({"holmes": ["wet", None, "dry"], "rain": [None, "no", "no"]})
    indices = torch.tensor([[-1, -1, 1, -1], [0, -1, -1, -1], [0, -1, 0, -1]])
    check_marginals(posterior := engine.marginals(frame), net, indices)
    assert posterior.to_frame("pandas")["rain=no"].tolist()[1:] == [1, 1]

    mixed = {"rain": indices[:, 0].cuda(), "sprinkler": indices[:, 1], "holmes": frame["holmes"]}
    indices[:, 3] = 1
    check_marginals(engine.marginals(mixed | {"watson": "wet"}), net, indices)

    stand_ins = {"rain": torch.tensor([0.5, 0.5]), "sprinkler": SOFT[:3]}
    soft = {"holmes": torch.tensor([-1.0, 0.0]), "rain": SOFT[1:].log()}
    posterior = engine.marginals(
        {"watson": "wet"},
        tables={"rain": stand_ins["rain"], "sprinkler": stand_ins["sprinkler"].cuda()},
        log_likelihoods={"holmes": soft["holmes"], "rain": soft["rain"].cuda()},
    )
    indices[:, :3] = -1
    check_marginals(posterior, net, indices, tables=stand_ins, log_likelihoods=soft)

    check(engine.marginals({"holmes": "wet"})["rain"], [0.072 / 0.272, 0.2 / 0.272])
    check(engine.marginals(CASES[:0].cuda()).flat, torch.empty(0, 8))
    check(engine.sample(3, {"rain": "yes"})[:, 2:], torch.ones(3, 2))
    with pytest.raises(tb.ImpossibleEvidenceError, match="rain=yes"):
        engine.marginals(CASES[3].cuda())
    with pytest.raises(tb.EvidenceError, match="Case 1: the index 2 is out of range for watson"):
        engine.marginals(torch.tensor([[0, 0, 0, 0], [0, 0, 0, 2]]).cuda())
    with pytest.raises(tb.EvidenceError, match=r'Case 1: likelihoods\["rain"\] holds -1'):
        engine.marginals(
            likelihoods={"holmes": SOFT.cuda(), "rain": SOFT.where(SOFT != 0.5, -1).cuda()}
        )

    on_host = tb.CliqueTreeBP(moved(net, "cuda"), device="cpu", backend="einsum")
    assert on_host.marginals(CASES.cuda(), likelihoods={"rain": SOFT.cuda()}).flat.is_cpu


def check_slices(evidence, **options):
    """All six variables are neighbours, and the memory limit is too low for their clique."""
    field, random = tb.MarkovNetwork(dict.fromkeys("abcdef", 3)), np.random.default_rng(0)
    field.add_factors(list(combinations(field.variables, 2)), random.uniform(0.5, 1, (15, 3, 3)))
    indices = torch.tensor([[-1, 2, -1, -1, -1, -1], [-1, -1, -1, -1, -1, -1]])
    whole = tb.CliqueTreeBP(field, device="cuda", **options).explain(1, indices, [])
    engine = tb.CliqueTreeBP(field, device="cuda", memory_limit=whole.peak_bytes * 0.7, **options)
    soft = {"a": SOFT.flatten()[:6].view(2, 3)}
    found = engine.log_evidence(indices.to(evidence), log_likelihoods={"a": soft["a"].to(evidence)})
    check(found, enumerate_posterior(field, indices, log_likelihoods=soft)[1])


def check_underflow(engine_type, **options):
    """Two factors make a state far less likely than float64 can hold, and the evidence picks it."""
    field = tb.MarkovNetwork({"a": 2, "b": 2})
    field.add_factor(["a"], log_table=torch.tensor([0.0, -900.0]).double())
    field.add_factor(["a", "b"], log_table=torch.tensor([[0.0, -1.0], [-900, -901]]).double())
    indices = torch.tensor([[1, -1], [-1, -1], [0, 1]])
    posterior = engine_type(field, device="cuda", **options).marginals(indices.cuda())
    check_marginals(posterior, field, indices)


def check_repeated_calls(engine_type, tables, **options):
    """Each result is looked at only after all the later calls."""
    net, answers = moved(chain(3), tables), []
    engine = engine_type(net, device="cuda", **options)
    for call in range(6):
        net.tables["v0"].data[0] += 0.25
        indices = torch.tensor([[-1, -1, call % 2], [call % 2, 1, -1]])
        soft = {"v2": SOFT.roll(call, 0)[:2].float()}
        with torch.inference_mode(call == 3):
            posterior = engine.marginals(indices, log_likelihoods=soft)
        answers.append((posterior, moved(net, "cpu"), indices, soft))
    for posterior, model, indices, soft in answers:
        check_marginals(posterior, model, indices, log_likelihoods=soft)


def check_repeated_choices(**options):
    engine = tb.CliqueTreeBP(holmes(), device="cuda", **options)
    on_host = tb.CliqueTreeBP(holmes(), backend="einsum")
    for call in range(5):
        indices = CASES[:3].roll(call, 0)
        check(engine.mpe(indices).log_prob, log_joint(holmes(), indices).flatten(1).amax(1))
        found, expected = (
            each.sample(9, generator=torch.Generator().manual_seed(call))
            for each in (engine, on_host)
        )
        check(found, expected)

"""Answers against enumeration, worked examples and the reference data."""

import json
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import (
    TOLERANCE,
    assert_close,
    enumerate_posterior,
    grid,
    holmes,
    large,
    models,
    random_bayesian,
    random_indices,
    random_table,
    randoms,
)

import torchbp as tb

LARGE = [
    "insurance",
    "pathfinder",
    "andes",
    "pigs",
    "water",
    "munin2",
    "diabetes",
    "barley",
    "link",
    "munin1",
]
NETWORKS = ["asia", "child", "alarm", "hepar2", *map(large, LARGE)]
batch_lengths = st.sampled_from([1, 3, 17, 70])


def some(random, items):
    items = list(items)
    return [
        items[index] for index in random.permutation(len(items))[: random.integers(len(items) + 1)]
    ]


@pytest.mark.parametrize(
    ("evidence", "probability", "wet_or_yes"),
    [
        ({"holmes": "wet"}, 0.272, [0.735294, 0.338235, 1, 0.78823529]),
        ({"holmes": "wet", "watson": "wet"}, 0.2144, [0.932836, 0.160448, 1, 1]),
    ],
)
def test_holmes_and_watson(backend, dtype, evidence, probability, wet_or_yes):
    posterior = tb.CliqueTreeBP(holmes(), backend=backend, dtype=dtype).marginals(evidence)
    assert posterior.flat.dtype == posterior.log_evidence.dtype == dtype
    assert_close(posterior.flat[1::2], wet_or_yes, 1e-6)
    assert_close(posterior.log_evidence.exp(), probability, 1e-6)
    assert posterior["holmes"].tolist() == [0, 1]


@settings(max_examples=150)
@given(models(spreads=(1, 10, 100)), randoms, batch_lengths, st.booleans())
def test_marginals_match_enumeration(backend, dtype, model, random, cases, log):
    indices = random_indices(random, model, cases)
    variables = some(random, model.variables) if random.random() < 0.5 else None
    engine = tb.CliqueTreeBP(model, backend=backend, dtype=dtype)
    logs, total = enumerate_posterior(model, indices, variables)
    posterior = engine.marginals(indices, variables, log)
    assert_close(posterior.flat, logs if log else logs.exp(), TOLERANCE[dtype])
    assert_close(posterior.log_evidence, total, TOLERANCE[dtype])
    assert_close(engine.log_evidence(indices), total, TOLERANCE[dtype])
    assert torch.equal(posterior.possible, total > -np.inf)
    assert (posterior.flat[logs == -np.inf] == (-np.inf if log else 0)).all()


@settings(max_examples=150)
@given(models(), randoms, batch_lengths, st.booleans(), st.sampled_from([1, 8, 300]))
def test_soft_evidence_and_stand_ins_match_enumeration(
    backend, dtype, model, random, cases, log, spread
):
    def draw(shape, as_logs):
        shape = [cases, *shape] if random.random() < 0.6 else list(shape)
        logs = torch.as_tensor((spread if as_logs else min(spread, 8)) * random.normal(size=shape))
        logs = logs.masked_fill(torch.as_tensor(random.random(shape) < 0.1), -np.inf)
        return (logs if as_logs else logs.exp()).to(dtype)

    indices = random_indices(random, model, cases, observed=0.1)
    weights = {v: draw([len(model.states[v])], False) for v in some(random, model.variables)}
    logs = {v: draw([len(model.states[v])], True) for v in some(random, model.variables)}
    keys = some(random, model.tables) if random.random() < 0.5 else []
    tables = {key: draw(model.tables[key].shape, model.factors[key].log) for key in keys}
    soft = {v: weights[v].double().log() for v in weights}
    soft |= {v: logs[v].double() + soft.get(v, 0) for v in logs}
    variables = some(random, model.variables)
    expected, total = enumerate_posterior(
        model, indices, variables, log_likelihoods=soft, tables=tables
    )
    partition = enumerate_posterior(model, torch.full_like(indices, -1), tables=tables)[1]

    engine = tb.CliqueTreeBP(model, backend=backend, dtype=dtype)
    keywords = {"likelihoods": weights, "log_likelihoods": logs, "tables": tables}
    posterior = engine.marginals(indices, variables, log, **keywords)
    assert_close(posterior.flat, expected if log else expected.exp(), TOLERANCE[dtype])
    assert_close(posterior.log_evidence, total, TOLERANCE[dtype])
    normalised = torch.where(total > -np.inf, total - partition, -np.inf)
    assert_close(engine.log_prob(indices, **keywords), normalised, TOLERANCE[dtype])


@settings(max_examples=40)
@given(models(), randoms)
def test_any_elimination_order_gives_the_same_answer(backend, model, random):
    indices, order = random_indices(random, model, 5), random.permutation(model.variables).tolist()
    engine = tb.CliqueTreeBP(model, order, backend=backend, dtype=torch.float64)
    assert_close(engine.marginals(indices).flat, enumerate_posterior(model, indices)[0].exp(), 1e-9)


@pytest.mark.parametrize("zeros", [0.0, 0.6])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.large
def test_large_tables_match_enumeration(backend, dtype, seed, zeros):
    """These are annealed, and their contractions are tiled and have long sums."""
    random = np.random.default_rng(seed)
    field = tb.MarkovNetwork(dict(zip("abcdef", [11, 2, 9, 7, 13, 5], strict=True)))
    for scope in ["abcde", "fec", "fab", "df", "cafe"]:
        shape = [len(field.states[name]) for name in scope]
        field.add_factor(list(scope), random_table(random, shape, zeros))
    indices = random_indices(random, field, 19)
    posterior = tb.CliqueTreeBP(field, backend=backend, dtype=dtype).marginals(indices)
    logs, total = enumerate_posterior(field, indices)
    assert_close(posterior.flat, logs.exp(), TOLERANCE[dtype])
    assert_close(posterior.log_evidence, total, TOLERANCE[dtype])


@pytest.mark.large
def test_one_engine_answers_many_different_queries(backend):
    random = np.random.default_rng(0)
    net = random_bayesian(random, 8, zeros=0.1)
    engine = tb.CliqueTreeBP(net, backend=backend, dtype=torch.float64)
    for _ in range(80):
        indices = random_indices(random, net, int(random.choice([1, 4, 40])))
        columns = {name: indices[:, net.position(name)] for name in some(random, net.variables)}
        for name in set(net.variables) - set(columns):
            indices[:, net.position(name)] = -1
        variables = some(random, net.variables)
        logs, total = enumerate_posterior(net, indices, variables)
        posterior = engine.marginals(columns or indices, variables)
        assert list(posterior) == variables
        assert_close(posterior.flat, logs.exp(), 1e-9)
        assert_close(posterior.log_evidence, total, 1e-9)


def test_grid_matches_a_transfer_matrix(backend, dtype):
    side = 8
    field = grid(side)
    bits = (np.arange(2**side)[:, None] >> np.arange(side)) & 1
    tables = {factor.scope: factor.table.numpy() for factor in field.factors.values()}
    weights = np.ones(2**side)
    for row in range(side):
        for column in range(side * (row > 0)):
            table = tables[f"{row - 1},{column}", f"{row},{column}"]
            step = table[bits[:, None, column], bits[None, :, column]]
            transfer = step if column == 0 else transfer * step  # noqa: F821
        weights = weights @ transfer if row else weights
        for left, right in pairwise(range(side)):
            weights = (
                weights * tables[f"{row},{left}", f"{row},{right}"][bits[:, left], bits[:, right]]
            )
    engine = tb.CliqueTreeBP(field, backend=backend, dtype=dtype)
    corner = f"{side - 1},0"
    posterior = engine.marginals({corner: [None, 0, 1]})
    totals = [weights.sum(), weights[bits[:, 0] == 0].sum(), weights[bits[:, 0] == 1].sum()]
    assert_close(posterior.log_evidence, np.log(totals), TOLERANCE[dtype])
    assert_close(posterior[corner][0], totals[1:] / totals[0], TOLERANCE[dtype])


@pytest.mark.parametrize("name", NETWORKS)
def test_reference_posteriors(reference_data, backend, name):
    net = tb.load(reference_data / "networks" / f"{name}.bif.gz")
    cases = json.loads((reference_data / "posteriors" / f"{name}.json").read_text())
    # Fewer than three would be answered in float64 whatever the dtype.
    cases = (cases * 2)[: max(3, len(cases))]
    flat = [np.concatenate([case["marginals"][v] for v in net.variables]) for case in cases]
    for dtype, tolerance in TOLERANCE.items():
        engine = tb.CliqueTreeBP(net, backend=backend, dtype=dtype)
        posterior = engine.marginals([case["evidence"] for case in cases])
        assert_close(posterior.flat, np.stack(flat), tolerance)
        assert_close(posterior.log_evidence, [case["log_evidence"] for case in cases], 1e-5)


@pytest.mark.parametrize("name", ["Grids_12", "Promedus_24", "CSP_12", "Segmentation_11"])
def test_uai_competition_answers(reference_data, name):
    path = reference_data / "uai2014" / f"{name}.uai"
    field = tb.load(path)
    posterior = tb.CliqueTreeBP(field).marginals(tb.load_evidence(f"{path}.evid", field))
    numbers = iter(path.with_suffix(".uai.MAR").read_text().split()[2:])
    expected = [float(next(numbers)) for count in numbers for _ in range(int(count))]
    assert_close(posterior.flat[0], expected, 1e-5)
    log10_total = float(path.with_suffix(".uai.PR").read_text().split()[-1])
    assert_close(posterior.log_evidence[0] / np.log(10), log10_total, 1e-5)

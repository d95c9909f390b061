"""Models to test on, and answers that owe nothing to the engines."""

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

import torchbp as tb

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-9}


def large(value):
    return pytest.param(value, marks=pytest.mark.large)


def holmes():
    net = tb.BayesianNetwork()
    net.add("rain", ["no", "yes"], [0.8, 0.2])
    net.add("sprinkler", ["no", "yes"], [0.9, 0.1])
    grass = [[[1, 0], [0.1, 0.9]], [[0, 1], [0, 1]]]
    net.add("holmes", ["dry", "wet"], grass, parents=["rain", "sprinkler"])
    net.add("watson", ["dry", "wet"], [[0.8, 0.2], [0, 1]], parents=["rain"])
    return net


def random_table(random, shape, zeros=0.0, spread=1.0):
    """Positive in each row's largest entry. `spread` stretches the orders of magnitude."""
    logs = spread * random.normal(size=shape)
    logs -= logs.max(-1, keepdims=True) if logs.ndim else logs
    return np.where((random.random(shape) < zeros) & (logs < 0), 0, np.exp(logs))


def random_bayesian(random, count, zeros=0.0, spread=1.0, most_states=3, most_parents=3):
    nodes, sizes = [], {}
    for name in [f"v{index}" for index in range(count)]:
        parents = random.permutation(list(sizes))[: random.integers(most_parents + 1)].tolist()
        sizes[name] = int(random.integers(1, most_states + 1))
        table = random_table(random, [sizes[v] for v in [*parents, name]], zeros, spread)
        nodes.append(tb.Node(name, sizes[name], table / table.sum(-1, keepdims=True), parents))
    return tb.BayesianNetwork.from_nodes([nodes[index] for index in random.permutation(count)])


def random_markov(random, count, zeros=0.0, spread=1.0, most_states=3):
    field = tb.MarkovNetwork({f"v{i}": random.integers(1, most_states + 1) for i in range(count)})
    for _ in range(random.integers(2 * count + 1)):
        scope = random.permutation(field.variables)[: random.integers(4)].tolist()
        table = random_table(random, [len(field.states[v]) for v in scope], zeros, spread)
        table = torch.as_tensor(table * random.uniform(0.1, 50))
        if random.random() < 0.3:
            field.add_factor(scope, log_table=table.log())
        else:
            field.add_factor(scope, table)
    return field


def random_polytree(random, count, zeros=0.0):
    """Each variable is joined to one earlier variable, by an arc that points either way."""
    parents = {f"v{index}": [] for index in range(count)}
    for index in range(1, count):
        parent, child = random.permutation([index, random.integers(index)])
        parents[f"v{child}"].append(f"v{parent}")
    sizes = {name: int(random.integers(1, 4)) for name in parents}
    tables = {v: random_table(random, [sizes[u] for u in [*parents[v], v]], zeros) for v in parents}
    return tb.BayesianNetwork.from_nodes(
        tb.Node(name, sizes[name], tables[name], parents[name], normalize=True) for name in parents
    )


def grid(side, states=2, seed=0):
    random = np.random.default_rng(seed)
    field = tb.MarkovNetwork({f"{r},{c}": states for r in range(side) for c in range(side)})
    edges = [(f"{r},{c}", f"{r},{c + 1}") for r in range(side) for c in range(side - 1)]
    edges += [(f"{r},{c}", f"{r + 1},{c}") for r in range(side - 1) for c in range(side)]
    field.add_factors(edges, random.uniform(0.5, 1.5, (len(edges), states, states)))
    return field


randoms = st.integers(0, 2**32).map(np.random.default_rng)


@st.composite
def models(draw, spreads=(1.0,)):
    build = draw(st.sampled_from([random_bayesian, random_markov]))
    zeros, spread = draw(st.sampled_from([0.0, 0.3, 0.8])), draw(st.sampled_from(spreads))
    return build(draw(randoms), draw(st.integers(1, 7)), zeros, spread)


def random_indices(random, model, cases, observed=0.3):
    """Uniform over the states, so that many cases are impossible; some columns stay empty."""
    sizes = [len(labels) for labels in model.states.values()]
    indices = random.integers(sizes, size=(cases, len(sizes)))
    hidden = (random.random(indices.shape) > observed) | (random.random(len(sizes)) < 0.3)
    return torch.from_numpy(np.where(hidden, -1, indices))


def log_joint(model, indices, log_likelihoods=None, tables=None):
    """`[cases, states of each variable...]`, by adding every table into one."""
    names = model.variables
    shape = [len(model.states[name]) for name in names]
    joint = torch.zeros(len(indices), *shape, dtype=torch.float64)

    def spread_out(logs, scope):
        logs = logs.double().reshape(-1, *[len(model.states[name]) for name in scope])
        order = sorted(range(len(scope)), key=lambda axis: names.index(scope[axis]))
        lengths = [
            length if name in scope else 1 for name, length in zip(names, shape, strict=True)
        ]
        return logs.permute(0, *[axis + 1 for axis in order]).reshape(-1, *lengths)

    for key, factor in model.factors.items():
        table = (tables or {}).get(key, factor.table).double()
        if factor.conditional and key not in (tables or {}):
            table = table / table.sum(-1, keepdim=True)
        joint = joint + spread_out(table if factor.log else table.log(), factor.scope)
    for name, length, column in zip(names, shape, indices.T, strict=True):
        allowed = (column[:, None] == torch.arange(length)) | (column[:, None] == -1)
        joint = joint + spread_out(allowed.double().log(), [name])
    for name, logs in (log_likelihoods or {}).items():
        joint = joint + spread_out(logs, [name])
    return joint


def enumerate_posterior(model, indices, variables=None, **soft):
    """The log marginals `[cases, all states]` and the log evidence `[cases]`."""
    joint = log_joint(model, indices, **soft)
    total = joint.flatten(1).logsumexp(1)
    columns = [joint.new_empty(len(joint), 0)]
    for name in model.variables if variables is None else variables:
        by_state = joint.movedim(1 + model.variables.index(name), 1)[..., None].flatten(2)
        columns.append(by_state.logsumexp(2) - total[:, None])
    return torch.cat(columns, 1), total


def enumerate_joint(model, indices, scope, **soft):
    """`[cases, states of each variable of the scope...]`"""
    joint = log_joint(model, indices, **soft)
    weights = joint.flatten(1).softmax(1).reshape(joint.shape)
    axes = [1 + model.variables.index(name) for name in scope]
    return torch.einsum(weights, list(range(weights.ndim)), [0, *axes])


def assert_close(found, expected, tolerance):
    """Within `tolerance` times max(1, |expected|), with NaN and -inf in the same places."""
    expected = torch.as_tensor(expected, dtype=torch.float64)
    assert found.shape == expected.shape
    scale = expected.detach().abs().nan_to_num(1, 1).clamp_min(1)
    torch.testing.assert_close(
        found.double().cpu() / scale, expected / scale, rtol=0, atol=tolerance, equal_nan=True
    )

"""EM beside pyAgrum, the cost of gradients, and an HMM beside hmmlearn."""

import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import torchbp as tb
from benchmarks.peers import pyagrum_network
from benchmarks.timing import agree, best_seconds, fastest
from benchmarks.workloads import draw_cases, networks, normalised

Figures = Iterator[tuple[str, float]]

_EM_CASES, _PEER_EM_CASES, _UPDATES, _PRIOR = 100_000, 500, 5, 1e-3
# Autograd keeps every intermediate table of every case, so einsum takes a batch in pieces.
_EINSUM_BYTES = 2**31
_SEQUENCES, _STEPS, _STATES, _SYMBOLS = 512, 200, 16, 32


def measure(folder: Path | None, device: torch.device, peers: bool) -> dict[str, float]:
    names = ["alarm", "hepar2", "andes"] if folder else ["small"]
    chosen = dict(networks(folder, names))
    figures = dict(em(names[0], chosen[names[0]], device, peers))
    for name, network in chosen.items():
        for cases in (256, 4096):
            figures.update(gradients(name, network, cases, device))
    return figures | dict(hmm(device, peers))


def _require(agrees: bool, what: str) -> None:
    if not agrees:
        raise SystemExit(f"The answers disagree: {what}.")


def em(name: str, network: tb.BayesianNetwork, device: torch.device, peers: bool) -> Figures:
    """A whole call of `fit`, planning included, for each update. 20% of cells are missing."""
    cases = draw_cases(network, _EM_CASES, observed=0.8)
    fit = partial(tb.fit, network, prior=_PRIOR, tol=0, **fastest(device))

    def one_update(**options: str) -> torch.Tensor:
        tables = fit(cases[:_PEER_EM_CASES], max_iter=1, **options).model.tables
        return torch.cat([table.flatten() for table in tables.values()]).cpu()

    expected = one_update()
    _require(agree(one_update(backend="einsum"), expected, 1e-9), "EM on einsum")
    rate = len(cases) * _UPDATES / best_seconds(lambda: fit(cases, max_iter=_UPDATES), device)
    yield f"EM cases per second, {name}", rate
    if peers and find_spec("pyagrum"):
        rates = []
        for threads in {1, torch.get_num_threads()}:
            tables, seconds = _pyagrum_update(network, cases[:_PEER_EM_CASES], threads)
            _require(agree(tables, expected, 1e-5), "EM in pyAgrum")
            rates.append(_PEER_EM_CASES / seconds)
        yield f"EM cases per second, {name}, pyAgrum", max(rates)
        yield f"times pyAgrum's EM, {name}", rate / max(rates)


def _pyagrum_update(
    network: tb.BayesianNetwork, cases: torch.Tensor, threads: int
) -> tuple[np.ndarray, float]:
    """All the tables after one update, and the seconds that an update takes."""
    import pandas
    import pyagrum

    start = pyagrum_network(
        [
            (list(map(network.position, network.parents[name])), normalised(network, name))
            for name in network.variables
        ]
    )
    names = [f"v{variable}" for variable in range(cases.shape[1])]
    frame = pandas.DataFrame(cases.numpy().astype(str), columns=names)

    def learn(updates: int) -> tuple[pyagrum.BayesNet, float]:
        learner = pyagrum.BNLearner(frame, start, ["-1"])
        learner.setNumberOfThreads(threads)
        learner.useSmoothingPrior(_PRIOR)
        learner.useEMWithDiffCriterion(1e-12, 0.0)
        learner.EMsetMaxIter(updates)
        began = time.perf_counter()
        fitted = learner.learnParameters(start, False)
        return fitted, time.perf_counter() - began

    # The difference leaves out its start-up and its last pass for the likelihood.
    (fitted, one), (_, three) = learn(1), learn(3)
    tables = [fitted.cpt(v).reorganize(list(start.cpt(v).names)).toarray().ravel() for v in names]
    return np.concatenate(tables), (three - one) / 2


def gradients(name: str, network: tb.BayesianNetwork, count: int, device: torch.device) -> Figures:
    """Forward and backward of a loss on all marginals, with every table learned."""
    cases = draw_cases(network, count).to(device)
    layer = tb.nn.BeliefLayer(network, **fastest(device))
    reference = tb.nn.BeliefLayer(network, device=device, backend="einsum")
    engine = tb.CliqueTreeBP(network, **fastest(device))
    states = sum(map(len, network.states.values()))
    weights = torch.randn(states, generator=torch.Generator().manual_seed(0)).to(device)
    piece = max(1, _EINSUM_BYTES // (16 * engine.explain().multiply_adds))

    def gradient(layer: tb.nn.BeliefLayer, piece: int) -> torch.Tensor:
        layer.zero_grad()
        for some in cases.split(piece):
            (layer(some).flat @ weights).sum().backward()
        return layer.logits.grad

    expected = gradient(reference, piece).cpu()
    tolerance = 1e-4 * float(expected.abs().max())
    _require(agree(gradient(layer, count), expected, tolerance), f"gradients on {name}")
    plain = best_seconds(lambda: engine.marginals(cases), device, repeats=10)
    fused = best_seconds(lambda: gradient(layer, count), device, repeats=10)
    einsum = best_seconds(lambda: gradient(reference, piece), device, repeats=1)
    yield f"times as long with gradients as without, {name}, {count} cases", fused / plain
    yield f"times as fast as einsum with gradients, {name}, {count} cases", einsum / fused


def hmm(device: torch.device, peers: bool) -> Figures:
    """The posterior of every hidden state, in an unrolled network with tied tables."""
    random = np.random.default_rng(0)
    first = random.dirichlet(np.ones(_STATES))
    step = torch.from_numpy(random.dirichlet(np.ones(_STATES), _STATES))
    emission = torch.from_numpy(random.dirichlet(np.ones(_SYMBOLS), _STATES))
    symbols = random.integers(_SYMBOLS, size=(_SEQUENCES, _STEPS))

    network, hidden = tb.BayesianNetwork(), [f"h{t}" for t in range(_STEPS)]
    for t, name in enumerate(hidden):
        network.add(name, _STATES, step if t else first, hidden[t - 1 : t])
        network.add(f"o{t}", _SYMBOLS, emission, [name])
    cases = torch.full((_SEQUENCES, 2 * _STEPS), -1, device=device)
    cases[:, 1::2] = torch.from_numpy(symbols)
    engine = tb.CliqueTreeBP(network, **fastest(device))
    reference = tb.CliqueTreeBP(network, backend="einsum", dtype=torch.float64)

    def posteriors() -> torch.Tensor:
        return engine.marginals(cases, hidden).flat

    expected = reference.marginals(cases[:8].cpu(), hidden).flat
    _require(agree(posteriors(), expected, 1e-5), "the HMM on einsum")
    rate = symbols.size / best_seconds(posteriors, device, repeats=10)
    yield "HMM steps per second", rate
    if peers and find_spec("hmmlearn"):
        from hmmlearn.hmm import CategoricalHMM

        for implementation in ("log", "scaling"):  # The first is its default.
            peer = CategoricalHMM(_STATES, n_features=_SYMBOLS, implementation=implementation)
            peer.startprob_, peer.transmat_ = first, step.numpy()
            peer.emissionprob_ = emission.numpy()
            call = partial(peer.predict_proba, symbols.reshape(-1, 1), [_STEPS] * _SEQUENCES)
            _require(agree(call().reshape(_SEQUENCES, -1), expected, 1e-5), "the HMM in hmmlearn")
            peer_rate = symbols.size / best_seconds(call, torch.device("cpu"))
            yield f"HMM steps per second, hmmlearn ({implementation})", peer_rate
            yield f"times hmmlearn's predict_proba ({implementation})", rate / peer_rate

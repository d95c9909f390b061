"""Loopy BP on grids beside PGMax: the Bethe graph, 30 parallel sweeps and a damping of 0.5."""

import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import torchbp as tb
from benchmarks.timing import agree, backends_on, best_seconds

# The side, the states and the cases.
GRIDS = [(32, 2, 256), (32, 16, 64), (128, 2, 1)]
_SWEEPS, _DAMPING = 30, 0.5
# PGMax damps logs, and in one direction alone, so the two agree only as far as both have converged.
_TOLERANCE = 5e-3


def _edges(side: int) -> np.ndarray:
    cells = np.arange(side * side).reshape(side, side)
    pairs = [(cells[:, :-1], cells[:, 1:]), (cells[:-1], cells[1:])]
    return np.concatenate([np.stack(pair, -1).reshape(-1, 2) for pair in pairs])


def _engine(side: int, tables: np.ndarray, **options: Any) -> tb.LoopyBP:
    names = list(map(str, range(side * side)))
    field = tb.MarkovNetwork(dict.fromkeys(names, tables.shape[-1]))
    field.add_factors([(names[a], names[b]) for a, b in _edges(side).tolist()], log_tables=tables)
    return tb.LoopyBP(field, "bethe", "parallel", _DAMPING, _SWEEPS, tol=0, **options)


def measure(device: torch.device, peers: bool) -> Iterator[tuple[str, float]]:
    random = np.random.default_rng(0)
    for side, states, cases in GRIDS:
        tables = 0.5 * random.standard_normal((len(_edges(side)), states, states), np.float32)
        unary = random.standard_normal((cases, side * side, states), np.float32)
        logs = torch.from_numpy(unary).flatten(1).to(device)
        grid, ours = f"{side}x{side}, {states} states, {cases} cases", 0.0
        expected = None
        for backend in reversed(backends_on(device)):
            engine = _engine(side, tables, backend=backend, device=device)
            count = min(cases, 8) if backend == "einsum" and device.type == "cpu" else cases
            call = lambda e=engine, given=logs[:count]: e.marginals(log_likelihoods=given).flat  # noqa: E731
            expected = call().cpu() if expected is None else expected
            if not agree(call(), expected, 1e-5):
                raise SystemExit(f"The backends disagree on the grid of {grid}.")
            rate = count / best_seconds(call, device, repeats=5)
            yield f"cases a second with {backend}, {grid}", rate
            ours = max(ours, rate)
        if peers and find_spec("pgmax") and expected is not None:
            rates = []
            for call in _pgmax(side, tables, unary):
                if not agree(np.array(call()).reshape(cases, -1), expected, _TOLERANCE):
                    raise SystemExit(f"PGMax disagrees on the grid of {grid}.")
                rates.append(cases / best_seconds(call, torch.device("cpu"), repeats=2))
            yield f"cases a second with PGMax, {grid}", max(rates)
            yield f"times PGMax, {grid}", ours / max(rates)
    yield "seconds to build and plan a 512x512 grid", _seconds_to_plan(512)


def _seconds_to_plan(side: int) -> float:
    tables = np.random.default_rng(0).standard_normal((len(_edges(side)), 2, 2))
    start = time.perf_counter()
    _engine(side, tables).explain()
    return time.perf_counter() - start


def _pgmax(side: int, tables: np.ndarray, unary: np.ndarray) -> Iterator[Callable[[], Any]]:
    import jax
    import jax.extend.backend

    # PGMax looks for this where older releases of JAX had it.
    jax.lib.xla_bridge = SimpleNamespace(get_backend=jax.extend.backend.get_backend)
    from pgmax import fgraph, fgroup, infer, vgroup

    variables = vgroup.NDVarArray(num_states=tables.shape[-1], shape=(side * side,))
    graph = fgraph.FactorGraph(variable_groups=variables)
    pairs = [[variables[a], variables[b]] for a, b in _edges(side).tolist()]
    graph.add_factors(fgroup.PairwiseFactorGroup(pairs, log_potential_matrix=tables))
    bp = infer.build_inferer(graph.bp_state, backend="bp")

    def one_case(evidence: Any) -> Any:
        arrays = bp.init(evidence_updates={variables: evidence})
        arrays = bp.run(arrays, num_iters=_SWEEPS, damping=_DAMPING, temperature=1.0)
        return infer.get_marginals(bp.get_beliefs(arrays))[variables]

    batch = jax.numpy.asarray(unary)
    for batched in (jax.vmap(one_case), lambda cases: jax.lax.map(one_case, cases)):
        yield lambda compiled=jax.jit(batched): compiled(batch).block_until_ready()  # noqa: B008

"""The networks that have targets, and generated ones of their sizes."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import torchbp as tb
from benchmarks import workloads


class Size(NamedTuple):
    variables: int
    states: int  # Of all the variables together.
    arcs: int
    reach: int  # How far back a parent may be. It is set to give about the real network's work.


# The first is the main network, on which every task is timed before the others' turn.
SIZES = {
    "alarm": Size(37, 105, 46, 7),
    "asia": Size(8, 16, 8, 4),
    "child": Size(20, 60, 25, 3),
    "hepar2": Size(70, 162, 123, 7),
}
_GENERATED = "-sized"


def names(folder: Path | None, only: Sequence[str]) -> list[str]:
    """Those that have targets come first."""
    available = [name + _GENERATED for name in SIZES]
    if folder is not None:
        found = {path.name.split(".")[0] for path in folder.glob("*.bif*")}
        available = [name for name in SIZES if name in found] + sorted(found - set(SIZES))
    if not available or not set(only) <= set(available):
        raise SystemExit(f"The networks to choose from are: {', '.join(available) or 'none'}.")
    return list(only or available)


def namesake(name: str) -> str:
    return name.removesuffix(_GENERATED)


@cache
def load(folder: Path | None, name: str) -> tb.BayesianNetwork:
    if folder is None:
        return generate(SIZES[namesake(name)])
    return next(workloads.networks(folder, [name]))[1]


def generate(size: Size) -> tb.BayesianNetwork:
    count, random = size.variables, np.random.default_rng(size.variables)
    sizes = 2 + random.multinomial(size.states - 2 * count, np.full(count, 1 / count))
    pairs = [(p, child) for child in range(count) for p in range(max(0, child - size.reach), child)]
    # One parent for each variable keeps the network in one piece.
    arcs = {(int(random.integers(max(0, c - size.reach), c)), c) for c in range(1, count)}
    others = [pair for pair in pairs if pair not in arcs]
    arcs |= {others[i] for i in random.permutation(len(others))[: size.arcs - len(arcs)]}
    network = tb.BayesianNetwork()
    for variable, states in enumerate(sizes.tolist()):
        parents = sorted(parent for parent, child in arcs if child == variable)
        table = random.dirichlet(np.ones(states), sizes[parents].tolist())
        network.add(f"v{variable}", states, table, [f"v{parent}" for parent in parents])
    return network

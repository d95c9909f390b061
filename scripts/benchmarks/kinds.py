"""Generated networks of kinds that the shared ones do not cover."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import torchbp as tb

# From a variable's number, the candidates for its parents.
Candidates = Callable[[int], range]


class Kind(NamedTuple):
    variables: int
    states: int
    parents: int
    candidates: Candidates
    zeros: float = 0.0  # The share of each table's entries.


def _previous(count: int) -> Candidates:
    return lambda variable: range(max(variable - count, 0), variable)


KINDS = {
    "small": Kind(24, 3, 2, _previous(4)),
    "wide": Kind(300, 2, 2, lambda variable: range(8 if variable >= 8 else 0)),
    "deep": Kind(1000, 3, 2, _previous(2)),
    "many-states": Kind(100, 20, 2, _previous(2)),
    "nearly-deterministic": Kind(300, 4, 3, _previous(6), zeros=0.7),
    "huge": Kind(10_000, 2, 1, lambda variable: range(variable)),
}


def generate(kind: Kind, variables: int, seed: int) -> tb.BayesianNetwork:
    random, network = np.random.default_rng(seed), tb.BayesianNetwork()
    labels = [f"s{state}" for state in range(kind.states)]
    for variable in range(variables):
        candidates = kind.candidates(variable)
        chosen = random.choice(len(candidates), min(kind.parents, len(candidates)), replace=False)
        table = random.dirichlet(np.ones(kind.states), [kind.states] * len(chosen))
        table *= (random.random(table.shape) >= kind.zeros) | (
            table == table.max(-1, keepdims=True)
        )
        parents = [f"v{candidates[index]}" for index in chosen]
        network.add(f"v{variable}", labels, table / table.sum(-1, keepdims=True), parents)
    return network

"""The shape and price of a plan."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

from torchbp.graphs.elimination import Scope
from torchbp.plan.steps import Contract, Operand, Plan

_DEAREST_PRODUCTS = 500


@dataclass(frozen=True, slots=True)
class Cost:
    cliques: int | None  # None where planning stopped at a clique that no machine can hold.
    width: int  # One less than the most variables in a clique.
    largest_clique: Scope  # By entries.
    largest_entries: int
    multiply_adds: int  # For one case, structural zeros included.
    dearest: tuple[tuple[Scope, int], ...]  # The largest products' variables and terms.


class Savings(NamedTuple):
    """What cutting out each of some variables would save of a plan's dearest products."""

    variables: list[int]
    shares: np.ndarray  # [products]: of the plan's work
    saved: np.ndarray  # [products, variables]: the share of each product that a cut saves


def savings(
    cost: Cost, sizes: Sequence[int], allowed: Set[int], most: int | None = None
) -> Savings:
    """For the `most` variables in the most work."""
    weights: Counter[int] = Counter()
    for span, terms in cost.dearest:
        weights.update({variable: terms for variable in span if variable in allowed})
    variables = [variable for variable, _ in weights.most_common(most)]
    saved, column = np.zeros((len(cost.dearest), len(variables))), dict(zip(variables, count()))
    for row, (span, _) in enumerate(cost.dearest):
        for variable in column.keys() & span:
            saved[row, column[variable]] = 1 - 1 / sizes[variable]
    shares = np.array([terms for _, terms in cost.dearest], float)
    return Savings(variables, shares / max(shares.sum(), 1), saved)


def best_cuts(cost: Cost, sizes: Sequence[int], allowed: Set[int]) -> Iterator[int]:
    """Variables to cut, each saving the most work given the ones before."""
    variables, shares, saved = savings(cost, sizes, allowed)
    for _ in variables:
        yield variables[best := (shares @ saved).argmax()]
        shares, saved[:, best] = shares * (1 - saved[:, best]), 0


def cost_of(plan: Plan) -> Cost:
    """Each upward product spans a clique. One that lies within a neighbour is merged into it."""
    spans: dict[Operand, Scope] = {}
    # Neighbouring products with one span are one clique, known by the first of them.
    clique_of: dict[Operand, Operand] = {}
    merged: set[Operand] = set()
    multiply_adds = 0
    for step in plan.steps:
        if not isinstance(step, Contract):
            continue
        span = tuple(sorted({*step.left.scope, *step.right.scope}))
        multiply_adds += plan.size(span)
        if plan.total in spans:
            continue
        children = [child for child in (step.left, step.right) if child in spans]
        twin = next((child for child in children if spans[child] == span), None)
        spans[step.result], clique_of[step.result] = span, clique_of[twin] if twin else step.result
        for child in children:
            if child is not twin and child.scope == spans[child]:
                merged.add(clique_of[child])
            elif child is not twin and child.scope == span:
                merged.add(clique_of[step.result])
    sized = [(span, plan.size(span)) for span in spans.values()]
    dearest = tuple(heapq.nlargest(_DEAREST_PRODUCTS, sized, key=lambda pair: pair[1]))
    width = max(max(map(len, spans.values())) - 1, 0)
    cliques = len(set(clique_of.values()) - merged)
    return Cost(cliques, width, *dearest[0], multiply_adds, dearest)

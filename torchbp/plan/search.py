"""The search for a cheap contraction tree, with effort in proportion to the work at stake.

Effort is counted in operations and never by a clock, so that every run finds the same tree.
"""

from collections.abc import Sequence, Set
from itertools import cycle

from torchbp.graphs.clique_tree import clique_tree
from torchbp.graphs.elimination import Elimination, eliminate_in_order, search_orders
from torchbp.plan.leaves import Leaves
from torchbp.plan.tree import ContractionTree, contraction_tree

# Rough costs, in the time of one batched multiply-add.
_PER_CLIQUE_ENTRY = 8
_PER_GREEDY_ELIMINATION = 2_000_000
_PER_MOVE = 2_000
_PER_MASK_TERM = 10
_MOST_EFFORT = 80_000_000_000

_MOST_TRIALS = 24
_FEWEST_RESTARTS, _MOST_RESTARTS = 4, 32
# Once two restarts end this close to each other, further ones seldom do better.
_SAME_VALLEY = 1.03
_FEWEST_SWEEPS, _MOST_SWEEPS = 100, 2_000
_WARMTHS = (0.1, 0.3, 0.5, 1.0)
# Zeros can make a tree that is this many times dearer, counted densely, the cheaper one.
_MOST_DENSE_RATIO = 1.5
# Annealing gains a small factor, which is no use to a model this far beyond any memory.
_HOPELESS_ENTRIES = 2**46


def search_trees(
    leaves: Leaves, cases: int, order: Sequence[int] | None, last: Set[int]
) -> list[ContractionTree]:
    """A tree worth running `cases` times, and any rivals that structural zeros might favour.

    A given `order` is followed, but for putting the variables of `last` last.
    """
    scopes = [step.result.scope for step in leaves.steps]

    def tree_of(elimination: Elimination) -> ContractionTree:
        return contraction_tree(clique_tree(elimination, scopes), scopes, leaves.sizes)

    if order is not None:
        order = sorted(order, key=last.__contains__)
        return [tree_of(eliminate_in_order(scopes, leaves.sizes, order))]

    def effort(entries: int) -> int:
        return min(entries * _PER_CLIQUE_ENTRY * cases, _MOST_EFFORT)

    per_trial = _PER_GREEDY_ELIMINATION * len(scopes)

    def trials_for(entries: int) -> int:
        return min(effort(entries) // 4 // per_trial, _MOST_TRIALS)

    eliminations = search_orders(scopes, leaves.sizes, trials_for, last)
    entries = eliminations[0].entries
    all_sweeps = effort(entries) // (_PER_MOVE * len(scopes))
    sweeps = min(all_sweeps // _FEWEST_RESTARTS, _MOST_SWEEPS)
    if sweeps < _FEWEST_SWEEPS or entries > _HOPELESS_ENTRIES or last:
        return [tree_of(eliminations[0])]
    # A small tree has few valleys, and settles in a few restarts.
    restarts = min(all_sweeps // sweeps, _MOST_RESTARTS, max(entries // 10_000, _FEWEST_RESTARTS))

    # Imported here because it loads Numba, which small queries on other backends never need.
    from torchbp.plan.annealing import BATCHED, WANTED, anneal

    kinds = [
        BATCHED * s.result.batched + WANTED * (s.result in leaves.outputs) for s in leaves.steps
    ]
    starts = eliminations[: restarts // 2 + 1]
    # Trees that are equally cheap counted densely can differ much in what zeros leave of them.
    fewest = _FEWEST_RESTARTS * (2 if leaves.nonzero else 1)
    results: list[tuple[ContractionTree, float]] = []
    for seed, warmth, start in zip(range(restarts), cycle(_WARMTHS), cycle(starts)):
        results.append(anneal(tree_of(start), kinds, leaves.sizes, sweeps, warmth, seed))
        results.sort(key=lambda result: result[1])
        if len(results) >= fewest and results[1][1] <= _SAME_VALLEY * results[0][1]:
            break
    least = results[0][1]
    per_rival = least * _PER_MASK_TERM + per_trial
    affordable = int(effort(entries) / 2 / per_rival) if leaves.nonzero else 0
    return [tree for tree, cost in results[: 1 + affordable] if cost <= _MOST_DENSE_RATIO * least]

"""Cluster graphs over numbered variables: the Bethe graph, join graphs and clique trees."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from torchbp.graphs.elimination import CliqueTooLargeError, Scope, search_orders
from torchbp.graphs.ragged import Ragged

# A table or a message tries only this many of a bucket's latest clusters, so hubs cost linear time.
_CLUSTERS_TRIED = 32


@dataclass(frozen=True, eq=False)
class Clusters:
    """Message `2 * e` goes along edge `e` from its first cluster, and `2 * e + 1` comes back."""

    scopes: Ragged
    edges: np.ndarray  # [edges, 2], the smaller number first
    sepsets: Ragged
    homes: np.ndarray  # The cluster of each table.

    @property
    def senders(self) -> np.ndarray:
        return self.edges.ravel()

    @property
    def receivers(self) -> np.ndarray:
        return self.edges[:, ::-1].ravel()

    @cached_property
    def message_numbers(self) -> dict[tuple[int, int], int]:
        """By sender and receiver."""
        pairs = zip(self.senders.tolist(), self.receivers.tolist(), strict=True)
        return {pair: number for number, pair in enumerate(pairs)}


def bethe_graph(tables: Ragged, variables: int) -> Clusters:
    """A cluster for each table, and after them one for each variable."""
    scopes = Ragged.joined([tables, Ragged.singles(np.arange(variables))])
    edges = np.stack([tables.owners, len(tables) + tables.values], 1)
    return Clusters(scopes, edges, Ragged.singles(tables.values), np.arange(len(tables)))


def good_order(tables: Sequence[Scope], sizes: Sequence[int]) -> tuple[int, ...]:
    """An elimination order of all the variables. Raises `CliqueTooLargeError`."""
    scopes = [*tables, *zip(range(len(sizes)))]
    per_trial = 100 * max(len(scopes), 1)
    return search_orders(scopes, sizes, lambda entries: min(entries // per_trial, 12))[0].order


def bounded_order(tables: Sequence[Scope], sizes: Sequence[int]) -> Sequence[int]:
    """An order for a join graph. Where exact inference is out of reach, fewest tables go first."""
    try:
        return good_order(tables, sizes)
    except CliqueTooLargeError:
        uses = np.bincount(Ragged.of(tables).values, minlength=len(sizes))
        return np.argsort(uses, kind="stable").tolist()


def join_graph(
    tables: Sequence[Scope], sizes: Sequence[int], order: Sequence[int], most_entries: float
) -> Clusters:
    """Mini-bucket elimination: a clique with too many entries is split into a chain of clusters.

    A single table may still pass the bound. If nothing is split, the result is a clique tree.
    """
    turn = {variable: index for index, variable in enumerate(order)}
    graph = _Growing(len(tables))
    # Each item is a scope, and the table that has it or the cluster that sends it.
    buckets: list[list[tuple[Iterable[int], bool, int]]] = [[] for _ in range(len(order) + 1)]
    for index, table in enumerate(tables):
        buckets[min(map(turn.__getitem__, table), default=-1)].append((table, True, index))

    def entries(scope: Iterable[int]) -> int:
        return math.prod([sizes[variable] for variable in scope])

    for variable, bucket in zip(order, buckets, strict=False):
        parts = [graph.add({variable})]
        for items, is_table, source in sorted(bucket, key=lambda item: -entries(item[0])):
            scope = set(items)
            grown = {part: entries(graph.scopes[part] | scope) for part in parts[-_CLUSTERS_TRIED:]}
            growth = {part: grown[part] / entries(graph.scopes[part]) for part in grown}
            limit = max(most_entries, entries(scope))
            fitting = [part for part in grown if grown[part] <= limit or growth[part] == 1]
            if not fitting:
                parts.append(graph.add(set()))
            part = min(fitting, key=growth.__getitem__, default=parts[-1])
            graph.scopes[part] |= scope
            graph.attach(part, scope, is_table, source)
        for first, second in pairwise(parts):
            graph.link(first, second, {variable})
        for part in parts:
            rest = graph.scopes[part] - {variable}
            if rest or part == parts[-1]:
                buckets[min(map(turn.__getitem__, rest), default=-1)].append((rest, False, part))
    # An empty cluster joins the parts of a disconnected model, and then merges into one of them.
    root = graph.add(set())
    for _, is_table, source in buckets[-1]:
        graph.attach(root, set(), is_table, source)
    return graph.finished()


class _Growing:
    def __init__(self, tables: int) -> None:
        self.scopes: list[set[int]] = []
        self._links: list[dict[int, set[int]]] = []
        self._homes = [0] * tables

    def add(self, scope: set[int]) -> int:
        self.scopes.append(scope)
        self._links.append({})
        return len(self.scopes) - 1

    def attach(self, cluster: int, scope: set[int], is_table: bool, source: int) -> None:
        if is_table:
            self._homes[source] = cluster
        else:
            self.link(source, cluster, scope)

    def link(self, first: int, second: int, sepset: set[int]) -> None:
        sepset = sepset | self._links[first].get(second, set())
        self._links[first][second] = self._links[second][first] = sepset

    def finished(self) -> Clusters:
        """Merges each cluster into a neighbour with which it shares all its variables."""
        links, merged_into = self._links, {}
        for cluster, scope in enumerate(self.scopes):
            hosts = (other for other, sepset in links[cluster].items() if sepset == scope)
            if (host := next(hosts, None)) is not None:
                merged_into[cluster] = host
                for other, sepset in links[cluster].items():
                    del links[other][cluster]
                    if other != host:
                        self.link(host, other, sepset)
        kept = [cluster for cluster in range(len(links)) if cluster not in merged_into]
        number = {cluster: index for index, cluster in enumerate(kept)}
        for cluster, host in reversed(merged_into.items()):
            number[cluster] = number[host]
        edges = [(i, j) for i in kept for j in sorted(links[i]) if i < j]
        return Clusters(
            Ragged.of([sorted(self.scopes[cluster]) for cluster in kept]),
            np.array([(number[i], number[j]) for i, j in edges], np.int64).reshape(-1, 2),
            Ragged.of([sorted(links[i][j]) for i, j in edges]),
            np.array([number[home] for home in self._homes], np.int64),
        )

"""Cluster graphs over a model's named variables, and what makes them valid."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from types import MappingProxyType
from typing import Self

import numpy as np

from torchbp.errors import ModelError, listed, quoted, require_at_least, require_option
from torchbp.graphs.clusters import Clusters, bethe_graph, bounded_order, join_graph
from torchbp.graphs.ragged import Ragged
from torchbp.graphs.undirected import find_loop, reach
from torchbp.models.factor import Key
from torchbp.models.model import Model, checked_scope, first_repeated, require_network
from torchbp.models.orders import checked_order, numbered_clique_tree, state_counts, table_scopes

Edge = tuple[int, int]


class ClusterGraph:
    """Clusters of variables, joined by edges that each carry a sepset."""

    def __init__(
        self,
        clusters: Iterable[Iterable[str]],
        sepsets: Mapping[Edge, Iterable[str]] | Iterable[Edge],
        assignment: Mapping[Key, int] | None = None,
    ) -> None:
        """Checks running intersection. `validate` checks the rest, against a model.

        A list of edges in place of `sepsets` gives each edge all that its ends share. `assignment`
        gives tables their clusters; one left out goes to the smallest cluster that covers it.
        """
        require_option("clusters", clusters, isinstance(clusters, Iterable), "a list of lists")
        require_option("sepsets", sepsets, isinstance(sepsets, Iterable), "a dict or a list")
        require_option("assignment", assignment, isinstance(assignment, Mapping | None), "a dict")
        self.clusters = tuple(_names(scope, f"Cluster {i}") for i, scope in enumerate(clusters))
        self._sepsets: dict[Edge, tuple[str, ...]] = {}
        for edge in sepsets:
            self._add_edge(edge, sepsets[edge] if isinstance(sepsets, Mapping) else None)
        self.assignment = dict(assignment or {})
        self._check_running_intersection()

    @classmethod
    def bethe(cls, model: Model) -> Self:
        """A cluster for each table, in the order of `model.tables`, then one for each variable."""
        require_network(model, "ClusterGraph.bethe")
        return cls.named(bethe_graph(Ragged.of(table_scopes(model)), len(model.variables)), model)

    @classmethod
    def join(cls, model: Model, cluster_size: float) -> Self:
        """No cluster has more than `cluster_size` entries, unless one table has."""
        require_network(model, "ClusterGraph.join")
        require_at_least("cluster_size", cluster_size, 1)
        tables, sizes = table_scopes(model), state_counts(model)
        graph = join_graph(tables, sizes, bounded_order(tables, sizes), cluster_size)
        return cls.named(graph, model)

    @classmethod
    def clique_tree(cls, model: Model, order: Iterable[str] | None = None) -> Self:
        """The tree of an elimination order, with each clique that lies within another merged."""
        require_network(model, "ClusterGraph.clique_tree")
        positions = None if order is None else checked_order(order, model)
        return cls.named(numbered_clique_tree(model, positions), model)

    @classmethod
    def named(cls, graph: Clusters, model: Model) -> Self:
        """From a numbered graph that is known to be valid."""
        names, self = np.array(model.variables, object), cls([], {})
        self.clusters = tuple(graph.scopes.looked_up(names).tolist())  # type: ignore[arg-type]
        sepsets = graph.sepsets.looked_up(names).tolist()
        self._sepsets = dict(zip(map(tuple, graph.edges.tolist()), sepsets, strict=True))  # type: ignore[arg-type]
        self.assignment = dict(zip(model.factors, graph.homes.tolist(), strict=True))
        return self

    @property
    def sepsets(self) -> Mapping[Edge, tuple[str, ...]]:
        """By edge `(i, j)`, with `i < j`."""
        return MappingProxyType(self._sepsets)

    def sides(self, i: int, j: int) -> tuple[set[str], set[str]]:
        """The variables, less the sepset, on `i`'s side of an edge and on `j`'s.

        In a clique tree the two are independent given the sepset.
        """
        edge = min(i, j), max(i, j)
        if edge not in self._sepsets:
            raise ModelError(f"Clusters {i} and {j} are not joined by an edge.")
        others = [other for other in self._sepsets if other != edge]
        near, far = reach(others, i), reach(others, j)
        if j in near:
            raise ModelError(f"The edge {edge} lies on a loop, so it separates nothing.")
        first, second = ({name for c in side for name in self.clusters[c]} for side in (near, far))
        return first.difference(self._sepsets[edge]), second.difference(self._sepsets[edge])

    def validate(self, model: Model) -> None:
        """Raise a `ModelError` unless the clusters cover the model's variables and tables."""
        require_network(model, "validate")
        self.numbered(model)

    def numbered(self, model: Model) -> Clusters:
        holders: dict[str, set[int]] = {name: set() for name in model.variables}
        for index, cluster in enumerate(self.clusters):
            for name in checked_scope(cluster, holders, f"The variables of cluster {index}"):
                holders[name].add(index)
        if unknown := [quoted(key) for key in self.assignment if key not in model.factors]:
            names = listed(unknown)
            raise ModelError(f"The assignment names {names}: the model has no such table.")
        homes = [self._home(key, model, holders) for key in model.factors]
        if missing := [name for name, clusters in holders.items() if not clusters]:
            raise ModelError(f"No cluster holds {listed(missing)}.")
        scopes, sepsets = (
            Ragged.of([[model.position(name) for name in scope] for scope in scopes])
            for scopes in (self.clusters, self._sepsets.values())
        )
        edges = np.array(list(self._sepsets), np.int64).reshape(-1, 2)
        return Clusters(scopes, edges, sepsets, np.array(homes, np.int64))

    def __repr__(self) -> str:
        return f"<ClusterGraph: {len(self.clusters):,} clusters, {len(self._sepsets):,} edges>"

    def _home(self, key: Key, model: Model, holders: Mapping[str, set[int]]) -> int:
        scope = model.factors[key].scope
        fewest_first = sorted([holders[name] for name in scope], key=len)
        covering = set.intersection(*fewest_first) if scope else set(range(len(self.clusters)))
        table = f"the table {quoted(key)}, over {listed(scope)}"
        if key in self.assignment and self.assignment[key] not in covering:
            raise ModelError(
                f"Family preservation fails: cluster {self.assignment[key]} does not cover {table}."
            )
        if not covering:
            raise ModelError(f"Family preservation fails: no cluster covers {table}.")
        return self.assignment.get(key, min(covering, key=lambda i: (len(self.clusters[i]), i)))

    def _add_edge(self, edge: Edge, sepset: Iterable[str] | None) -> None:
        ends = sorted(edge) if is_edge(edge) else []
        if len(set(ends)) != 2 or ends[0] < 0 or ends[1] >= len(self.clusters):
            raise ModelError(f"The edge {edge} must join two of the {len(self.clusters)} clusters.")
        i, j = map(int, ends)
        if (i, j) in self._sepsets:
            raise ModelError(f"The edge {(i, j)} is given twice.")
        shared = tuple([name for name in self.clusters[i] if name in self.clusters[j]])
        self._sepsets[i, j] = shared if sepset is None else _names(sepset, f"The sepset {(i, j)}")
        if stray := [name for name in self._sepsets[i, j] if name not in shared]:
            names = listed(stray)
            raise ModelError(f"The sepset {(i, j)} holds {names}, which an end of it lacks.")

    def _check_running_intersection(self) -> None:
        clusters_of: dict[str, list[int]] = {}
        edges_of: dict[str, list[Edge]] = {}
        for index, cluster in enumerate(self.clusters):
            for name in cluster:
                clusters_of.setdefault(name, []).append(index)
        for edge, sepset in self._sepsets.items():
            for name in sepset:
                edges_of.setdefault(name, []).append(edge)
        for name, (first, *others) in clusters_of.items():
            edges, fails = edges_of.get(name, []), f"Running intersection fails for {name}"
            if loop := find_loop(edges):
                raise ModelError(
                    f"{fails}: its sepsets form the loop {' - '.join(map(str, loop))}, "
                    "and that second path counts information twice."
                )
            if len(edges) < len(others):
                joined = reach(edges, first)
                apart = next(other for other in others if other not in joined)
                raise ModelError(
                    f"{fails}: no path of its sepsets joins clusters {first} and {apart}, "
                    "and that missing path loses information."
                )


def is_edge(edge: object) -> bool:
    return isinstance(edge, tuple | list) and [isinstance(i, Integral) for i in edge] == [True] * 2


def _names(scope: Iterable[str], what: str) -> tuple[str, ...]:
    """A set is sorted, so that the axes of beliefs are the same in every run."""
    require_option(what, scope, isinstance(scope, Iterable), "a list of names")
    names = (scope,) if isinstance(scope, str) else tuple(map(str, scope))
    if (repeated := first_repeated(names)) is not None:
        raise ModelError(f"{what} holds {repeated} twice.")
    return tuple(sorted(names)) if isinstance(scope, set | frozenset) else names

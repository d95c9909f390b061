"""A network with uniform tables, from a list of edges and the labels that occur in the data."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from torchbp.errors import ModelError
from torchbp.learning.data import Chunk, Source
from torchbp.learning.ranks import Ranks
from torchbp.learning.states import columns_by_name, states_in
from torchbp.models import BayesianNetwork, Node
from torchbp.models.columns import is_column, is_frame, named_columns
from torchbp.models.model import Labels, state_labels

DeclaredStates = Mapping[str, Labels]


def network_of(
    edges: Any, source: Source, declared: DeclaredStates, ranks: Ranks
) -> tuple[BayesianNetwork, Source]:
    """With the data's columns that are its variables, which come in order of first mention."""
    parents = _parents(edges)
    states = {str(name): state_labels(str(name), given) for name, given in declared.items()}
    for name in states:
        parents.setdefault(name, [])
    ranks.require_same({"the edges": list(parents.items()), "states": states})
    chunks = source.chunks
    if not source.streamed:
        chunks = list(chunks()).copy
    if unknown := [name for name in parents if name not in states]:
        states |= states_in(chunks(), unknown, ranks)
    nodes = []
    for name in parents:
        shape = [len(states[variable]) for variable in (*parents[name], name)]
        nodes.append(Node(name, states[name], np.full(shape, 1 / shape[-1]), parents[name]))
    narrow_source = source._replace(chunks=lambda: (_narrowed(c, parents) for c in chunks()))
    return BayesianNetwork.from_nodes(nodes), narrow_source


def _narrowed(chunk: Chunk, names: Iterable[str]) -> Chunk:
    """Without the columns that are not among `names`."""
    evidence = chunk.evidence
    if not is_frame(evidence) and not isinstance(evidence, Mapping | list | tuple):
        return chunk
    columns = columns_by_name(evidence)
    wanted = {name: columns[name] for name in names if name in columns}
    one_case = isinstance(evidence, Mapping) and not any(map(is_column, columns.values()))
    if wanted or one_case:
        return chunk._replace(evidence=wanted)
    # An empty dict would be one case, however many rows there are.
    return chunk._replace(evidence=[{}] * named_columns(evidence)[0])


def _parents(edges: Any) -> dict[str, list[str]]:
    if isinstance(edges, str | Mapping) or not isinstance(edges, Iterable):
        raise ModelError(
            f"fit takes a network or a list of (parent, child) edges, not a {type(edges).__name__}."
        )
    parents: dict[str, list[str]] = {}
    for edge in edges:
        if not isinstance(edge, tuple | list | np.ndarray) or len(edge) != 2:
            raise ModelError(f"An edge is a pair (parent, child), not {edge!r}.")
        parent, child = map(str, edge)
        parents.setdefault(parent, [])
        if parent not in parents.setdefault(child, []):
            parents[child].append(parent)
    return parents

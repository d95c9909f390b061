"""Elimination orders of a model, and their clique trees, over the positions of its variables."""

import math
from collections.abc import Iterable, Sequence

from torchbp.errors import IntractableError, ModelError, listed
from torchbp.graphs.clusters import Clusters, good_order, join_graph
from torchbp.graphs.elimination import CliqueTooLargeError, Scope
from torchbp.models.model import Model, checked_scope


def table_scopes(model: Model) -> list[Scope]:
    return [tuple(map(model.position, factor.scope)) for factor in model.factors.values()]


def checked_order(order: Iterable[str], model: Model) -> list[int]:
    names = checked_scope(order, model.states, "The variables of the order")
    if missing := sorted(set(model.variables) - set(names), key=model.position):
        raise ModelError(f"The elimination order leaves out {listed(missing)}.")
    return [model.position(name) for name in names]


def searched_order(model: Model) -> Sequence[int]:
    try:
        return good_order(table_scopes(model), state_counts(model))
    except CliqueTooLargeError as error:
        names = listed([model.variables[variable] for variable in error.clique], most=64)
        raise IntractableError(
            f"The best order found makes a clique of {8 * error.entries:,} bytes, over {names}."
        ) from None


def numbered_clique_tree(model: Model, order: Sequence[int] | None) -> Clusters:
    order = searched_order(model) if order is None else order
    return join_graph(table_scopes(model), state_counts(model), order, math.inf)


def state_counts(model: Model) -> list[int]:
    return [len(labels) for labels in model.states.values()]

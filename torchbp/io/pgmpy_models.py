"""Models from and to the objects of pgmpy. Tables are copied."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchbp.errors import ModelError, listed, require_extra
from torchbp.io.export import full_table
from torchbp.models import BayesianNetwork, MarkovNetwork, Model, Node
from torchbp.models.factor import as_table
from torchbp.models.model import require_network


def from_pgmpy(model: Any) -> BayesianNetwork | MarkovNetwork:
    """Convert a `DiscreteBayesianNetwork`, `DiscreteMarkovNetwork` or `FactorGraph`.

    Names and states become strings.
    """
    require_extra("pgmpy", "from_pgmpy")
    from pgmpy.models import DiscreteBayesianNetwork, DiscreteMarkovNetwork, FactorGraph

    if isinstance(model, DiscreteBayesianNetwork):
        return _from_pgmpy_cpds(model)
    if isinstance(model, DiscreteMarkovNetwork | FactorGraph):
        return _from_pgmpy_factors(model)
    kinds = "DiscreteBayesianNetwork, DiscreteMarkovNetwork or FactorGraph"
    raise ModelError(f"from_pgmpy takes a {kinds}, not {type(model).__name__}.")


def _from_pgmpy_cpds(model: Any) -> BayesianNetwork:
    cpds = {cpd.variable: cpd for cpd in model.get_cpds()}
    for name in model.nodes:
        if not hasattr(cpds.get(name), "values"):
            raise ModelError(f"{name} has no TabularCPD.")
        if set(cpds[name].variables[1:]) != set(model.get_parents(name)):
            raise ModelError(f"The CPD of {name} and the graph give it different parents.")
    states = {name: cpds[name].state_names[name] for name in model.nodes}
    return BayesianNetwork.from_nodes(
        Node(
            str(name),
            labels,
            _aligned_values(cpds[name], states).movedim(0, -1).contiguous(),
            [str(parent) for parent in cpds[name].variables[1:]],
        )
        for name, labels in states.items()
    )


def _from_pgmpy_factors(model: Any) -> MarkovNetwork:
    from pgmpy.factors.discrete import DiscreteFactor

    factors = model.get_factors()
    states: dict[Any, Sequence[Any]] = {}
    for factor in factors:
        for name in factor.variables:
            if name not in states or _is_numbered(states[name]):
                states[name] = factor.state_names[name]
    names = [node for node in model.nodes if not isinstance(node, DiscreteFactor)]
    if unknown := [name for name in names if name not in states]:
        raise ModelError(f"No factor gives the states of {listed(unknown)}.")
    variables = {str(name): states[name] for name in (*names, *states)}
    if len(variables) != len(states):
        raise ModelError("Two variables have the same name as strings.")
    network = MarkovNetwork(variables)
    for factor in factors:
        network.add_factor(list(map(str, factor.variables)), _aligned_values(factor, states))
    return network


def _aligned_values(factor: Any, states: Mapping[Any, Sequence[Any]]) -> torch.Tensor:
    """A factor's values, with the states of each axis in the order of `states`."""
    table = as_table(factor.values, "A pgmpy table").detach().to("cpu", torch.float64, copy=True)
    for axis, name in enumerate(factor.variables):
        own, wanted = list(factor.state_names[name]), list(states[name])
        if own != wanted and set(own) == set(wanted):
            order = torch.tensor([own.index(state) for state in wanted], device="cpu")
            table = table.index_select(axis, order)
        elif own != wanted and not _is_numbered(own):
            cause = f"{listed(wanted)} in one table, but {listed(own)} in another"
            raise ModelError(f"The states of {name} are {cause}.")
    return table


def _is_numbered(states: Sequence[Any]) -> bool:
    """Whether these are the labels that pgmpy makes up where it is given none."""
    return list(states) == list(range(len(states)))


def to_pgmpy(model: Model) -> Any:
    """A `DiscreteBayesianNetwork` with normalised rows, or a `DiscreteMarkovNetwork`."""
    require_extra("pgmpy", "to_pgmpy")
    from pgmpy.factors.discrete import DiscreteFactor, TabularCPD
    from pgmpy.models import DiscreteBayesianNetwork, DiscreteMarkovNetwork

    require_network(model, "to_pgmpy(model)")
    bayesian = isinstance(model, BayesianNetwork)
    result = DiscreteBayesianNetwork() if bayesian else DiscreteMarkovNetwork()
    result.add_nodes_from(model.variables)
    uncovered = dict(model.states)
    for key, factor in model.factors.items():
        scope, table = list(factor.scope), full_table(model, key)
        labels = {name: list(model.states[name]) for name in scope}
        if bayesian:
            *parents, child = scope
            rows = table.reshape(-1, table.shape[-1])
            columns = (rows / rows.sum(-1, keepdims=True)).T
            result.add_edges_from((parent, child) for parent in parents)
            sizes = list(table.shape[:-1])
            result.add_cpds(TabularCPD(child, len(columns), columns, parents, sizes, labels))
        else:
            result.add_edges_from((a, b) for i, a in enumerate(scope) for b in scope[:i])
            result.add_factors(DiscreteFactor(scope, table.shape, table.copy(), labels))
        for name in scope:
            uncovered.pop(name, None)
    # pgmpy learns the states of a variable only from a factor.
    for name, states in uncovered.items():
        ones = np.ones(len(states))
        result.add_factors(DiscreteFactor([name], ones.shape, ones, {name: list(states)}))
    return result

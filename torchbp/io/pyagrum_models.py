"""Models from the objects of pyAgrum. Tables are copied."""

from typing import Any

import numpy as np

from torchbp.errors import ModelError, require_extra
from torchbp.models import BayesianNetwork, MarkovNetwork, Node


def from_pyagrum(model: Any) -> BayesianNetwork | MarkovNetwork:
    """Convert a `BayesNet` or a `MarkovRandomField`. Variables come in the order of their ids."""
    require_extra("pyagrum", "from_pyagrum")
    import pyagrum

    if not isinstance(model, pyagrum.BayesNet | pyagrum.MarkovRandomField):
        kind = type(model).__name__
        raise ModelError(f"from_pyagrum takes a BayesNet or MarkovRandomField, not {kind}.")
    variables = [model.variable(node) for node in sorted(model.nodes())]
    states = {variable.name(): variable.labels() for variable in variables}
    if isinstance(model, pyagrum.BayesNet):
        nodes = []
        for name, labels in states.items():
            scope, table = _scope_and_values(model.cpt(name))
            nodes.append(Node(name, labels, table, scope[:-1]))
        return BayesianNetwork.from_nodes(nodes)
    network = MarkovNetwork(states)
    for clique in sorted(model.factors(), key=sorted):
        network.add_factor(*_scope_and_values(model.factor(clique)))
    return network


def _scope_and_values(tensor: Any) -> tuple[list[str], np.ndarray]:
    """pyAgrum lists a tensor's variables from the fastest axis, which in a CPT is the child."""
    import pyagrum

    # `toarray` gives uninitialised memory for a table that is computed on demand, as a noisy-OR is.
    stored = pyagrum.Tensor()
    for variable in tensor.variablesSequence():
        stored.add(variable)
    stored.fillWith(tensor)
    return list(reversed(tensor.names)), np.array(stored.toarray(), dtype=np.float64)

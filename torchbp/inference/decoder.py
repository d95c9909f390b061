"""Turning max-product beliefs into one assignment for each case, with its true log weight."""

import math

import numpy as np
import torch

from torchbp.backends.base import Inputs, Outputs
from torchbp.graphs.clusters import Clusters
from torchbp.graphs.schedules import breadth_first_levels
from torchbp.inference.weights import Weigher
from torchbp.plan.passing import Readout


class Decoder:
    """Each cluster chooses after a neighbour, and keeps the states chosen before it.

    So on a tree the assignment is a most probable one, however many others tie with it.
    """

    def __init__(self, graph: Clusters, sizes: list[int], visible: int) -> None:
        self._sizes, self._visible = np.array(sizes, np.int64), visible
        order = np.argsort(breadth_first_levels(graph)[0], kind="stable")
        scopes = graph.scopes.take(order)
        # A cluster whose variables all come earlier has nothing to choose.
        order = order[np.unique(scopes.owners[np.unique(scopes.values, return_index=True)[1]])]
        self.readout = Readout(order, graph.scopes.take(order), maximises=True)

    def decoded(self, weigher: Weigher, inputs: Inputs, beliefs: Outputs) -> Outputs:
        """States in place of the readout's log beliefs, and their log weights as the totals."""
        # Imported here because it loads Numba.
        from torchbp.graphs.decoding import choose_states

        scopes, device = self.readout.targets, beliefs.log_total.device
        states = np.full((len(inputs.indices), len(self._sizes)), -1)
        states[:, : inputs.indices.shape[1]] = inputs.indices.numpy(force=True)
        choose_states(
            beliefs.marginals.numpy(force=True), scopes.starts, scopes.values, self._sizes, states
        )
        impossible = beliefs.log_total == -math.inf
        log_weights = weigher.log_weights(states, inputs).to(device)
        indices = torch.from_numpy(states[:, : self._visible]).to(device)
        return beliefs._replace(
            marginals=indices.masked_fill(impossible[:, None], -1),
            log_total=log_weights.masked_fill(impossible, -math.inf),
        )

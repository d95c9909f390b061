"""The exact log weight of assignments, at a cost that does not depend on a model's width."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchbp.backends.base import Arithmetic, Inputs, Precision, Request, Sweeping
from torchbp.backends.einsum.passing import EinsumPassing
from torchbp.graphs.clusters import good_order, join_graph
from torchbp.graphs.ragged import Ragged
from torchbp.graphs.schedules import sequential_schedule
from torchbp.inference.precision import empty_outputs
from torchbp.plan.passing import Readout, Wiring
from torchbp.plan.query import Table

_IN_LOGS = Request(Precision(Arithmetic.WIDE, torch.float64), False, False, False)


class Weigher:
    """Variables from `visible` on are hidden, and are summed out."""

    def __init__(self, sizes: Sequence[int], visible: int, tables: Sequence[Table]) -> None:
        self._sizes, self._visible = np.array(sizes, np.int64), visible
        self._scopes = Ragged.of([table.variables for table in tables])
        hides = np.zeros(len(tables), bool)
        hides[self._scopes.owners[self._scopes.values >= visible]] = True
        owners, offsets, slices, columns = [], [], [], 0
        for number in np.flatnonzero(hides).tolist():
            scope = tables[number].variables
            shape = [sizes[variable] for variable in scope]
            places = np.arange(math.prod(shape)).reshape(shape)
            offsets.append(
                places[tuple([0 if v < visible else slice(None) for v in scope])].ravel()
            )
            owners.append(np.full(len(offsets[-1]), number))
            hidden = tuple([v - visible for v in scope if v >= visible])
            slices.append(Table(hidden, columns, batched=True, log=True))
            columns += len(offsets[-1])
        self._hidden_sum = _summation(sizes[visible:], slices, columns) if slices else None
        self._hidden_columns = columns

        # A case reads the slices over hidden variables, and then one entry of each other table.
        self._owners = np.concatenate([*owners, np.flatnonzero(~hides)])
        starts, batched, logs = np.array([t[1:4] for t in tables], np.int64).reshape(-1, 3).T
        self._starts = starts[self._owners] + np.concatenate([*offsets, 0 * starts[~hides]])
        self._batched, self._logs = batched[self._owners] > 0, logs[self._owners] > 0

    def log_weights(self, states: np.ndarray, inputs: Inputs) -> Tensor:
        """float64 `[cases]`, from `states`, `[cases, all variables]`."""
        # Imported here because it loads Numba.
        from torchbp.graphs.decoding import find_entries

        states = states * (np.arange(len(self._sizes)) < self._visible)
        entries = np.empty((len(states), len(self._scopes)), np.int64)
        find_entries(states, self._scopes.starts, self._scopes.values, self._sizes, entries)
        places, own = entries[:, self._owners] + self._starts, self._batched
        values = inputs.shared.numpy(force=True)[places * ~own]
        if inputs.per_case is not None:
            per_case = inputs.per_case.double().numpy(force=True)
            values[:, own] = np.take_along_axis(per_case, places[:, own], 1)
        with np.errstate(divide="ignore"):
            logs = torch.from_numpy(np.log(values, out=values, where=~self._logs))
        total = logs[:, self._hidden_columns :].sum(1)
        if self._hidden_sum is None:
            return total
        outputs = empty_outputs(len(logs), 0, logs.dtype, logs.device, sweeps=True)
        sliced = Inputs(logs.new_ones(1), logs, logs.new_empty(len(logs), 0, dtype=torch.int64))
        self._hidden_sum.run(sliced, None, outputs, _IN_LOGS, Sweeping(1, 0, 0, False), 0)
        return total + outputs.log_total


def _summation(sizes: Sequence[int], tables: Sequence[Table], columns: int) -> EinsumPassing:
    """One exact sweep of a clique tree, which gives the total of the tables' product."""
    scopes = [table.variables for table in tables]
    tree = join_graph(scopes, sizes, good_order(scopes, sizes), math.inf)
    nothing = Readout(np.zeros(0, np.int64), Ragged.of([]))
    wiring = Wiring(tree, sizes, tables, [], 0, columns)
    return EinsumPassing(wiring.passing(sequential_schedule(tree)[0], nothing))

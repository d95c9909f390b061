"""The result of a search for the most probable states."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchbp.errors import listed, quoted, suggestion
from torchbp.inference.results import frame_library


class Assignment:
    """A state for each variable, for each case. With a single case, nothing has a case axis."""

    def __init__(
        self,
        states: Mapping[str, Sequence[str]],
        indices: torch.Tensor,
        log_prob: torch.Tensor,
        converged: torch.Tensor | None = None,
        iterations: torch.Tensor | None = None,
    ) -> None:
        self._states = states
        self.variables = tuple(states)
        self.indices = indices
        """`[cases, variables]`, with -1 throughout an impossible case."""
        self.log_prob = log_prob
        """`[cases]`: the log weight of the assignment together with the evidence."""
        self.converged, self.iterations = converged, iterations

    @property
    def possible(self) -> torch.Tensor:
        return (self.log_prob > -math.inf) | (self.indices >= 0).any(-1)

    def __getitem__(self, name: str) -> Any:
        """A variable's label, or a list of them with None for each impossible case."""
        if (name := str(name)) not in self._states:
            hint = suggestion(name, self._states)
            raise KeyError(f"The assignment does not hold {quoted(name)}.{hint}")
        labels = [*self._states[name], None]
        indices = self.indices[..., self.variables.index(name)].tolist()
        return labels[indices] if isinstance(indices, int) else [labels[index] for index in indices]

    def to_frame(self, library: str | None = None) -> Any:
        """A row for each case: a categorical column of labels for each variable, then `log_prob`.

        `library` is "pandas", "polars" or "pyarrow"; by default, the first of them installed.
        """
        import narwhals
        import pyarrow

        from torchbp.models.categorical import label_columns

        log_prob = self.log_prob.reshape(-1).numpy(force=True)
        indices = self.indices.reshape(len(log_prob), len(self.variables)).numpy(force=True)
        columns = label_columns(self._states.values(), indices)
        table = pyarrow.table([*columns, log_prob], [*self.variables, "log_prob"])
        return narwhals.from_arrow(table, backend=frame_library(library)).to_native()

    def __repr__(self) -> str:
        if self.indices.ndim == 2:
            names = listed(self.variables, most=6)
            return f"<Assignment of {names}, for {len(self.indices):,} cases>"
        labels = zip(self._states.items(), self.indices.tolist(), strict=True)
        return f"<Assignment {listed([f'{name}={states[i]}' for (name, states), i in labels])}>"

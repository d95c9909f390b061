"""What engines return."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from torchbp.errors import (
    EvidenceError,
    IntractableError,
    listed,
    quoted,
    require_extra,
    suggestion,
)
from torchbp.inference.notebook import posterior_html


def frame_library(name: str | None) -> ModuleType:
    libraries = ("pandas", "polars", "pyarrow")
    if name not in (None, *libraries):
        raise EvidenceError(f"The frame libraries are {listed(libraries)}, not {quoted(name)}.")
    if name is not None:
        require_extra(name, f'to_frame("{name}")')
    return import_module(name or next(filter(find_spec, libraries)))


class Columns:
    """Where each variable's states lie among the columns of a flat result."""

    def __init__(self, names: Sequence[str], states: Mapping[str, Sequence[str]]) -> None:
        self.states = {name: states[name] for name in names}
        self.spans: dict[str, tuple[int, int]] = {}  # (first column, states)
        self.count = 0
        for name in names:
            self.spans[name] = self.count, len(states[name])
            self.count += len(states[name])


class Posterior(Mapping[str, torch.Tensor]):
    """Each variable's marginal, `[cases, states]`. With a single case, nothing has a case axis."""

    def __init__(
        self,
        columns: Columns,
        flat: torch.Tensor,
        log_evidence: torch.Tensor,
        converged: torch.Tensor | None = None,
        iterations: torch.Tensor | None = None,
    ) -> None:
        self._columns = columns
        self.flat = flat
        """`[cases, all states]`, the variables side by side in the order asked."""
        self.log_evidence = log_evidence
        """`[cases]`"""
        self.converged = converged
        """`[cases]`, from `LoopyBP`: whether the last sweep changed the messages by under `tol`."""
        self.iterations = iterations
        """`[cases]`, from `LoopyBP`: how many sweeps were run."""

    @property
    def possible(self) -> torch.Tensor:
        """`[cases]`: false where the evidence has probability zero, and the marginals are NaN."""
        return self.log_evidence > -math.inf

    @property
    def columns(self) -> list[str]:
        """A name, `VARIABLE=STATE`, for each column of `flat`."""
        return [f"{name}={s}" for name, states in self._columns.states.items() for s in states]

    def to_frame(self, library: str | None = None) -> Any:
        """A row for each case, with `columns` and then `log_evidence`.

        `library` is "pandas", "polars" or "pyarrow"; by default, the first of them installed.
        """
        import narwhals

        module = frame_library(library)
        names = [*self.columns, "log_evidence"]
        values = torch.cat([self.flat, self.log_evidence[..., None]], -1).detach()
        rows = values.reshape(-1, len(names)).cpu().numpy()
        if module.__name__ == "pandas":
            # Narwhals would copy the block, one column at a time.
            return module.DataFrame(rows, columns=names, copy=False)
        return narwhals.from_numpy(rows, names, backend=module).to_native()

    def __getitem__(self, name: str) -> torch.Tensor:
        try:
            return self.flat.narrow(-1, *self._columns.spans[str(name)])
        except KeyError:
            hint = suggestion(name, self)
            raise KeyError(f"The posterior does not hold {quoted(name)}.{hint}") from None

    def __contains__(self, name: object) -> bool:
        return str(name) in self._columns.spans

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns.spans)

    def __len__(self) -> int:
        return len(self._columns.spans)

    def __repr__(self) -> str:
        cases = "one case" if self.flat.ndim == 1 else f"{len(self.flat):,} cases"
        return f"<Posterior of {listed(self, most=6) or 'no variable'}, for {cases}>"

    def _repr_html_(self) -> str:
        return posterior_html(self, self._columns.states)


@dataclass(frozen=True, slots=True)
class Explanation:
    """What a query costs. Print it."""

    backend: str
    cases: int
    cliques: int | None  # None where planning stopped at a clique that no machine can hold.
    width: int  # One less than the most variables in a clique.
    largest_clique: tuple[str, ...]
    largest_entries: int
    multiply_adds: int  # For each case.
    peak_bytes: int  # Working memory, beyond the input and the result.
    memory_limit: int

    @property
    def tractable(self) -> bool:
        return self.peak_bytes <= self.memory_limit

    def refusal(self) -> IntractableError:
        bound = "at least " if self.cliques is None else ""
        return IntractableError(
            f"One case needs {bound}{self.peak_bytes:,} bytes, and memory_limit is "
            f"{self.memory_limit:,}. The largest clique has {self.largest_entries:,} entries, over "
            f"the {len(self.largest_clique)} variables {listed(self.largest_clique, most=64)}."
        )

    def __str__(self) -> str:
        bound = "at least " if self.cliques is None else ""
        verdict = "within" if self.tractable else "over"
        rows = {
            "backend": self.backend,
            "cliques": "unknown" if self.cliques is None else f"{self.cliques:,}",
            "width": f"{bound}{self.width}",
            "largest clique": f"{self.largest_entries:,} entries: {listed(self.largest_clique)}",
            "multiply-adds": f"{bound}{self.multiply_adds:,} for each case",
            "peak bytes": f"{bound}{self.peak_bytes:,}, {verdict} the limit {self.memory_limit:,}",
        }
        return "\n".join(f"{name:<16}{text}" for name, text in rows.items())

"""What every engine offers: its options, and the queries that come down to marginals and totals."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchbp.backends.choice import choose_backend
from torchbp.collector import no_cycle_collection
from torchbp.errors import BackendError, EvidenceError, IntractableError, listed, quoted, suggestion
from torchbp.graphs.elimination import Scope
from torchbp.inference.assignment import Assignment
from torchbp.inference.call import Call, parse_variables
from torchbp.inference.machine import (
    BYTES_PER_REPORTED_ENTRY,
    Options,
    checked_device,
    default_memory_limit,
    is_transformed,
)
from torchbp.inference.model_tables import ModelTables, Structure
from torchbp.inference.precision import has_huge_logs
from torchbp.inference.results import Columns, Explanation, Posterior
from torchbp.inference.transfer import to_device
from torchbp.models import BayesianNetwork, Model
from torchbp.models.model import require_network

Item = TypeVar("Item")

# The last is for the layer and EM alone.
_KEYWORDS = "likelihoods", "log_likelihoods", "tables", "messages", "vector"


class Snapshot(NamedTuple):
    """The model as one call finds it."""

    structure: Structure
    shared: Tensor  # The plans' input of that name, on the engine's device.
    varying: np.ndarray  # Which of its entries need a gradient.
    differentiable: bool
    backend: str


class Answer(NamedTuple):
    flat: Tensor  # [rows, the entries of each target...]
    log_total: Tensor  # [rows]
    converged: Tensor | None = None
    iterations: Tensor | None = None

    def possible(self) -> Tensor:
        """An approximate search can choose states of weight zero with no contradiction found."""
        possible = self.log_total > -math.inf
        return possible if self.flat.is_floating_point() else possible | (self.flat >= 0).any(-1)


class Engine(ABC):
    """Plans once for each shape of query, and sees every later change to the model.

    Every query takes `evidence`, and the keywords `likelihoods`, `log_likelihoods` and `tables`.
    """

    _resumes = False  # Whether queries take `messages`.
    _moved: tuple[Tensor, Tensor] | None = None  # The last vector of tables, and its copy here.

    def __init__(
        self,
        model: Model,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        backend: str = "auto",
        memory_limit: int | None = None,
    ) -> None:
        require_network(model, "An engine")
        self.model = model
        if device is None:
            sources = (factor.source for factor in model.factors.values())
            device = next((source.device for source in sources if source.numel()), "cpu")
        self.device = checked_device(device)
        self.dtype = torch.get_default_dtype() if dtype is None else dtype
        if self.dtype not in (torch.float32, torch.float64):
            raise BackendError(f"dtype must be torch.float32 or torch.float64, not {self.dtype!r}.")
        self.backend = backend
        choose_backend(backend, self.device)
        if memory_limit is None:
            memory_limit = default_memory_limit(self.device)
        if not isinstance(memory_limit, Real) or not 1 <= memory_limit < math.inf:
            raise BackendError(f"memory_limit must be a number of bytes, not {memory_limit!r}.")
        self.memory_limit: int = int(memory_limit)
        self._tables: ModelTables | None = None
        self._cache: dict[str, tuple[Structure, Any]] = {}

    def marginals(
        self,
        evidence: Any = None,
        variables: Iterable[str] | None = None,
        log: bool = False,
        **given: Any,
    ) -> Posterior:
        """The posterior of each of `variables`, by default all, for every case."""
        call = self._call(evidence, given)
        snapshot = self._snapshot(call)
        columns, targets = snapshot.structure.columns, snapshot.structure.all_targets
        if variables is not None:
            positions = parse_variables(variables, self.model, "variables=")
            columns = Columns([self.model.variables[v] for v in positions], self.model.states)
            targets = tuple([(position,) for position in positions])
        answer = self._infer(call, snapshot, targets, log, self.dtype)
        return Posterior(columns, *self._for_caller(call, answer))

    def joint(self, variables: Iterable[str], evidence: Any = None, **given: Any) -> Tensor:
        """`[cases, states of each variable...]`: the posterior of `variables` together."""
        call = self._call(evidence, given)
        snapshot = self._snapshot(call)
        scope = parse_variables(variables, self.model, "joint")
        entries = math.prod(shape := [snapshot.structure.sizes[variable] for variable in scope])
        if (needed := BYTES_PER_REPORTED_ENTRY * entries) > self.memory_limit:
            raise IntractableError(
                f"The joint of {listed([self.model.variables[v] for v in scope])} has {entries:,} "
                f"entries and needs at least {needed:,} bytes. "
                f"memory_limit is {self.memory_limit:,}."
            )
        flat = self._for_caller(call, self._infer(call, snapshot, (scope,), False, self.dtype)).flat
        return flat.reshape((*flat.shape[:-1], *shape))

    def log_evidence(self, evidence: Any = None, **given: Any) -> Tensor:
        """`[cases]`: log P(evidence), or a Markov network's log partition function under it."""
        return self._log_total(self._call(evidence, given), self.dtype)

    def log_prob(self, evidence: Any = None, **given: Any) -> Tensor:
        """`[cases]`: `log_evidence`, less the log partition function without evidence."""
        call, tables = self._call(evidence, given), given.get("tables")
        if isinstance(self.model, BayesianNetwork) and not tables:
            return self._log_total(call, self.dtype)
        # Both terms can be far larger than their difference.
        free = Call(self.model, None, tables=tables, vector=call.vector)
        if has_huge_logs(partition := self._log_total(free, torch.float64)):
            call.relative = free.relative = True
            partition = self._log_total(free, torch.float64)
        joint = self._log_total(call, torch.float64)
        return (joint - partition).where(joint > -math.inf, -math.inf).to(self.dtype)

    @torch.no_grad()
    def mpe(self, evidence: Any = None, **given: Any) -> Assignment:
        """The most probable states of all the variables together; in a tie, one of the best."""
        call, everything = self._call(evidence, given), tuple(range(len(self.model.variables)))
        return self._assignment(call, everything, self._most_probable(call, everything))

    def explain(
        self,
        cases: int = 1,
        evidence: Any = None,
        variables: Iterable[str] | None = None,
        **given: Any,
    ) -> Explanation:
        """The cost of `marginals` for so many cases, found without allocating any table.

        Without `evidence` as a sample of the columns, any variable may be observed.
        """
        if not isinstance(cases, Integral) or cases < 0:
            raise EvidenceError(f"explain takes a number of cases first, not {cases!r}.")
        call = self._call(evidence, given)
        snapshot = self._snapshot(call)
        targets = snapshot.structure.all_targets
        if variables is not None:
            targets = tuple([(v,) for v in parse_variables(variables, self.model, "variables=")])
        observed = snapshot.structure.everything if evidence is None else call.observed(targets)
        return self._explain(call, snapshot, observed, targets, int(cases))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_tables": None, "_cache": {}, "_moved": None}

    @abstractmethod
    def _infer(
        self,
        call: Call,
        snapshot: Snapshot,
        targets: tuple[Scope, ...],
        log: bool,
        dtype: torch.dtype,
    ) -> Answer:
        """The joint posterior of each target's variables, side by side, and the log totals."""

    @abstractmethod
    def _most_probable(self, call: Call, variables: tuple[int, ...]) -> Answer:
        """Their states, `[rows, variables]`, and the log weights of those."""

    @abstractmethod
    def _explain(
        self,
        call: Call,
        snapshot: Snapshot,
        observed: tuple[int, ...],
        targets: tuple[Scope, ...],
        cases: int,
    ) -> Explanation: ...

    def _options(self, dtype: torch.dtype) -> Options:
        return Options(self.device, dtype, self.memory_limit)

    def _call(self, evidence: Any, given: dict[str, Any]) -> Call:
        for keyword, value in given.items():
            if keyword not in _KEYWORDS:
                hint = suggestion(keyword, _KEYWORDS[:-1])
                raise TypeError(f"A query has no keyword {quoted(keyword)}.{hint}")
            if keyword == "messages" and value is not None and not self._resumes:
                raise EvidenceError("Only LoopyBP starts from earlier messages.")
        return Call(self.model, evidence, **given)

    def _cached(self, name: str, snapshot: Snapshot, make: Callable[[], Item]) -> Item:
        """Something that stays right for as long as the model's structure does."""
        entry = self._cache.get(name)
        if entry is None or entry[0] is not snapshot.structure:
            entry = self._cache[name] = snapshot.structure, make()
        return entry[1]

    def _snapshot(self, call: Call) -> Snapshot:
        transformed = is_transformed()
        current = call.vector or self._current_tables().current(transformed)
        structure, shared, varying = current[:3]
        differentiable = shared.requires_grad
        if shared.device != self.device:
            varies = differentiable or transformed
            shared = to_device(shared, self.device) if varies else self._kept_copy(shared)
        if call.given:
            shared, varying = call.shared(shared), call.varying(varying)
            differentiable |= any(table.values.requires_grad for table in call.given)
        differentiable = transformed or (differentiable and torch.is_grad_enabled())
        backend = choose_backend(
            self.backend,
            self.device,
            "torch.func transforms or forward-mode derivatives" if transformed else None,
        )
        return Snapshot(structure, shared, varying, differentiable, backend)

    def _kept_copy(self, shared: Tensor) -> Tensor:
        moved = self._moved
        if moved is None or moved[0] is not shared:
            # The copy blocks, so that a later call may read it on any stream.
            moved = self._moved = shared, shared.to(self.device)
        return moved[1]

    def _current_tables(self) -> ModelTables:
        tables = self._tables
        if tables is None or tables.revision != self.model.revision:
            with no_cycle_collection():
                tables = self._tables = ModelTables(self.model, tables)
        return tables

    def _assignment(self, call: Call, variables: tuple[int, ...], answer: Answer) -> Assignment:
        names = [self.model.variables[variable] for variable in variables]
        return Assignment(
            {name: self.model.states[name] for name in names}, *self._for_caller(call, answer)
        )

    def _log_total(self, call: Call, dtype: torch.dtype) -> Tensor:
        log_total = self._infer(call, self._snapshot(call), (), False, dtype).log_total
        return log_total[0] if call.cases is None else log_total

    @staticmethod
    def _for_caller(call: Call, answer: Answer) -> Answer:
        """A single case loses its batch axis, and may not be impossible."""
        if call.cases is not None:
            return answer
        if answer.log_total.item() == -math.inf and not answer.possible():
            raise call.impossible()
        return Answer._make([part if part is None else part[0] for part in answer])

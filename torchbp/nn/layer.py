"""A network's tables as the parameters of a module, and its queries as the module's methods."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from torchbp.errors import require_engine_class
from torchbp.inference import Assignment, Calibration, CliqueTreeBP, LoopyBP, Posterior
from torchbp.inference.engine import Engine
from torchbp.inference.machine import is_transformed
from torchbp.inference.results import Columns
from torchbp.inference.table_vector import BoundVector
from torchbp.learning.tables import Learn, LearnedTables, row_log_softmax
from torchbp.models import Model
from torchbp.models.factor import Key
from torchbp.models.model import require_table
from torchbp.nn import operators, stored


class BeliefLayer(torch.nn.Module):
    """Differentiable inference in a copy of `model`, whose tables are learned.

    The one parameter, `logits`, holds all the learned tables: any real values give valid tables
    with the model's zeros. Each query takes what the engine's method of that name takes.
    """

    logits: Tensor
    _latest: tuple[list[Tensor], BoundVector] | None = None  # With the values that it came from.

    def __init__(
        self,
        model: Model,
        learn: Learn = True,
        engine: Callable[..., Engine] = CliqueTreeBP,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        """`learn` is True, False or the keys of the tables to learn. `options` go to `engine`."""
        super().__init__()
        require_engine_class(engine)
        self._tables = tables = LearnedTables(model, learn)
        self._make_engine, self._options = engine, options
        self._engine = engine(tables.model, device=device, dtype=dtype, **options)
        self._states = dict(model.states)
        self._axes = {key: table.ndim for key, table in model.tables.items()}

        # These are not buffers, which `.float()` would round and DistributedDataParallel resend.
        self._zeros = tables.vector.logs == -math.inf
        self._frozen = tables.vector.logs.masked_fill(self._zeros, 0)
        self._places = tables.learned.nonzero().flatten()
        self._rows = tables.vector.rows
        logits = self._frozen[self._places].to(self._engine.device, self._engine.dtype)
        if len(logits):
            self.logits = torch.nn.Parameter(logits)
        else:
            self.register_buffer("logits", logits, persistent=False)
        self._follow_logits()
        self._handle = operators.new_handle(self)

    def forward(
        self,
        evidence: Any = None,
        variables: Iterable[str] | None = None,
        log: bool = False,
        **given: Any,
    ) -> Posterior:
        """The posterior of each of `variables`, `[cases, states]`, by default of all."""
        return self._ask("marginals", evidence, given, variables=_names(variables), log=log)

    def log_evidence(self, evidence: Any = None, **given: Any) -> Tensor:
        """`[cases]`: log P(evidence), or a Markov network's log partition function under it."""
        return self._ask("log_evidence", evidence, given)

    def log_prob(self, evidence: Any = None, **given: Any) -> Tensor:
        """`[cases]`: `log_evidence`, less the log partition function without evidence."""
        return self._ask("log_prob", evidence, given)

    def joint(self, variables: Iterable[str], evidence: Any = None, **given: Any) -> Tensor:
        """`[cases, states of each variable...]`: the posterior of `variables` together."""
        return self._ask("joint", evidence, given, variables=_names(variables))

    def calibrate(self, evidence: Any = None, **given: Any) -> Calibration:
        """Every cluster's and sepset's belief, and every message."""
        return self._ask_outside_graph("calibrate", {"evidence": evidence, **given})

    def mpe(self, evidence: Any = None, **given: Any) -> Assignment:
        """The most probable states of all the variables together. It has no gradient."""
        with torch.no_grad():
            return self._ask_outside_graph("mpe", {"evidence": evidence, **given})

    def table(self, key: Key) -> Tensor:
        """One table as it is now, with gradients, in the form that the model has it."""
        tables = self._tables
        require_table(tables.model, key)
        logs = self._logs(self.logits)[tables.vector.span(key)].view(tables.shape(key))
        return (logs if tables.model.factors[key].log else logs.exp()).to(self._engine.dtype)

    def to_model(self) -> Model:
        """A model with the tables as they are now, in float64 on the CPU and without gradients."""
        tables = self._tables
        # A state dict can change a frozen table.
        changed = tables.learned | ((self._frozen.cpu() != tables.vector.logs) & ~self._zeros.cpu())
        keys = [key for key in tables.ties if changed[tables.vector.span(key)].any()]
        return tables.to_model(self._logs(self.logits), keys)

    def extra_repr(self) -> str:
        return f"{self._tables.model!r}, {type(self._engine).__name__}, {len(self.logits):,} logits"

    def _logs(self, logits: Tensor) -> Tensor:
        """float64 `[entries]`: the logs of all the tables."""
        logs = logits.double()
        if len(logs) < len(self._frozen):
            logs = self._frozen.index_copy(0, self._places, logs)
        logs = logs.masked_fill(self._zeros, -math.inf)
        return logs if self._rows is None else row_log_softmax(logs, self._rows)

    def _ask(self, method: str, evidence: Any, given: dict[str, Any], **options: Any) -> Any:
        given = {"evidence": evidence, **given}
        if torch.compiler.is_compiling() and (inputs := operators.split(given)) is not None:
            return self._ask_operator(method, options, *inputs)
        return self._ask_outside_graph(method, given | options)

    def _ask_outside_graph(self, method: str, given: dict[str, Any]) -> Any:
        ask = self._ask_engine
        if torch.compiler.is_compiling():
            ask = torch.compiler.disable(ask)
        return ask(method, self.logits, given)

    def _ask_engine(self, method: str, logits: Tensor, given: dict[str, Any]) -> Any:
        if torch.is_autocast_enabled(logits.device.type):
            with torch.autocast(logits.device.type, enabled=False):
                return self._ask_engine(method, logits, given)
        return getattr(self._engine, method)(**given, vector=self._vector(logits))

    def _vector(self, logits: Tensor) -> BoundVector:
        """Without gradients, normalising large tables anew could take longer than the query."""
        if (logits.requires_grad and torch.is_grad_enabled()) or is_transformed():
            return self._tables.vector.bind(self._logs(logits))
        # Compared by value, since an edit through `.data` leaves no other trace.
        values, latest = (logits, self._frozen), self._latest
        if latest is None or not all(map(_are_equal, values, latest[0])):
            with torch.inference_mode(False), torch.no_grad():
                copies = [part.clone() for part in values]
                latest = self._latest = copies, self._tables.vector.bind(self._logs(copies[0]))
        return latest[1]

    def _ask_operator(
        self,
        method: str,
        options: dict[str, Any],
        slots: list[operators.Slot],
        tensors: list[Tensor],
    ) -> Any:
        cases = []
        for (keyword, key), tensor in zip(slots, tensors, strict=True):
            if tensor.ndim > self._axes_of_one_case(keyword, key):
                cases = [tensor.shape[0]]
        names = options.get("variables")
        names = list(self._states) if names is None else names
        if not all(name in self._states for name in names):
            return self._ask_outside_graph(method, options)  # The engine words the error.
        sizes = [len(self._states[name]) for name in names]
        shape, count = (sizes if method == "joint" else []), 1
        if method == "marginals":
            shape, count = [sum(sizes)], 4 if isinstance(self._engine, LoopyBP) else 2
        description = operators.describe(method, options, slots)
        inputs, dtype = [self.logits, *tensors], self._engine.dtype
        results = operators.query(self._handle, description, inputs, cases, shape, count, dtype)
        return results[0] if count == 1 else Posterior(Columns(names, self._states), *results)

    def _axes_of_one_case(self, keyword: str, key: Key | None) -> int:
        if keyword == "tables":
            return self._axes.get(key, 0)  # type: ignore[arg-type]
        return 0 if keyword in ("evidence", "indices") and key is not None else 1

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._follow_logits()
        return self

    def _follow_logits(self) -> None:
        """Go to their device and dtype. Half precision is too coarse to infer in."""
        device, dtype = self.logits.device, torch.promote_types(self.logits.dtype, torch.float32)
        for name in ("_zeros", "_frozen", "_places", "_rows"):
            if (constant := getattr(self, name)) is not None:
                setattr(self, name, constant.to(device))
        if (device, dtype) != (self._engine.device, self._engine.dtype):
            model = self._tables.model
            self._engine = self._make_engine(model, device=device, dtype=dtype, **self._options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_latest": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = operators.new_handle(self)

    @cached_property
    def _stored_names(self) -> dict[str, Key]:
        return stored.names_of(self._tables)

    def _stored_tables(self, logits: Tensor) -> dict[str, Tensor]:
        return stored.views(self._tables, self._stored_names, logits, self._frozen)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        views = self._stored_tables(self.logits if keep_vars else self.logits.detach())
        destination.update({prefix + name: view for name, view in views.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        rest = local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, *rest)
        own = self._stored_tables(self.logits.detach())
        saved = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        missing_keys += [prefix + name for name in own if name not in saved]
        unexpected_keys += [prefix + name for name in saved if name not in own]
        faults = stored.mismatches(self._stored_names, own, saved)
        error_msgs += faults
        if not faults:
            with torch.no_grad():
                for name in own.keys() & saved.keys():
                    own[name].copy_(saved[name])


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return (first.device, first.dtype) == (second.device, second.dtype) and first.equal(second)


def _names(variables: Iterable[str] | None) -> list[str] | None:
    if variables is None:
        return None
    return [str(name) for name in ([variables] if isinstance(variables, str | int) else variables)]

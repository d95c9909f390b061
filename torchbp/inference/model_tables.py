"""A model's tables as the one vector that plans read, kept in step with the user's tensors."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchbp.graphs.elimination import Scope
from torchbp.inference.given_tables import Role
from torchbp.inference.hidden import Hidden, key_of
from torchbp.inference.results import Columns
from torchbp.inference.transfer import joined
from torchbp.models import BayesianNetwork, Model
from torchbp.models.factor import ROW_TOLERANCE, Factor, Key, check_factor
from torchbp.models.orders import state_counts
from torchbp.models.rules import Gate, Piece, pieces_of
from torchbp.plan.query import Table


@dataclass(frozen=True, eq=False)
class Structure:
    """What plans rely on. It stays the same object for as long as they stay right.

    `sizes` and `tables` go on past the model's own with the hidden variables and their CPTs. The
    key of a structured factor gives the root of its pieces.
    """

    sizes: list[int]
    tables: dict[Key, Table]
    conditional: bool  # Whether table i is the CPT of variable i.
    columns: Columns  # Of all the marginals.
    everything: tuple[int, ...]
    all_targets: tuple[Scope, ...]
    nonzero: np.ndarray  # Over the vector: false for an entry that has only ever been a constant 0.
    hidden: Hidden

    @cached_property
    def has_logs(self) -> bool:
        """Whether some table is given as logs of any size, which those of a CPT are not."""
        return not self.conditional and any(table.log for table in self.tables.values())

    def columns_of(self, variables: Sequence[int]) -> list[int]:
        """Where the states of some variables lie among all the marginals."""
        spans = list(self.columns.spans.values())
        return [spans[v][0] + state for v in variables for state in range(spans[v][1])]

    def given_tables(self, roles: Sequence[Role]) -> tuple[dict[Key, Table], list[Table], int]:
        """A call's stand-ins and likelihoods, and the columns of `per_case` that they fill."""
        stand_ins, likelihoods = {}, []
        ends = {False: len(self.nonzero), True: 0}  # Of the shared and the per-case input.
        for variables, log, replaces, per_case in roles:
            for key, scope in self._parts(variables, replaces):
                table = Table(scope, ends[per_case], per_case, log)
                ends[per_case] += math.prod([self.sizes[variable] for variable in scope])
                if key is None:
                    likelihoods.append(table)
                else:
                    stand_ins[key] = table
        return stand_ins, likelihoods, ends[True]

    def _parts(self, variables: Scope, replaces: Key | None) -> Sequence[tuple[Key | None, Scope]]:
        """The tables that lie end to end in a given tensor, each with the key that it replaces."""
        if replaces is None:
            return [(None, (variable,)) for variable in variables]
        if effects := self.hidden.effects.get(replaces):
            return [(key_of(effect), self.hidden.cpts[effect].variables) for effect in effects]
        return [(replaces, variables)]

    def table(self, key: Key) -> Table:
        table = self.tables[key]
        shape = [self.sizes[variable] for variable in table.variables]
        nonzero = self.nonzero[table.start : table.start + math.prod(shape)]
        return table if nonzero.all() else table._replace(nonzero=nonzero.reshape(shape))


class ModelTables:
    """Valid for one revision of a model. Each distinct tensor is in the vector once."""

    def __init__(self, model: Model, previous: "ModelTables | None") -> None:
        self.revision = model.revision
        self._model = model
        factors = model.factors
        conditional = isinstance(model, BayesianNetwork)
        position = {name: index for index, name in enumerate(model.variables)}.__getitem__
        sizes = state_counts(model)
        pieces = {
            key: pieces_of(factor.rule, list(map(position, factor.scope)), sizes)
            for key, factor in factors.items()
            if factor.rule is not None
        }
        kinds = dict.fromkeys([piece.table for group in pieces.values() for piece in group])
        distinct: dict[Hashable, Factor] = {
            gate: Factor((), torch.from_numpy(gate.table()), conditional=conditional)
            for gate in kinds
            if isinstance(gate, Gate)
        }
        with_entries = [f for f in factors.values() if f.rule is None or f.rule.noisy]
        distinct |= {(id(f.source), f.log, f.normalize): f for f in with_entries}
        sources = [factor.source for factor in distinct.values()]
        self._shapes = [source.shape for source in sources]
        self._lengths = np.array([1, *[source.numel() for source in sources]])
        self._sources = [torch.ones(1, dtype=torch.float64, device=_home(sources)), *sources]
        self._recipes = [(i, f.recipe) for i, f in enumerate(distinct.values(), 1) if f.recipe]
        self._zero = np.repeat(
            [0, *[-np.inf if f.log else 0 for f in distinct.values()]], self._lengths
        )
        self.holds_logs = self._zero < 0
        self._constant = np.zeros(len(self._zero), bool)

        # CPTs are renormalised, all in one operation.
        self.row_of: np.ndarray | None = None
        if any(factor.conditional for factor in distinct.values()):
            widths = np.array([1, *[shape[-1] for shape in self._shapes]])
            rows = self._lengths // widths
            self.row_of = np.repeat(np.arange(rows.sum()), np.repeat(widths, rows))
            slack = [np.inf if f.normalize else ROW_TOLERANCE for f in distinct.values()]
            self._row_slack = np.repeat([0, *slack], rows)

        starts = dict(zip(distinct, self._lengths.cumsum().tolist(), strict=False))
        strides = {key: math.prod(factor.source.shape[1:]) for key, factor in distinct.items()}
        tables = {}
        self.starts: dict[Key, int] = {}  # Of each of the model's tables, in the vector.
        for key, (scope, source, row, log, _, normalize, _, _) in factors.items():
            tie = id(source), log, normalize
            start = self.starts[key] = starts.get(tie, 1) + (row * strides[tie] if row else 0)
            tables[key] = Table(tuple(map(position, scope)), start, False, log)
        hidden = _add_pieces(tables, pieces, starts)
        visible = range(len(model.variables))
        structure = Structure(
            sizes,
            tables,
            conditional=conditional,
            columns=Columns(model.variables, model.states),
            everything=tuple(visible),
            all_targets=tuple(zip(visible)),
            nonzero=np.zeros(len(self._zero), bool),
            hidden=hidden,
        )
        if previous is not None:
            old = previous._latest[0]
            if (old.sizes, old.tables, len(old.nonzero)) == (sizes, tables, len(self._zero)):
                structure = old
        # One tuple, replaced whole, so that callers on other threads see a consistent state.
        self._latest: tuple[Structure, Tensor | None, Tensor | None] = structure, None, None

    def current(self, transformed: bool) -> tuple[Structure, Tensor, np.ndarray]:
        """The structure; the float64 vector, which is the same object while no value changes; and
        which of its entries need a gradient.

        Under a `torch.func` or forward-mode transform, any table may be differentiated.
        """
        sources = self._sources.copy() if self._recipes else self._sources
        for index, recipe in self._recipes:
            sources[index] = recipe()
        try:
            given = torch._utils._flatten_dense_tensors(sources)
        except RuntimeError:
            given = joined([source.flatten() for source in sources], _home(sources))
        structure, seen, vector = self._latest
        differentiated = given.requires_grad or transformed
        comparable = seen is not None and seen.device == given.device and not differentiated
        if comparable and vector is not None and given.equal(seen):
            return structure, vector, self._constant

        vector = self._checked_and_normalised(given)
        varying = np.repeat([transformed or s.requires_grad for s in sources], self._lengths)
        nonzero = varying if transformed else varying | (given.detach().cpu().numpy() != self._zero)
        if (nonzero & ~structure.nonzero).any():
            structure = replace(structure, nonzero=nonzero | structure.nonzero)
        self._latest = (structure, None, None) if differentiated else (structure, given, vector)
        return structure, vector, varying

    def _checked_and_normalised(self, given: Tensor) -> Tensor:
        def on_device(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=given.device)

        valid = self._shapes == [source.shape for source in self._sources[1:]]
        valid = valid and bool(((given >= on_device(self._zero)) & (given < np.inf)).all())
        if valid and self.row_of is not None:
            row_of = on_device(self.row_of)
            sums = given.new_zeros(len(self._row_slack)).index_add(0, row_of, given)
            near_one = (sums - 1).abs() <= on_device(self._row_slack)
            valid = bool((near_one & (sums > 0) & (sums < np.inf)).all())
            given = given / sums[row_of]
        if not valid:
            for key, factor in self._model.factors.items():
                check_factor(key, factor, self._model.states)
        return given


def _home(sources: Sequence[Tensor]) -> torch.device:
    """Where tables are joined. Each copy from a card would have to be waited for."""
    return next((source.device for source in sources if not source.is_cpu), torch.device("cpu"))


def _add_pieces(
    tables: dict[Key, Table], pieces: Mapping[Key, list[Piece]], starts: Mapping[Hashable, int]
) -> Hidden:
    """Put pieces in the place of each structured factor, whose table starts at its parameters."""
    hidden = Hidden()
    for key, (*cpts, root) in pieces.items():
        parameters = tables[key].start
        tables[key] = Table(root.variables, starts[root.table])
        for piece in cpts:
            variable = piece.variables[-1]
            hidden.cpts[variable] = piece
            if isinstance(piece.table, Gate):
                start = starts[piece.table]
            else:
                start = parameters + piece.table
                hidden.effects.setdefault(key, []).append(variable)
            tables[key_of(variable)] = Table(piece.variables, start)
    return hidden

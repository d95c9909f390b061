"""A picklable function from a batch of cases to the rows that `torchbp query` writes."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from uuid import UUID, uuid4

import pyarrow as pa
import torch

from torchbp.errors import ModelError, quoted, require_engine_class
from torchbp.inference import CliqueTreeBP
from torchbp.inference.cache import RecentCache
from torchbp.inference.call import parse_variables
from torchbp.inference.engine import Engine
from torchbp.io.case_table import CaseTable, without_row_labels
from torchbp.io.cases import Extras, column_names
from torchbp.io.results import posterior_rows
from torchbp.models import Model
from torchbp.models.model import require_network
from torchbp.scoring.batches import as_arrow

# A batch is scored in parts of about this many cells, which bounds the copies of its result.
_PART_CELLS = 8_000_000

# A worker unpickles a scorer anew for each task, so engines and their plans belong to the process.
_engines: RecentCache[UUID, Engine] = RecentCache(4)


class BatchScorer:
    """Call it on a batch of labels, as `map_batches` of Ray Data does, to get an Arrow table.

    That has a row for each case: the columns in `keep`, `VARIABLE=STATE` for each state of
    `targets`, by default all the variables, and `log_evidence`. An impossible case gets nulls.
    Columns in `ignore` are dropped. `options` go to `engine`, which each process makes once, for a
    copy of the model as it is now.
    """

    def __init__(
        self,
        model: Model,
        *,
        targets: Iterable[str] | None = None,
        keep: Iterable[str] = (),
        ignore: Iterable[str] = (),
        engine: Callable[..., Engine] = CliqueTreeBP,
        **options: Any,
    ) -> None:
        require_network(model, "BatchScorer")
        require_engine_class(engine)
        self._model = model.with_tables({})
        asked = parse_variables(model.variables if targets is None else targets, model, "targets=")
        self._targets = [model.variables[position] for position in asked]
        self._extras = extras = Extras(column_names(keep, "keep"), column_names(ignore, "ignore"))
        if both := [name for name in extras.keep if name in extras.ignore]:
            raise ModelError(f"The column {quoted(both[0])} is both in keep= and in ignore=.")
        options = {"dtype": torch.get_default_dtype(), **options}
        self._make_engine, self._identity = partial(engine, self._model, **options), uuid4()
        # Wrong options fail here and not in a worker, unless only the workers may have the device.
        if options.get("device") is None:
            self._make_engine()

    @property
    def engine(self) -> Engine:
        """This process's, which all copies of the scorer share."""
        return _engines.get(self._identity, self._make_engine)

    def __call__(self, batch: Any) -> pa.Table:
        """`batch` is an Arrow, pandas or Polars table, or a dict of columns."""
        extras = self._extras
        table = as_arrow(batch, extras.ignore)
        if not table.num_columns:  # An empty block may have lost its schema.
            table = pa.table({name: pa.nulls(0) for name in extras.names})
        layout = CaseTable(without_row_labels(table.column_names, extras), self._model, extras, "")
        results = sum(len(self._model.states[name]) for name in self._targets)
        step = max(1, _PART_CELLS // (1 + len(self._model.variables) + results))
        starts = range(0, max(table.num_rows, 1), step)
        parts = [self._score(layout, table.slice(start, step), start) for start in starts]
        return pa.Table.from_batches(parts)

    def _score(self, layout: CaseTable, part: pa.Table, rows_above: int) -> pa.RecordBatch:
        rows = pa.record_batch([cells.combine_chunks() for cells in part], part.column_names)

        def place(case: int) -> str:
            # Batches have no numbers, so only a kept column can lead back to the case.
            kept = [f", where {name} is {rows[i][case]}" for name, i in layout.kept.items()]
            return f"Row {rows_above + case + 1} of a batch{''.join(kept[:1])}: "

        cases = layout.cases(rows, place, None)
        indices = torch.from_numpy(cases.indices(0, cases.count, len(self._model.variables)))
        return posterior_rows(cases.kept, self.engine.marginals(indices, variables=self._targets))

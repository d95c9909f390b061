"""Evidence from a file of cases."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from torchbp.errors import EvidenceError, quoted
from torchbp.io.cases import Cases, Extras, column_names
from torchbp.io.evid import read_evid
from torchbp.io.files import FilePath, extension
from torchbp.io.source import read_source
from torchbp.models import Model
from torchbp.models.model import require_network


def load_evidence(path: FilePath, model: Model, *, ignore: Sequence[str] = ()) -> torch.Tensor:
    """State indices `[cases, variables]` in the model's order, with -1 for unobserved.

    The file is UAI evidence if its extension is ".evid", and otherwise CSV, TSV or Parquet with
    variables for columns. "-" is stdin. `ignore` names columns to drop, variables or not.
    """
    require_network(model, "load_evidence(path, model)")
    width = len(model.variables)
    ignored = Extras(ignore=column_names(ignore, "ignore"))
    indices = [cases.indices(0, cases.count, width) for cases in _read(path, model, ignored)]
    row_major = np.empty((sum(map(len, indices)), width), np.int64)
    return torch.from_numpy(np.concatenate(indices, out=row_major))


def read_cases(path: FilePath, model: Model, keep: Sequence[str] = ()) -> Iterator[Cases]:
    """The cases of a file in one or more blocks, with the cells of the columns named in `keep`."""
    return _read(path, model, Extras(keep))


def _read(path: FilePath, model: Model, extras: Extras) -> Iterator[Cases]:
    if extension(path) != ".evid":
        # Loading a model does not wait for Arrow's import.
        from torchbp.io.case_files import read_table

        yield from read_table(path, model, extras)
    elif extras.names:
        raise EvidenceError(f"{path}: UAI evidence has no column {quoted(extras.names[0])}.")
    else:
        yield read_evid(read_source(path), model)

"""The tables that are learned, as spans of one vector of logs."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from torchbp.inference import TableVector
from torchbp.models import Model
from torchbp.models.factor import Key
from torchbp.models.model import require_network, require_table

Learn = bool | Key | Iterable[Key]


def chosen_keys(model: Model, keys: Learn, what: str) -> list[Key]:
    """All the model's keys for True, none for False, and otherwise `keys`, checked."""
    if isinstance(keys, bool):
        return list(model.factors) if keys else []
    chosen = [keys] if isinstance(keys, str) or not isinstance(keys, Iterable) else list(keys)
    for key in chosen:
        require_table(model, key, place=f"In {what}: ")
    return chosen


class LearnedTables:
    """A private copy of a model, laid out as a vector. A tied table is learned if any key asks."""

    def __init__(self, model: Model, learn: Learn) -> None:
        require_network(model, "Learning")
        self.model = model.with_tables({})
        keys = chosen_keys(model, learn, "learn=")
        self.vector = TableVector(self.model, keys)
        self.learned = torch.zeros_like(self.vector.logs, dtype=torch.bool)
        """`[entries]`"""
        for key in keys:
            self.learned.numpy()[self.vector.span(key)] = True
        by_start: dict[int, list[Key]] = {}
        for key in model.factors:
            span = self.vector.span(key)
            if span.stop > span.start:  # OR, AND and parity have no parameters.
                by_start.setdefault(span.start, []).append(key)
        self.ties = {keys[0]: keys for keys in by_start.values()}
        """For each distinct table, by its first key, all the keys that share it."""

    def shape(self, key: Key) -> torch.Size:
        return self.model.tables[key].shape

    def is_learned(self, key: Key) -> bool:
        return bool(self.learned.numpy()[self.vector.span(key)].any())

    def to_model(self, logs: Tensor, keys: Iterable[Key]) -> Model:
        """A copy of the model in which the tables of `keys` come from `logs`, `[entries]`."""
        logs, tables = logs.detach().cpu(), {}
        for key in keys:
            table = logs[self.vector.span(key)].view(self.shape(key))
            tables[key] = table if self.model.factors[key].log else table.exp()
        return self.model.with_tables(tables)


def row_sums(values: Tensor, rows: Tensor) -> Tensor:
    """`[entries]`: the sum of the row that each entry is in."""
    return torch.zeros_like(values).index_add(0, rows, values).index_select(0, rows)


def row_log_softmax(logits: Tensor, rows: Tensor) -> Tensor:
    """`[entries]`: logs that sum to 1 in each row. Every row needs a finite logit."""
    constant = logits.detach()
    peaks = torch.full_like(constant, -math.inf).scatter_reduce(0, rows, constant, "amax")
    shifted = logits - peaks.index_select(0, rows)
    return shifted - row_sums(shifted.exp(), rows).log()

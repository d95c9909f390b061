"""The data that `fit` takes, as checked blocks of state indices that can be read many times."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchbp.errors import EvidenceError
from torchbp.inference import Indices
from torchbp.inference.call import Call
from torchbp.models import Model
from torchbp.models.columns import is_column, is_frame
from torchbp.models.factor import as_table, first_bad_entry

# A block has about this many cells, which bounds the memory that one step takes.
_BLOCK_CELLS = 4_000_000


class Chunk(NamedTuple):
    """Some of the cases of a stream, with their weights `[cases]` and their soft evidence."""

    evidence: Any
    weights: Any = None
    likelihoods: Any = None
    log_likelihoods: Any = None


class Source(NamedTuple):
    chunks: Callable[[], Iterable[Chunk]]
    streamed: bool  # Whether each pass reads the chunks again.


class Block(NamedTuple):
    numbers: Tensor  # [cases], counted from 0 over all the data.
    indices: Tensor  # [cases, variables]
    weights: Tensor  # float64 [cases]
    soft: dict[str, Any]  # The keywords of a query.

    def where(self, chosen: Tensor) -> "Block":
        """Only for a block without soft evidence."""
        return Block(self.numbers[chosen], self.indices[chosen], self.weights[chosen], {})


def as_shard(whole: Chunk) -> Chunk:
    """As evidence, None or `{}` is one case with nothing observed. As a shard it is no cases."""
    data, _, *soft = whole
    blank = data is None or (isinstance(data, Mapping) and not data)
    return whole._replace(evidence=[]) if blank and all(part is None for part in soft) else whole


def source_of(whole: Chunk) -> Source:
    """`whole.evidence` is evidence, an iterable of chunks, or a function that returns one."""
    data = whole.evidence
    if not _is_stream(data):
        return Source(lambda: [whole], streamed=False)
    if any(part is not None for part in whole[1:]):
        raise EvidenceError(
            "The weights and likelihoods of a stream go with each chunk: "
            "yield torchbp.Chunk(evidence, weights)."
        )
    streamed = not isinstance(data, Iterator | list | tuple)
    return Source(lambda: map(_as_chunk, data() if callable(data) else data), streamed)


def _is_stream(data: Any) -> bool:
    if isinstance(data, Chunk):
        raise EvidenceError("A Chunk belongs in a list or a stream of chunks.")
    if isinstance(data, list | tuple):
        return bool(data) and _is_batch(data[0])
    if isinstance(data, Mapping | Tensor | Indices | str | bytes | np.ndarray) or is_frame(data):
        return False
    return callable(data) or isinstance(data, Iterable)


def _is_batch(item: Any) -> bool:
    if isinstance(item, Mapping):
        return any(isinstance(value, Tensor) or is_column(value) for value in item.values())
    return isinstance(item, Tensor | Indices | list | tuple) or is_frame(item)


def _as_chunk(item: Any) -> Chunk:
    if isinstance(item, Chunk):
        return item
    # A DataLoader over a TensorDataset yields a list of tensors.
    if isinstance(item, list | tuple) and 0 < len(item) <= 2 and _is_batch(item[0]):
        return Chunk(*item)
    return Chunk(item)


def blocks(chunks: Iterable[Chunk], model: Model) -> Iterator[Block]:
    first = 0
    for chunk in chunks:
        start = first
        try:
            for block in _blocks_of(chunk, model, start):
                first += len(block.numbers)
                yield block
        except EvidenceError as error:
            if not start:
                raise
            raise EvidenceError(f"In the chunk that starts at case {start}: {error}") from None


def _blocks_of(chunk: Chunk, model: Model, first: int) -> Iterator[Block]:
    soft = {"likelihoods": chunk.likelihoods, "log_likelihoods": chunk.log_likelihoods}
    soft = {keyword: given for keyword, given in soft.items() if given is not None}
    call = Call(model, chunk.evidence, **soft)
    weights = _checked_weights(chunk.weights, call.rows)
    most_states = max(map(len, model.states.values()), default=1)
    dtype = torch.int8 if most_states <= torch.iinfo(torch.int8).max else torch.int32
    # Soft evidence is in memory already, and stays in one piece.
    step = max(1, call.rows if soft else _BLOCK_CELLS // (1 + len(model.variables)))
    for start in range(0, call.rows, step):
        stop = min(start + step, call.rows)
        indices = call.in_model_order(call.checked_indices(start, stop))
        # A copy, since a stream may fill the same tensor again.
        indices = indices.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        numbers = torch.arange(first + start, first + stop, device="cpu")
        yield Block(numbers, indices, weights[start:stop], soft)


def _checked_weights(given: Any, cases: int) -> Tensor:
    if given is None:
        return torch.ones(cases, dtype=torch.float64, device="cpu")
    # A series goes with its frame by position, whatever its index.
    given = np.asarray(given) if hasattr(given, "to_numpy") else given
    weights = as_table(given, "weights", EvidenceError).detach().to("cpu", torch.float64, copy=True)
    if weights.shape != (cases,):
        raise EvidenceError(f"weights has shape {list(weights.shape)}, but needs [{cases}].")
    if (bad := first_bad_entry(weights, log=False)) is not None:
        raise EvidenceError(
            f"Case {bad[0]}: the weight is {weights[bad].item():g}. "
            "Weights must be finite and not negative."
        )
    return weights

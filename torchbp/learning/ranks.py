"""The processes that fit one model together, each from its own shard of the data.

Every exchange starts with the same small collective, a roll call. A rank that fails answers the
next one wherever it was itself, so the others raise its error and are not left waiting.
"""

import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchbp.errors import ModelError, TorchBPError, listed, quoted, warn

Group: TypeAlias = "dist.ProcessGroup | Literal['local'] | None"
Value = TypeVar("Value")

_PATIENCE_SECONDS = 30
_EVERY_RANK = 'Every rank must call fit. To fit on one rank alone, pass group="local".'


class _Failure(NamedTuple):
    kind: type[TorchBPError]
    message: str


class Ranks:
    """All must make the same exchanges in the same order. Without a group there is one rank."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self._group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.count = 1 if group is None else dist.get_world_size(group)
        self.listening = self.count > 1
        """Whether other ranks are still there to be told of a failure."""

    def sum(self, values: Tensor) -> Tensor:
        """The same on every rank, and on the CPU."""
        if self.count == 1:
            return values
        with self._exchange():
            return self._all_reduce(values)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in their order."""
        if self.count == 1:
            return [value]
        # Pickling and unpickling can fail on one rank alone, so they stay outside the exchange.
        own = pickle.dumps(value)
        with self._exchange():
            pickles = self._all_gather(own)
        return list(map(pickle.loads, pickles))

    def first(self, values: Tensor) -> Tensor:
        """Those of rank 0."""
        return self.sum(torch.zeros_like(values) if self.rank else values)

    def require_same(self, parts: dict[str, object]) -> None:
        """The keys word each part for the error."""
        first, *others = self.gather(parts)
        for rank, other in enumerate(others, 1):
            differing = [name for name in first | other if first.get(name) != other.get(name)]
            if differing:
                raise ModelError(
                    f"Ranks {self._name(0)} and {self._name(rank)} differ in {listed(differing)}. "
                    "All ranks must give fit the same model and options. To fit each rank's data "
                    'by itself, pass group="local".'
                )

    def roll_call(self, own: Exception | None = None) -> None:
        """Wait for all the ranks, and raise if any has failed. `own` is this rank's failure."""
        self.listening = False
        try:
            failed = self._all_reduce(torch.tensor([int(own is not None)], device="cpu")).item()
        except RuntimeError as error:
            error.add_note(f"fit lost touch with another rank. {_EVERY_RANK}")
            raise
        if failed:
            self._raise(self._all_gather(None if own is None else _failure_of(own)), own)
        self.listening = True

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        self.roll_call()
        self.listening = False  # A collective that breaks leaves the group unusable.
        yield
        self.listening = True

    def _raise(self, failures: list[_Failure | None], own: Exception | None) -> None:
        if own is not None and (len(set(failures)) == 1 or not isinstance(own, TorchBPError)):
            raise own
        rank = self.rank if own is not None else next(i for i, f in enumerate(failures) if f)
        failure = failures[rank]
        assert failure is not None
        raise failure.kind(f"On rank {self._name(rank)}: {failure.message}") from own

    def _name(self, rank: int) -> int:
        """The number by which the whole job knows a rank of this group."""
        return dist.get_process_group_ranks(self._group)[rank]

    def _all_reduce(self, values: Tensor) -> Tensor:
        total = values.to(device_for(dist.get_backend_config(self._group)), copy=True)
        dist.all_reduce(total, group=self._group)
        return total.cpu()

    def _all_gather(self, value: Any) -> list[Any]:
        values = [None] * self.count
        dist.all_gather_object(values, value, self._group)
        return values


def device_for(backends: str) -> str:
    """Where a group such as "cpu:gloo,cuda:nccl" takes tensors. NCCL takes none on the CPU."""
    devices = [pair.partition(":")[0] for pair in backends.split(",")]
    return "cpu" if "cpu" in devices else devices[0]


@contextmanager
def together(group: Group) -> Iterator[Ranks]:
    """A block that every rank of `group` enters, and that raises on all if it raises on one."""
    ranks = Ranks(_process_group(group))
    if ranks.count > 1:
        waiting = f"fit has waited {_PATIENCE_SECONDS} s for the other ranks. {_EVERY_RANK}"
        reminder = Timer(_PATIENCE_SECONDS, logging.getLogger("torchbp").warning, [waiting])
        reminder.start()
        try:
            ranks.roll_call()
        finally:
            reminder.cancel()
    try:
        yield ranks
    except Exception as error:
        if ranks.listening:
            ranks.roll_call(error)
        raise
    if ranks.listening:
        ranks.roll_call()


def _process_group(group: Any) -> "dist.ProcessGroup | None":
    if isinstance(group, str) and group == "local":
        return None
    if group is None:
        if dist.is_available() and dist.is_initialized():
            return dist.group.WORLD
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            warn(
                "torchrun started this process, but it has joined no process group, so fit sees "
                "only this rank's data. Call torch.distributed.init_process_group first, or pass "
                'group="local".'
            )
        return None
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise ModelError(
            f'group must be "local" or a process group that this rank is in, not {quoted(group)}.'
        )
    return group


def _failure_of(error: Exception) -> _Failure:
    if type(error).__module__ == TorchBPError.__module__ and isinstance(error, TorchBPError):
        return _Failure(type(error), str(error))
    return _Failure(TorchBPError, f"{type(error).__name__}: {error}")

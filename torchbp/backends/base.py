"""What every backend takes and gives."""

import math
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch


class Arithmetic(IntEnum):
    """How numbers are held. Each reaches further below 1 than the last, and costs more."""

    PLAIN = 0  # As they are. Nothing notices an underflow, so every case counts as having had one.
    SCALED = 1  # Each operand has a power of two for each case, and its smallest entry is watched.
    WIDE = 2  # Each entry carries its own magnitude, and nothing underflows.


class Precision(NamedTuple):
    arithmetic: Arithmetic
    dtype: torch.dtype


class Inputs(NamedTuple):
    """The inputs of a plan, as `torchbp.plan.steps` describes them."""

    shared: torch.Tensor  # float64 [entries]. Never edited, so a backend may cache by its identity.
    per_case: torch.Tensor | None  # [cases, columns], in the precision's dtype
    indices: torch.Tensor  # [cases, columns] of signed integers; one out of range matches no state


class Outputs(NamedTuple):
    """Contiguous tensors for a backend to fill, the first two in the precision's dtype."""

    marginals: torch.Tensor  # [cases, columns], NaN for an impossible case
    log_total: torch.Tensor  # [cases]
    sure: torch.Tensor  # bool [cases]: false where an underflow may have changed the answer
    # Of message passing alone, [cases]: the sweeps run, negative if the last did not converge.
    sweeps: torch.Tensor | None = None
    # Of a gradient plan alone, float64 [columns]: the shared gradient of the sure cases together.
    gradient: torch.Tensor | None = None

    def settled(self) -> torch.Tensor:
        """bool `[cases]`: those that are sure and possible."""
        return self.sure & (self.log_total > -math.inf)


class Request(NamedTuple):
    precision: Precision
    log: bool  # Whether to write the logs of the marginals.
    # Whether the shared tables are CPTs and the per-case ones likelihoods, and absolute accuracy
    # is enough. An underflow is then harmless in a case whose evidence is likely enough.
    bounded: bool
    differentiable: bool  # Whether autograd records the run.


class Executable(Protocol):
    """A plan made ready for one backend."""

    plain_pays: bool  # Whether plain arithmetic is enough faster than scaled to be worth a try.

    def working_bytes(self, cases: int, request: Request, memory_limit: int) -> int:
        """What `run` would allocate. It passes the limit only if a single case does."""

    def multiply_adds(self) -> int:
        """How many one case takes."""

    def run(self, inputs: Inputs, outputs: Outputs, request: Request, memory_limit: int) -> bool:
        """Fill `outputs`. Returns true only if every case is sure and possible."""


class Sweeping(NamedTuple):
    """A message's change is the largest in any entry, either as it is or as a share of its edge's
    belief. The second counts where a tiny entry meets a large one in the message coming back."""

    most: int
    damping: float
    tolerance: float  # A case stops after a sweep that changes no message by this much.
    resumable: bool  # Whether to return the messages, for the cases that have not stopped.


class PassingExecutable(Protocol):
    """Message passing made ready for one backend."""

    plain_pays: bool

    def working_bytes(self, request: Request, cases: int = 1) -> tuple[int, int]:
        """The least that `run` needs in all, and what each further case adds to that."""

    def multiply_adds(self) -> int:
        """How many one sweep of one case takes."""

    def run(
        self,
        inputs: Inputs,
        messages: torch.Tensor | None,
        outputs: Outputs,
        request: Request,
        sweeping: Sweeping,
        memory_limit: int,
    ) -> torch.Tensor | None:
        """Fill `outputs`, with zeros in place of NaN.

        Messages, given and returned, are `[cases, entries]` as the state holds them: normalised,
        and as logs in wide arithmetic. None stands for uniform ones. A backend may return wide
        messages in a form of its own, which it takes back.
        """


class Trip(NamedTuple):
    """How the forward pass of message passing went, and the derivatives of its results."""

    sweeps: torch.Tensor  # [cases]. Neighbours share a block, so they should have similar counts.
    damping: float
    log: bool
    seeds: torch.Tensor  # [cases, 1 + marginal columns], or just the log total's


class ReversalExecutable(Protocol):
    """The gradient of message passing, in float64."""

    arithmetics: tuple[Arithmetic, ...]  # Those that it offers, cheapest first.

    def least_bytes(self, shared_entries: int, sweeps: int) -> int: ...

    def run(
        self,
        inputs: Inputs,
        messages: torch.Tensor | None,
        trip: Trip,
        arithmetic: Arithmetic,
        memory_limit: int,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The derivatives with respect to `shared`, summed over the sure cases; those with respect
        to `per_case` and then any wanted `messages`; and which cases are sure."""


def least_trusted_total(smallest: float, multiply_adds: int, dtype: torch.dtype) -> float:
    """The P(evidence) above which underflows at `smallest` move no marginal by more than rounding.

    In a product of CPTs and likelihoods of at most 1, every partial sum and every derivative is at
    most 1. So each lost term takes less than `smallest` from P(evidence), or from any part of it.
    """
    return smallest * max(multiply_adds, 1) / torch.finfo(dtype).eps

"""Which backend serves a call. Each is imported on first use: Numba takes a third of a second."""

from importlib.util import find_spec

import numpy as np
import torch

from torchbp.backends.base import Executable, PassingExecutable, ReversalExecutable
from torchbp.errors import BackendError, listed, quoted
from torchbp.plan.passing import Passing
from torchbp.plan.reversal import Wanted
from torchbp.plan.steps import Plan

BACKENDS = ("auto", "einsum", "numba", "triton")


def choose_backend(asked: str, device: torch.device, torch_only: str | None = None) -> str:
    """The fastest backend that can serve a call, or the one named.

    `torch_only` names what the call needs that only plain torch can compute, if anything.
    """
    if asked not in BACKENDS:
        raise BackendError(f"{quoted(asked)} is not a backend. They are {listed(BACKENDS)}.")
    if asked == "auto":
        # Triton is not the default on CUDA until `pytest -m cuda` has passed on a real card.
        return "numba" if device.type == "cpu" and torch_only is None else "einsum"
    if asked == "einsum":
        return asked
    cannot = f"compute {torch_only}" if torch_only else _obstacle(asked, device)
    if cannot:
        raise BackendError(f'The {asked} backend cannot {cannot}. Use backend="auto" or "einsum".')
    return asked


def _obstacle(backend: str, device: torch.device) -> str | None:
    if backend == "numba":
        return None if device.type == "cpu" else f"run on {device}"
    if find_spec("triton") is None:
        return "run without the triton package, which comes with torch's CUDA build for Linux"
    from triton import knobs

    if device.type == "cuda" or (device.type == "cpu" and knobs.runtime.interpret):
        return None
    return f'run on {device}: it needs device="cuda", or TRITON_INTERPRET=1 to imitate one'


def executable_for(plan: Plan, backend: str, scratch: list[np.ndarray]) -> Executable:
    """`scratch` holds idle workspaces, which the CPU's plans share."""
    if backend == "numba":
        from torchbp.backends.fused.executable import FusedExecutable

        return FusedExecutable(plan, scratch)
    if backend == "triton":
        from torchbp.backends.triton.executable import TritonExecutable

        return TritonExecutable(plan)
    from torchbp.backends.einsum.executable import EinsumExecutable

    return EinsumExecutable(plan)


def passing_executable_for(passing: Passing, backend: str) -> PassingExecutable:
    if backend == "numba":
        from torchbp.backends.fused.passing import FusedPassing

        return FusedPassing(passing)
    if backend == "triton":
        from torchbp.backends.triton.passing import TritonPassing

        return TritonPassing(passing)
    from torchbp.backends.einsum.passing import EinsumPassing

    return EinsumPassing(passing)


def reversal_for(passing: Passing, wanted: Wanted, backend: str) -> ReversalExecutable:
    """The einsum backend has none, since autograd records it."""
    if backend == "triton":
        from torchbp.backends.triton.reversal import TritonReversal

        return TritonReversal(passing, wanted)
    from torchbp.backends.fused.reversal import FusedReversal

    return FusedReversal(passing, wanted)

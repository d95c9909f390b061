"""What to time, timing it, and the check that comes before."""

import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def backends_on(device: torch.device) -> list[str]:
    """Those worth timing, the fused one first."""
    if device.type == "cpu":
        return ["numba", "einsum"]
    return ["triton", "einsum"] if device.type == "cuda" and find_spec("triton") else ["einsum"]


def fastest(device: torch.device) -> dict[str, Any]:
    """An engine's options. On a card, "auto" would pass over `triton`."""
    return {"device": device, "backend": backends_on(device)[0]}


def timed(call: Callable[[], Result], device: torch.device) -> tuple[Result, float]:
    """The seconds run until the device has finished."""
    start = time.perf_counter()
    result = call()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return result, time.perf_counter() - start


def best_seconds(call: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    """The shortest of several calls, after one to warm up. Freeing the result is not timed."""
    return min([timed(call, device)[1] for _ in range(1 + repeats)][1:])


def number(figure: float | None) -> str:
    return "-" if figure is None else f"{float(f'{figure:.3g}'):,.12g}"


def agree(found: object, expected: torch.Tensor, tolerance: float) -> bool:
    """Whether the leading rows of two sets of marginals match."""
    rows = torch.as_tensor(found)[: len(expected)].cpu()
    return bool(((rows - expected[: len(rows)]).abs() <= tolerance).all())

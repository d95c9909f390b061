"""Taking inputs to the engine's device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Inputs go to a card in pieces of this many cells. The host prepares one while the last is in
# flight, and the pinned memory, which torch never hands back, stays small.
_PIECE_CELLS = 2**23


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """On the current stream. The caller may overwrite `tensor` as soon as this returns."""
    if device.type != "cuda" or not tensor.is_cpu or tensor.numel() > _PIECE_CELLS:
        return tensor.to(device)
    # Torch keeps a pinned block out of use until the copies from it have finished.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


def joined(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    """Along the last axis, with one copy for all those that are on the host."""
    on_host = [] if device.type == "cpu" else [part for part in parts if part.is_cpu]
    if len(on_host) > 1:
        widths = [part.shape[-1] for part in on_host]
        moved = iter(to_device(torch.cat(on_host, -1), device).split(widths, -1))
        parts = [next(moved) if part.is_cpu else part for part in parts]
    parts = [to_device(part, device) for part in parts]
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


def streamed(
    read: Callable[[int, int], Tensor], start: int, stop: int, columns: int, device: torch.device
) -> Tensor:
    """`read(start, stop)` on `device`, for rows that come from the host."""
    length = max(1, _PIECE_CELLS // max(columns, 1))
    if device.type != "cuda" or stop - start <= length:
        return to_device(read(start, stop), device)
    spans = [(first, min(first + length, stop)) for first in range(start, stop, length)]
    return torch.cat([to_device(read(*span), device) for span in spans])

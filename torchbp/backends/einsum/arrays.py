"""A plan's arrays of indices, on the devices where it runs."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

OnDevice = Callable[[np.ndarray], Tensor]


class DeviceArrays:
    """They go to a device together, in one copy, and stay there."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        self._arrays = {id(array): array for array in arrays}
        self._copies: dict[torch.device, dict[int, Tensor]] = {}

    def on(self, device: torch.device) -> OnDevice:
        """From each of the arrays to its copy."""
        # A CUDA graph holds their addresses, so the first copies must never be replaced.
        copies = self._copies.get(device) or self._copies.setdefault(device, self._copied(device))
        return lambda array: copies[id(array)]

    # Autograd may need to save them later, and cannot save what inference mode made.
    @torch.inference_mode(False)
    def _copied(self, device: torch.device) -> dict[int, Tensor]:
        flat = [np.empty(0, np.int64), *[array.ravel() for array in self._arrays.values()]]
        # The copy blocks, so that any stream may read it afterwards.
        _, *parts = torch.from_numpy(np.concatenate(flat)).to(device).split(list(map(len, flat)))
        return {
            key: part if array.ndim == 1 else part.view(array.shape)
            for (key, array), part in zip(self._arrays.items(), parts, strict=True)
        }

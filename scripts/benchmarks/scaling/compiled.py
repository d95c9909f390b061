"""The `einsum` backend with its plans under `torch.compile`, and all else as it is."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from torchbp.backends.base import Request
from torchbp.backends.einsum.executable import EinsumExecutable
from torchbp.backends.einsum.replay import Replays, Work


class CompiledPlans:
    """For one task. Each plan is traced to one flat graph of fixed shapes, which suits the compiler
    best. It is known by those shapes, because `fit` makes the same plan anew for each call."""

    def __init__(self, compiler: str) -> None:
        self._compiler = compiler
        self._graphs: dict[Hashable, Callable[..., Any]] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        plain_answer = EinsumExecutable.answer

        def without_gradients(
            _: Replays, key: Hashable, work: Work, inputs: Any, *rest: Any
        ) -> Any:
            return self._run(key, work, inputs)

        def answer(executable: EinsumExecutable, request: Request, *inputs: Tensor) -> Any:
            work = partial(plain_answer, executable, request)
            return self._run(request, work, inputs) if request.differentiable else work(*inputs)

        with (
            patch.object(Replays, "run", without_gradients),
            patch.object(EinsumExecutable, "answer", answer),
        ):
            yield

    def _run(self, key: Hashable, work: Work, inputs: Sequence[Tensor]) -> Any:
        from torch.fx.experimental.proxy_tensor import make_fx

        key = key, *[(given.shape, given.stride(), given.dtype) for given in inputs]
        if key not in self._graphs:
            with torch.no_grad():
                samples = [given.detach() for given in inputs]
                work(*samples)  # Takes the plan's constants to the device, outside the graph.
                graph = make_fx(lambda *given: tuple(work(*given)))(*samples)
            self._graphs[key] = torch.compile(
                graph, backend=self._compiler, fullgraph=True, dynamic=False
            )
        return self._graphs[key](*inputs)

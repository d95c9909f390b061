"""The one bridge between autograd and the fused backends."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbp.backends.base import Inputs
from torchbp.inference.machine import is_transformed


class Route(NamedTuple):
    """Three ways through one computation, whose results are the marginals and the log totals."""

    forward: Callable[[Inputs], tuple[Tensor, Tensor]]
    # From the results' derivatives, `[cases, 1 + marginal columns]` or just `[cases, 1]`, to those
    # of `shared` and `per_case`. The flag says whether the latter is needed.
    backward: Callable[[Inputs, Tensor, bool], tuple[Tensor, Tensor | None]]
    # The same results in plain torch, for derivatives that will be differentiated again.
    recorded: Callable[[Inputs], tuple[Tensor, Tensor]]


def across_bridge(route: Route, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Keeps only the inputs for the backward pass, which computes the rest again."""
    shared, per_case = (p.clone() if p is not None and p.is_inference() else p for p in inputs[:2])
    # A loader may refill its buffer of indices before the backward pass.
    return _Bridge.apply(route, shared, per_case, inputs.indices.clone())


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, *inputs: Any) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        flat, log_total = route.forward(_detached(Inputs(*inputs)))
        ctx.route, ctx.impossible = route, log_total == -math.inf
        return flat, log_total

    @staticmethod
    def backward(ctx: Any, *derivatives: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, needed = Inputs(*ctx.saved_tensors), ctx.needs_input_grad[1:3]
        of_flat, of_total = derivatives
        if of_flat is None and of_total is None:
            return None, None, None, None
        if torch.is_grad_enabled() or is_transformed():
            return None, *_through_torch(ctx.route, inputs, derivatives, needed), None

        if of_total is None:
            of_total = torch.zeros_like(ctx.impossible, dtype=torch.float32)
        seeds = of_total[:, None]
        seeds = seeds if of_flat is None else torch.cat([seeds, of_flat], 1)
        spoilt = None
        # Torch's threads, once woken, would spin and take the cores from the kernel's.
        if not math.isfinite(seeds.numpy().sum(dtype=float) if seeds.is_cpu else seeds.sum()):
            spoilt = ~seeds.isfinite().all(1)
            seeds = seeds.masked_fill(spoilt[:, None], 0)
            spoilt &= ~ctx.impossible
        shared, per_case = ctx.route.backward(_detached(inputs), seeds, needed[1])
        if spoilt is not None and spoilt.any():
            # As anywhere in torch, a derivative that is not finite shows in all that it reaches.
            shared = shared + math.nan
            per_case = None if per_case is None else per_case.masked_fill(spoilt[:, None], math.nan)
        return None, shared if needed[0] else None, per_case, None


def _detached(inputs: Inputs) -> Inputs:
    """A constant `shared` stays the same object, by which backends know it."""
    shared, per_case, indices = inputs
    shared = shared.detach() if shared.requires_grad else shared
    return Inputs(shared, None if per_case is None else per_case.detach(), indices)


def _through_torch(
    route: Route, inputs: Inputs, derivatives: tuple[Tensor | None, ...], needed: tuple[bool, ...]
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view stands for each input, in case one of them was computed from the other.
        shared, per_case = (part if part is None else part.view_as(part) for part in inputs[:2])
        assert shared is not None
        results = route.recorded(Inputs(shared, per_case, inputs.indices))
    pairs = [
        (r, d.to(r.dtype))
        for r, d in zip(results, derivatives, strict=True)
        if d is not None and r.requires_grad
    ]
    sources = [
        part
        for part, need in zip((shared, per_case), needed, strict=True)
        if need and part is not None
    ]
    if not pairs:
        return [None, None]
    outputs, seeds = zip(*pairs, strict=True)
    found = iter(
        torch.autograd.grad(outputs, sources, seeds, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if need else None for need in needed]

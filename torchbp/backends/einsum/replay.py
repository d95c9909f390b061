"""Replaying repeated work as CUDA graphs, where launching kernels takes longer than running them.

A graph reads its own copy of every input, tables included, and its results are copied out. So it
never holds a value that could go stale, and a later replay never changes an earlier result.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from time import monotonic
from weakref import WeakSet

import torch
from torch import Tensor

from torchbp.collector import no_cycle_collection

# Changes none of its inputs, and never waits for the card.
Work = Callable[..., tuple[Tensor, ...]]

# Recording costs a few plain runs, so it waits for this many calls of one shape. A shape whose
# graph was dropped waits until its calls have multiplied by as much, which bounds the waste.
_CALLS_BEFORE_RECORDING = 4
# Work on more memory than this keeps a card busy without a graph.
_MOST_GRAPH_BYTES = 2**27
# Each graph has a pool of its own, which torch fills in large blocks.
_LEAST_GRAPH_BYTES = 2**24
_MOST_BYTES_IN_ALL = 2**29
_MOST_SHAPES = 256


class _Graph:
    def __init__(self, work: Work, inputs: Sequence[Tensor], size: float) -> None:
        self.size, self.last_used = size, monotonic()
        self._lock, self._finished = threading.Lock(), torch.cuda.Event()
        self._graph = torch.cuda.CUDAGraph()
        self._inputs = [given.clone(memory_format=torch.contiguous_format) for given in inputs]
        side = _side_stream(inputs[0].device)
        # Some kernels are compiled at their first launch, which cannot be recorded.
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            work(*self._inputs)
        torch.cuda.current_stream().wait_stream(side)
        # The collector could destroy some other graph, which would spoil the recording.
        with (
            no_cycle_collection(),
            torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"),
        ):
            self._outputs = work(*self._inputs)

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        stream, self.last_used = torch.cuda.current_stream(), monotonic()
        # The lock orders the threads that share the buffers, and the event orders their streams.
        with self._lock:
            stream.wait_event(self._finished)
            for buffer, given in zip(self._inputs, inputs, strict=True):
                buffer.copy_(given).record_stream(stream)
            self._graph.replay()
            results = tuple([output.clone() for output in self._outputs])
            self._finished.record(stream)
        return results


@dataclass(eq=False)
class _Shape:
    calls: int = 0
    due: int = _CALLS_BEFORE_RECORDING
    graph: _Graph | None = None


# Of the whole process. Only the main thread records, so only it goes through them.
_recorded: WeakSet[_Shape] = WeakSet()


class Replays:
    """The graphs of one plan, which go when it does."""

    def __init__(self) -> None:
        self._shapes: dict[Hashable, _Shape] = {}

    def run(
        self,
        key: Hashable,
        work: Work,
        inputs: Sequence[Tensor],
        working_bytes: Callable[[], float],
        memory_limit: int,
    ) -> tuple[Tensor, ...]:
        """`work(*inputs)` without gradients. `key` names all that it depends on but its inputs."""
        if not inputs[0].is_cuda or torch.compiler.is_compiling():
            return work(*inputs)
        # Buffers made in inference mode could not be refilled outside it.
        with torch.cuda.device(inputs[0].device), torch.inference_mode(False), torch.no_grad():
            if torch.cuda.is_current_stream_capturing():
                return work(*inputs)
            shape = self._shape((key, *[(given.shape, given.dtype) for given in inputs]))
            shape.calls += 1
            if shape.graph is None and shape.calls >= shape.due and _may_record():
                shape.due = _CALLS_BEFORE_RECORDING * shape.calls
                size = working_bytes() + sum([given.nbytes for given in inputs])
                if size <= min(memory_limit, _MOST_GRAPH_BYTES):
                    _make_room(size := max(size, _LEAST_GRAPH_BYTES))
                    shape.graph = _Graph(work, inputs, size)
                    _recorded.add(shape)
            graph = shape.graph
            return work(*inputs) if graph is None else graph(inputs)

    def _shape(self, key: Hashable) -> _Shape:
        if len(self._shapes) > _MOST_SHAPES:
            self._shapes = {k: shape for k, shape in self._shapes.copy().items() if shape.graph}
        return self._shapes.setdefault(key, _Shape())


def _may_record() -> bool:
    """While one thread records, another fails if it synchronises the card or draws random numbers
    on it. So the main thread records, and only beside daemons and torchbp's own workers."""
    main = threading.main_thread()
    return threading.current_thread() is main and all(
        thread is main or thread.daemon or thread.name.startswith("torchbp")
        for thread in threading.enumerate()
    )


def _make_room(size: float) -> None:
    """Drop the graphs that were used least recently."""
    held = [(shape, shape.graph) for shape in _recorded if shape.graph]
    for shape, graph in sorted(held, key=lambda pair: -pair[1].last_used):
        size += graph.size
        if size > _MOST_BYTES_IN_ALL:
            shape.graph = None


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

"""A CUDA card, simulated on the CPU.

A tensor is on the card if its storage is marked so. It then says that its device is cuda:0, and is
held to CUDA's rules: no mixing with host tensors, no NumPy, no use on two streams without an order
between them, and no waiting or copying from the host while a graph is recorded. Values are computed
by the CPU's kernels, so nothing here says how CUDA's own kernels behave.
"""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.checkpoint import _allowed_determinism_checks_to_fns

CUDA = torch.device("cuda", 0)
# What torch makes from nothing inside an operation lies with whatever it meets.
HOST, PINNED, CARD, EITHER = "host", "pinned", "card", "either"

_CLAIMS = {"device": CUDA, "is_cuda": True, "is_cpu": False}

aten = torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_TAKE_HOST_SCALARS = {aten.fill_, aten.masked_fill_, aten.index_fill_, *_INDEXING}
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_CUBLAS = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.baddbmm}


class Upload(NamedTuple):
    bytes: int
    asynchronous: bool  # Whether it was from pinned memory and did not block.


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "place", HOST)


def _put(tensor, place):
    tensor.untyped_storage().place = place
    return tensor


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


class Stream:
    """`clock` counts each stream's operations that are sure to come before this one's next."""

    def __init__(self, device=None):
        self.clock = Counter()

    def wait_event(self, event):
        self.clock |= event.clock

    wait_stream = wait_event


class Event:
    def __init__(self):
        self.clock = Counter()

    def record(self, stream):
        self.clock = stream.clock.copy()


class Graph:
    """Runs the recorded operations again on the very same tensors."""

    def __init__(self, card):
        self.card, self.operations = card, []

    def replay(self):
        self.card.replays += 1
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            for operation, arguments, keywords, results in self.operations:
                self.card.launch(_tensors(arguments), results)
                fresh = _tensors([operation(*arguments, **keywords)])
                for result, value in zip(results, fresh, strict=True):
                    result.copy_(value)


class _Thread(threading.local):
    stream = recording = None


class Card:
    def __init__(self, free_bytes=2**36):
        self.free_bytes, self.total_bytes = free_bytes, 2**36
        self.default_stream, self._finished, self._thread = Stream(), Counter(), _Thread()
        self._lock = threading.RLock()
        self.recordings = 0
        self.count_afresh()

    def count_afresh(self):
        self.waits = self.launches = self.replays = self.memory_questions = 0
        self.uploads, self.streams = [], set()

    @contextmanager
    def installed(self):
        run_backward = torch.autograd._engine_run_backward

        def backward(*arguments, **keywords):
            # A checkpoint runs Python code again from within the backward pass.
            with _Functions(self):
                return run_backward(*arguments, **keywords)

        stand_ins = patch.multiple(
            torch.cuda,
            CUDAGraph=lambda: Graph(self),
            Event=Event,
            Stream=Stream,
            current_stream=self.current_stream,
            device=nullcontext,
            graph=self.graph,
            is_current_stream_capturing=lambda: self._thread.recording is not None,
            mem_get_info=self._memory,
            memory_stats_as_nested_dict=lambda device: {
                key: {"all": {"current": 0}} for key in ["reserved_bytes", "allocated_bytes"]
            },
            stream=self.stream,
        )
        with ExitStack() as stack:
            stack.enter_context(stand_ins)
            # A checkpoint notes devices from within an operation, where the card does not show.
            stack.enter_context(patch.dict(_allowed_determinism_checks_to_fns, default=place_of))
            stack.enter_context(patch.object(Tensor, "record_stream", lambda tensor, stream: None))
            stack.enter_context(patch.object(torch.autograd, "_engine_run_backward", backward))
            stack.enter_context(self.in_this_thread())
            yield self

    @contextmanager
    def in_this_thread(self):
        with _Functions(self), _Operations(self):
            yield

    def current_stream(self, device=None):
        return self._thread.stream or self.default_stream

    @contextmanager
    def stream(self, stream):
        previous, self._thread.stream = self._thread.stream, stream
        try:
            yield
        finally:
            self._thread.stream = previous

    @contextmanager
    def graph(self, graph, stream=None, capture_error_mode="global"):
        self._refuse_while_recording("record another graph")
        self.recordings += 1
        self._thread.recording = graph
        try:
            with self.stream(stream or Stream()):
                yield
        finally:
            self._thread.recording = None
        # Recording computes nothing.
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            for *_, results in graph.operations:
                for result in results:
                    result.untyped_storage().fill_(0x55)

    def wait(self):
        self._refuse_while_recording("wait for the card")
        with self._lock:
            self.waits += 1
            self._finished |= self.current_stream().clock

    def upload(self, tensor, non_blocking=False):
        self._refuse_while_recording("copy from the host")
        self.uploads.append(Upload(tensor.nbytes, non_blocking and place_of(tensor) == PINNED))
        if not self.uploads[-1].asynchronous:
            self.wait()

    def launch(self, read, written):
        """Refuse a kernel that could run at the same time as another with which it conflicts."""
        stream = self.current_stream()
        with self._lock:
            self.streams.add(stream)
            stream.clock |= self._finished
            stream.clock[stream] += 1
            for tensors, writes in (read, False), (written, True):
                for tensor in tensors:
                    uses = vars(tensor.untyped_storage()).setdefault("uses", {})
                    for (other, wrote), time in uses.items():
                        if (writes or wrote) and stream.clock[other] < time:
                            raise RuntimeError("Two streams use one tensor in no certain order.")
                    uses[stream, writes] = stream.clock[stream]

    def operate(self, operation, arguments, keywords):
        given = _tensors([*arguments, *keywords.values()])
        places = [place_of(tensor) for tensor in given]
        on_card, recording = CARD in places, self._thread.recording
        if operation.is_view:
            return operation(*arguments, **keywords)
        place = CARD if on_card else EITHER if set(places) <= {EITHER} else HOST
        if on_card:
            self._check_mixing(operation, arguments, given, places)
        answer = operation(*arguments, **keywords)
        results = _tensors([answer])
        for result in results:
            if not operation._schema.is_mutable or place_of(result) == EITHER:
                _put(result, place)
        if recording and place != HOST:
            if operation.overloadpacket in _CUBLAS:
                self._refuse_while_recording("use cuBLAS, whose workspace all graphs share")
            recording.operations.append((operation, arguments, keywords, results))
        elif on_card:
            self.launches += 1
            self.launch([tensor for tensor in given if place_of(tensor) == CARD], results)
        if on_card and _waits(operation, given):
            self.wait()
        return answer

    def _check_mixing(self, operation, arguments, given, places):
        packet = operation.overloadpacket
        for position, (tensor, place) in enumerate(zip(given, places, strict=True)):
            if place in (CARD, EITHER):
                continue
            scalars = packet in _TAKE_HOST_SCALARS or torch.Tag.pointwise in operation.tags
            changed = position == 0 and (operation._schema.is_mutable or packet in _INDEXING)
            if packet is aten.copy_:
                self.upload(tensor) if position else self.wait()
            elif packet in _INDEXING and any(tensor is index for index in arguments[1]):
                self.upload(tensor)
            elif tensor.ndim or changed or not scalars:
                raise RuntimeError(f"{operation} got tensors on both cuda:0 and the cpu.")

    def _memory(self, device):
        self.memory_questions += 1
        return self.free_bytes, self.total_bytes

    def _refuse_while_recording(self, what):
        if self._thread.recording is not None:
            raise RuntimeError(f"A graph that is being recorded cannot {what}.")


@cache
def _is_composite(operation):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), _COMPOSITE)


def _waits(operation, given):
    if operation.overloadpacket in _INDEXING:
        return any(index.dtype == torch.bool for index in given[1:2])
    return not _DATA_DEPENDENT.isdisjoint(operation.tags)


class _Operations(TorchDispatchMode):
    """Sees each kernel, those of the backward pass included."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Importing the compiler would take seconds.

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunction():
            # In inference mode, an operation that is made of others arrives whole.
            if _is_composite(operation):
                with self:
                    return operation._op_dk(_COMPOSITE, *arguments, **(keywords or {}))
            return self.card.operate(operation, arguments, keywords or {})


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, card, place, non_blocking):
        context.way_back = card, CARD if place == HOST else HOST, False
        moved = _put(tensor.clone(), place)
        if place == CARD:
            card.launch([], [moved])
            card.upload(tensor, non_blocking)
        else:
            card.wait()
        return moved

    @staticmethod
    def backward(context, gradient):
        return _Move.apply(gradient, *context.way_back), None, None, None


class _Functions(TorchFunctionMode):
    """Sees each call from Python, and hides the card from the CPU build of torch."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords, name = dict(keywords or {}), function.__name__
        given = _tensors([*arguments, *keywords.values()])
        on_card = any(place_of(tensor) == CARD for tensor in given)
        if on_card and name == "__get__" and function.__self__.__name__ in _CLAIMS:
            return _CLAIMS[function.__self__.__name__]
        if name in ("to", "cpu", "cuda"):
            return self._to(arguments[0], *(arguments[1:] if name == "to" else [name]), **keywords)
        if on_card and name in ("numpy", "__array__", "tolist"):
            if name != "tolist" and not keywords.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy.")
            arguments = self._to(arguments[0].detach(), "cpu"), *arguments[1:]

        device = keywords.get("device")
        place = CARD if on_card else HOST
        if device is not None:
            place = CARD if torch.device(device).type == "cuda" else HOST
            keywords["device"] = "cpu"
        if keywords.pop("pin_memory", False):
            place = PINNED
        result = function(*arguments, **keywords)
        if name in ("tensor", "as_tensor", "new_tensor"):
            return self._to(result, CUDA if place == CARD else "cpu")
        for made in _tensors([result]):
            if device is not None or place == PINNED or place_of(made) == EITHER:
                _put(made, place)
        return result

    def _to(self, tensor, *targets, device=None, dtype=None, non_blocking=False, **keywords):
        for target in targets:
            if isinstance(target, Tensor):
                device, dtype = CUDA if place_of(target) == CARD else "cpu", target.dtype
            elif isinstance(target, torch.dtype):
                dtype = target
            elif isinstance(target, str | torch.device):
                device = target
        to_card = device is not None and torch.device(device).type == "cuda"
        if device is not None and to_card != (place_of(tensor) == CARD):
            tensor = _Move.apply(tensor, self.card, CARD if to_card else HOST, non_blocking)
        return tensor.to(dtype or tensor.dtype, **keywords)

"""Streams and events. All work is done when its call returns, so there is never any to wait for."""

import itertools
import threading
import time
from functools import partial
from typing import Any

import torch

from stepdoctor.gpu.machine import HOST, Machine
from stepdoctor.gpu.queries import index_of
from stepdoctor.gpu.stand_ins import answer, do_nothing, replace_class
from stepdoctor.patching import Patches


class _Selection(threading.local):
    """Each thread's current stream on each device."""

    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}


class Streams:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._numbers = itertools.count(1)
        self._defaults = [Stream(self, index, 0) for index in range(machine.card.count)]
        self._selection = _Selection()

    def new(self, device: Any = None, priority: int = 0) -> "Stream":
        return Stream(self, index_of(self.machine, device), next(self._numbers), priority)

    def default(self, device: Any = None) -> "Stream":
        return self._defaults[index_of(self.machine, device)]

    def current(self, device: Any = None) -> "Stream":
        index = index_of(self.machine, device)
        return self._selection.streams.get(index, self._defaults[index])

    def select(self, stream: "Stream | None") -> None:
        if stream is not None:
            self.machine.thread.current_device = stream.device_index
            self._selection.streams[stream.device_index] = stream


class Stream:
    def __init__(self, streams: Streams, device: int, number: int, priority: int = 0) -> None:
        self._streams = streams
        self._replaced: list[tuple[Stream, Stream]] = []
        self.device = streams.machine.torch_devices[device]
        self.device_index = device
        self.stream_id = self.cuda_stream = number
        self.priority = priority

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    def __enter__(self) -> "Stream":
        self._replaced.append((self._streams.current(self.device), self._streams.current()))
        self._streams.select(self)
        return self

    def __exit__(self, *_exception: object) -> None:
        for stream in self._replaced.pop():
            self._streams.select(stream)

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        self._streams.machine.sync()

    def wait_event(self, event: "Event") -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event(self._streams)
        event.record(self)
        return event


class Event:
    def __init__(self, streams: Streams, enable_timing: bool = False, *_: bool, **__: bool) -> None:
        self._streams = streams
        self._is_timed = enable_timing
        self._recorded_at: float | None = None
        self.device: torch.device | None = None

    def record(self, stream: Stream | None = None) -> None:
        self.device = (stream or self._streams.current()).device
        self._recorded_at = time.perf_counter()

    def wait(self, stream: Stream | None = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        self._streams.machine.gpu.host_syncs += 1

    def elapsed_time(self, end_event: "Event") -> float:
        """Milliseconds, of the CPU's work: they say nothing of a card's speed."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000


def install(machine: Machine, patches: Patches) -> None:
    streams = Streams(machine)
    host_stream, host_event = torch.Stream, torch.Event

    def any_stream(device: Any = None, **options: Any) -> Any:
        if device is not None and machine.resolve(device) == HOST:
            return host_stream(device, **options)
        return streams.new(device, **options)

    def any_event(device: Any = None, **options: Any) -> Any:
        if device is not None and machine.resolve(device) == HOST:
            return host_event(device, **options)
        return Event(streams, **options)

    for owner, kind, make in (
        (torch.cuda, Stream, streams.new),
        (torch.cuda, Event, partial(Event, streams)),
        (torch, Stream, any_stream),
        (torch, Event, any_event),
    ):
        replace_class(patches, owner, kind.__name__, make, partial(type.__instancecheck__, kind))
    answer(
        patches,
        torch.cuda,
        {
            "current_stream": streams.current,
            "default_stream": streams.default,
            "set_stream": streams.select,
        },
    )
    answer(
        patches,
        torch._C,
        {"_accelerator_getStream": streams.current, "_accelerator_setStream": streams.select},
    )

    patches.replace(torch.Tensor, "record_stream", do_nothing)

    def forget_copy_streams() -> None:
        torch.nn.parallel._functions._streams = None

    forget_copy_streams()
    patches.callback(forget_copy_streams)

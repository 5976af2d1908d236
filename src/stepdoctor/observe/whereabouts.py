"""Which device the things at a crash's scene were on."""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import islice
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from stepdoctor.facts import Crash, Value
from stepdoctor.facts.devices import Attribute, Scope, Variable
from stepdoctor.observe import measures, operands
from stepdoctor.observe.registry import dtype_name, shape_of
from stepdoctor.observe.scene import Scene
from stepdoctor.observe.storages import device_of, storage_id
from stepdoctor.patching.frames import is_users

_MOST_ATTRIBUTES = 64
_REGISTERED = frozenset(vars(nn.Module())) | {"_flat_weights"}


class Whereabouts:
    """For one crash. Holds its tensors: don't keep it."""

    def __init__(self, scene: Scene, frames: list[TracebackType]) -> None:
        self._scene = scene
        self._frames = frames
        self._live = self._failing_tensors()
        self._storages = {storage_id(tensor) for tensor in self._live} - {None}

    def _failing_tensors(self) -> list[Tensor]:
        """The failing call's; or, if its source does not tell, the nearest library frame's."""
        if not self._frames:
            return []
        last = self._frames[-1]
        node = self._scene.places.place(last.tb_frame.f_code, last.tb_lasti).node
        raw = operands.failing_call(node, last.tb_frame)
        found = list(measures.tensors_in([*raw[1], *raw[2].values()])) if raw else []
        for entry in reversed(self._frames):
            if is_users(entry.tb_frame) or len(set(map(device_of, found))) > 1:
                break
            held = list(measures.tensors_in(list(entry.tb_frame.f_locals.values())))
            if not found or len(set(map(device_of, held))) > 1:
                found = held
        return found

    def operands(self, crash: Crash) -> list[Value]:
        failed = self._scene.recorder.failed
        if failed and crash.call is failed[1]:
            return [value for value in failed[1].args if isinstance(value, Value)] + [
                value for value in failed[1].inputs if value not in failed[1].args
            ]
        return [self._value(tensor) or self._unknown(tensor, crash) for tensor in self._live]

    def _value(self, tensor: Tensor) -> Value | None:
        """What the trace knows of this very tensor, or of its memory."""
        recorder = self._scene.recorder
        if isinstance(tensor, nn.Parameter):
            weight = self._scene.registry.weight(tensor)
            return Value("weight", shape=weight.shape, device=device_of(tensor), weight=weight)
        known = recorder.values.get(tensor) or recorder.last_write(tensor)
        if known and known.device != device_of(tensor):
            return dataclasses.replace(known, device=device_of(tensor))
        return known

    @staticmethod
    def _unknown(tensor: Tensor, crash: Crash) -> Value:
        value = Value("unknown", crash.stack, crash.step, shape=shape_of(tensor))
        value.dtype, value.device = dtype_name(tensor), device_of(tensor)
        return value

    def _variable(self, thing: Any) -> Variable | None:
        tensors = list(measures.tensors_in(thing)) if _is_plain(thing) else []
        if not tensors:
            return None
        used = [tensor for tensor in tensors if storage_id(tensor) in self._storages]
        tensor = (used or tensors)[0]
        with torch._C.DisableTorchFunction():
            shape, tracked = shape_of(tensor), tensor.requires_grad
        return Variable(
            device_of(tensor), shape, tracked, tensor is not thing, bool(used), self._value(tensor)
        )

    def scopes(self) -> list[Scope]:
        scopes = []
        for entry in reversed(self._frames):
            frame = entry.tb_frame
            if is_users(frame):
                named = _with_attributes({**frame.f_globals, **frame.f_locals})
                variables = {name: v for name, thing in named if (v := self._variable(thing))}
                place = self._scene.places.place(frame.f_code, entry.tb_lasti)
                scopes.append(Scope(place, variables))
        return scopes

    def attributes(self) -> list[Attribute]:
        return [
            Attribute(layer, name, variable)
            for module, layer in self._scene.registry.layers.items()
            for name, thing in vars(module).items()
            if name not in _REGISTERED
            and (variable := self._variable(thing))
            and not (variable.value and variable.value.op == "weight")
        ]


def _is_plain(thing: Any) -> bool:
    """Looking inside it runs none of the user's code."""
    kind = type(thing)
    is_library = kind.__module__.partition(".")[0] in ("builtins", "collections", "transformers")
    return issubclass(kind, Tensor | tuple) or (is_library and issubclass(kind, list | Mapping))


def _with_attributes(variables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield from variables.items()
    if "self" in variables:
        own = getattr(variables["self"], "__dict__", {})
        tables = (own, own.get("_parameters", {}), own.get("_buffers", {}))
        for table in tables:
            for name, thing in islice(table.items(), _MOST_ATTRIBUTES):
                if name not in _REGISTERED:
                    yield f"self.{name}", thing

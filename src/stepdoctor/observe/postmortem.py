"""Describes an exception: the failing call's live tensors, joined with what the trace learnt."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

import torch
from torch import Tensor

from stepdoctor.facts import Backward, Crash, Step, Value
from stepdoctor.observe import measures, operands
from stepdoctor.observe.graph import Graph, Node, raw_saved, standing
from stepdoctor.observe.outlines import Outlines
from stepdoctor.observe.scene import Scene
from stepdoctor.observe.tracebacks import entries
from stepdoctor.observe.tracer import call_name
from stepdoctor.patching.frames import is_users

_TORCH = os.path.dirname(torch.__file__) + os.sep
_FUNCTIONAL = tuple(_TORCH + name for name in (f"nn{os.sep}functional.py", "functional.py"))
_TORCH_RAISES = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)

_Raw = tuple[str, list[Any], dict[str, Any]]


class PostMortem:
    def __init__(
        self,
        scene: Scene,
        outlines: Outlines,
        previous_backward: Callable[[], tuple[Backward | None, int]],
        latest_steps: Callable[[], list[Step]],
    ) -> None:
        self._scene = scene
        self._outlines = outlines
        self._previous_backward = previous_backward
        self._latest_steps = latest_steps
        self._in_backward: tuple[int, Crash] | None = None

    def backward_failed(self, error: Exception, roots: list[Tensor], seed: Any) -> None:
        """Read the graph now: it may be gone by the time that the exception ends the script."""
        crash = Crash(self._scene.step, (), type(error).__name__, str(error), in_torch=True)
        self._in_backward = id(error), crash
        if not roots or _is_device_lost(error):
            return
        site = self._scene.recorder.site("backward", None)
        site.stack = self._scene.places.here()
        seed = next(measures.tensors_in(seed), seed)
        crash.call = self._describe(site, ("backward", [roots[0], seed], {}))
        crash.previous_backward, first_new_node = self._previous_backward()
        graph = Graph(roots)
        if "a second time" in crash.message:
            old = [node for node in graph.in_order() if node._sequence_nr() < first_new_node]
            crash.blocked = self._outlines.maker(old[-1], graph) if old else None
        elif found := next(_overwritten(graph), None):
            crash.blocked = self._outlines.maker(found[0], graph)
            crash.write = self._write_to(found[1])

    def _write_to(self, tensor: Tensor) -> Value | Step | None:
        """The traced write to this tensor; or, if it is a weight, its optimizer's last update."""
        write = self._scene.recorder.last_write(tensor)
        write = write if write and write.in_place else None
        with measures.quietly():
            address = tensor.untyped_storage().data_ptr()
            weights = {
                weight
                for parameter, weight in self._scene.registry.weights.items()
                if measures.is_readable(parameter)
                and parameter.untyped_storage().data_ptr() == address
            }
        steps = [s for s in self._latest_steps() if not weights.isdisjoint(s.optimizer.weights)]
        is_written_since = write is not None and bool(steps) and write.step > steps[-1].step
        return steps[-1] if steps and not is_written_since else write

    def examine(self, error: BaseException) -> tuple[Crash, list[Tensor]]:
        """The crash, and the tensors at its scene, most telling first."""
        scene = self._scene
        frames = entries(error.__traceback__)
        users = [entry for entry in reversed(frames) if is_users(entry.tb_frame)]
        stack = scene.places.stack((e.tb_frame.f_code, e.tb_lasti) for e in users)
        if self._in_backward and self._in_backward[0] == id(error):
            crash = self._in_backward[1]
            if crash.message == str(error):
                crash.stack = stack
                return crash, []
        crash = Crash(scene.step, stack, type(error).__name__, str(error), in_torch=False)
        if not frames:
            return crash, []
        crash.in_torch = frames[-1].tb_frame.f_code.co_filename.startswith(_TORCH)
        if _is_device_lost(error):
            return crash, []
        below = frames[frames.index(users[0]) :] if users else frames
        raw = self._failing_call(below)
        live = list(measures.tensors_in([*raw[1], *raw[2].values()])) if raw else []
        failed = scene.recorder.failed
        if failed and failed[0] == id(error) and failed[1].place == crash.place:
            crash.call = failed[1]
        elif raw and (crash.in_torch or isinstance(error, _TORCH_RAISES)):
            running = (scene.registry.running(entry.tb_frame) for entry in reversed(frames))
            site = Value(raw[0], stack, scene.step, callers=tuple(filter(None, running)))
            crash.call = self._describe(site, raw)
        if crash.call:
            crash.usual = scene.recorder.usual(crash.call)
            crash.in_torch |= bool(crash.call.inputs) or crash.call is (failed and failed[1])
        held = (value for entry in users for value in entry.tb_frame.f_locals.values())
        losses = [t for t in held if isinstance(t, Tensor) and standing(t) == "computed"]
        if crash.in_torch:
            suspects = live + [t for e in below[1:] for t in _tensors_of(e)]
            return crash, suspects if "nan" in crash.message.lower() or _is_range_check(
                crash
            ) else []
        return crash, losses

    def _failing_call(self, below: list[TracebackType]) -> _Raw | None:
        """`below` runs from the user's innermost frame down to where the exception was raised."""
        for entry in below:
            code = entry.tb_frame.f_code
            if code.co_filename in _FUNCTIONAL and code.co_name != "fn":
                names, variables = code.co_varnames[: code.co_argcount], entry.tb_frame.f_locals
                arguments = {name: variables.get(name) for name in names}
                return call_name(code.co_name)[0], list(arguments.values()), arguments
        last = below[-1]
        node = self._scene.places.place(last.tb_frame.f_code, last.tb_lasti).node
        if raw := operands.failing_call(node, last.tb_frame):
            return raw
        # One of torch's own checks: what was it looking at?
        for entry in reversed(below[1:]):
            if entry.tb_frame.f_code.co_filename.startswith(_TORCH) and _tensors_of(entry):
                return entry.tb_frame.f_code.co_name, list(_tensors_of(entry)), {}
        return None

    def _describe(self, call: Value, raw: _Raw) -> Value:
        recorder = self._scene.recorder
        usual = recorder.usual(call)
        inputs: list[Value] = []

        def convert(live: Any, before: Any) -> Any:
            if isinstance(live, list | tuple):
                earlier = before if isinstance(before, tuple) else ()
                padded = (*earlier, *[None] * len(live))
                return tuple(map(convert, live[:64], padded))
            if isinstance(live, Tensor):
                known = recorder.values.get(live)
                if known is None and isinstance(before, Value) and not before.weight:
                    known = before
                value = dataclasses.replace(known or recorder.value_of(live, call), measures={})
                tracked = value.tracked
                inputs.append(recorder.describe(value, live))
                value.tracked |= tracked and known is before
            elif live is operands.UNKNOWN and isinstance(before, Value):
                inputs.append(dataclasses.replace(before, measures={"stale": True}))
            else:
                return recorder.plain(live, call, []) if live is not operands.UNKNOWN else before
            return inputs[-1]

        call.args = convert(raw[1], usual.args if usual else ())
        call.kwargs = {
            name: convert(live, usual.kwargs.get(name) if usual else None)
            for name, live in raw[2].items()
            if not any(live is argument for argument in raw[1]) or not isinstance(live, Tensor)
        }
        call.inputs = tuple(inputs)
        return call


def _tensors_of(entry: TracebackType) -> list[Tensor]:
    found = {id(t): t for t in entry.tb_frame.f_locals.values() if isinstance(t, Tensor)}
    return list(found.values())


def _is_range_check(crash: Crash) -> bool:
    """One of the checks that a NaN fails without the message saying so."""
    return any(
        text in crash.message for text in ("between 0 and 1", "invalid values", "non-finite")
    )


def _is_device_lost(error: BaseException) -> bool:
    """After a kernel fails, every CUDA call fails too."""
    return "CUDA error" in str(error) or "device-side assert" in str(error)


def _overwritten(graph: Graph) -> Iterator[tuple[Node, Tensor]]:
    """Nodes whose saved tensor has been written to, in the order that backward meets them."""
    for node in reversed(graph.in_order()):
        for name, raw in raw_saved(node):
            if raw.unpack_hook is None:
                try:
                    getattr(node, f"_saved_{name}")
                except RuntimeError as error:
                    if "inplace operation" in str(error):
                        yield node, raw.data

"""Answers "where did this value come from": makes a `Value` of each traced call's results."""

import dataclasses
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from stepdoctor.facts import Layer, Place, Stack, Trace, Value, Weight
from stepdoctor.facts.lineage import ancestors, source_of
from stepdoctor.observe import measures
from stepdoctor.observe.graph import standing
from stepdoctor.observe.places import Places
from stepdoctor.observe.registry import Registry, dtype_name, shape_of
from stepdoctor.observe.weak import WeakTable
from stepdoctor.patching.frames import is_own, is_users

ESCAPES = frozenset({"item", "float_of", "int_of", "tolist", "numpy", "array", "format"})
"""Calls that hand a tensor's numbers to Python or NumPy."""
WRITES = frozenset({"setitem", "set_data", "set_requires_grad", "set_grad"})
"""Calls that change their first argument and return nothing."""
_FROM_OUTSIDE = frozenset({"tensor", "as_tensor", "asarray", "from_numpy", "new_tensor"})
_UNINITIALISED = frozenset({"empty", "empty_like", "new_empty", "empty_strided", "new", "resize"})
_SWITCHES = ("requires_grad", "set_requires_grad")
_SAME_NUMBERS = frozenset({"reshape", "flatten", "transpose", "permute", "squeeze", "unsqueeze"})
_TAKE_ONLY_FORM = ("new_", "_like")

_MOST_GENERATIONS = 3
_MOST_OUTPUTS = 256
_MOST_DIGESTS = 64
_MOST_SITES = 20_000
_DEEPEST_STACK = 8

next_node_number = torch._C._autograd._get_sequence_nr


class Recorder:
    def __init__(self, places: Places, registry: Registry) -> None:
        self._places = places
        self._registry = registry
        self.values: WeakTable[Value] = WeakTable()
        self._producers: WeakTable[Value] = WeakTable()
        """By storage: the call that last filled it."""
        self._latest: dict[tuple[Place | None, Layer | None, str], Value] = {}
        self._serials = count()
        self._escape: Value | None = None
        # For the first trace and the latest two: where each call's autograd nodes begin and end.
        self._first_nodes: list[tuple[int, int, Value]] = []
        self._nodes = deque([self._first_nodes], maxlen=2)
        self.trace = Trace(0, whole=True)
        self._digests_left = _MOST_DIGESTS
        self.has_tensor_hooks = False
        self.on_clear: Callable[[Weight, Stack], None] | None = None
        self.latest_loss: Value | None = None
        """What the last backward call of this step began at, and so what a `.grad` came from."""
        self.failed: tuple[int, Value] | None = None
        """The id of the last exception that a traced call raised, and that call."""

    def begin(self, trace: Trace) -> None:
        self.trace = trace
        self._escape = self.latest_loss = None
        self._digests_left = _MOST_DIGESTS
        self._nodes.append([])

    def call(
        self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType | None
    ) -> Value:
        """Describe a call, without its result."""
        call = self.site(op, frame)
        inputs: list[Value] = []
        call.args = tuple([self.plain(argument, call, inputs) for argument in args])
        if kwargs:
            call.kwargs = {name: self.plain(arg, call, inputs) for name, arg in kwargs.items()}
        if op.startswith(_TAKE_ONLY_FORM) or op.endswith(_TAKE_ONLY_FORM):
            del inputs[:1]
        elif op in ("type_as", "view_as", "expand_as", "reshape_as", "to"):
            del inputs[1:]
        call.inputs = tuple(inputs)
        for source in inputs:
            call.follows_graph |= source.tracked or source.follows_graph
            call.generation = max(call.generation, source.generation + (source.step != call.step))
        return call

    def site(self, op: str, frame: FrameType | None) -> Value:
        """A call with no arguments yet, made from `frame`."""
        stack: list[Place] = []
        callers = []
        by_library, function = False, "custom" if _is_inside_function() else ""
        while frame is not None:
            if is_users(frame):
                if len(stack) < _DEEPEST_STACK:
                    stack.append(self._places.place(frame.f_code, frame.f_lasti))
            elif running := self._registry.running(frame):
                callers.append(running)
            elif function and frame.f_code.co_qualname == "CheckpointFunction.forward":
                function = "checkpoint"
            elif not stack and not by_library and not is_own(frame.f_code):
                by_library = str(frame.f_globals.get("__name__")).partition(".")[0] != "torch"
            frame = frame.f_back
        return Value(
            op,
            tuple(stack),
            self.trace.step,
            next(self._serials),
            grad_enabled=torch.is_grad_enabled(),
            callers=tuple(callers),
            by_library=by_library,
            function=function,
        )

    def record(
        self,
        op: str,
        in_place: bool,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        frame: FrameType | None,
        first_node: int,
    ) -> None:
        """Note one finished call."""
        if op == "set_grad" or (op == "zero" and in_place):
            self._note_clearing(op, args, frame)
            if op == "set_grad":
                return
        if op in WRITES:
            result, in_place = args[0], True
        elif not in_place and args and result is args[0] and op not in ("dropout", "squeeze"):
            return  # `.to`, `.float` or `.contiguous` with nothing to do.
        call = self.call(op, args, kwargs, frame)
        call.in_place = in_place or kwargs.get("inplace") is True or "out" in kwargs
        if op in ESCAPES:
            call.low = call.high = result if isinstance(result, float) else None
            self.trace.values.append(call)
            self._escape = call if call.follows_graph else self._escape
            return
        if op == "grad" and self.latest_loss is not None:
            call.inputs = (*call.inputs, self.latest_loss)
            call.generation = max(call.generation, self.latest_loss.generation + 1)
        if op in _FROM_OUTSIDE and not call.inputs:
            call.likely_from = self._escape
        measures.measure_arguments(op, args, call.args)
        outputs = [result] if isinstance(result, Tensor) else _tensors_among(result)
        for index, tensor in enumerate(outputs):
            value = dataclasses.replace(call, output=index, measures={}) if index else call
            self._adopt(value, tensor)
        if call.tracked and self._digests_left > 0:
            self._digest_data(args, call.args)
        if (last_node := next_node_number()) > first_node:
            self._nodes[-1].append((first_node, last_node, call))
        if len(self._latest) < _MOST_SITES:
            self._latest[call.place, call.layer, op] = call

    def _note_clearing(self, op: str, args: tuple[Any, ...], frame: FrameType | None) -> None:
        """`p.grad = None` and `p.grad.zero_()`."""
        if op == "set_grad":
            weight = self._registry.weights.get(args[0]) if args[1] is None else None
        else:
            known = self.values.get(args[0])
            source = source_of(known, frozenset({"data", "detach"})) if known else None
            weight = source.inputs[0].weight if source and source.op == "grad" else None
        if weight is not None and self.on_clear is not None:
            self.on_clear(weight, self.site(op, frame).stack)

    def _adopt(self, value: Value, tensor: Tensor) -> None:
        before = self.values.get(tensor)
        is_same_numbers = value.op in _SAME_NUMBERS and value.inputs[0].step == value.step
        self.describe(value, tensor, measure=value.op not in _UNINITIALISED and not is_same_numbers)
        if is_same_numbers:
            value.low, value.high = value.inputs[0].low, value.inputs[0].high
        self.trace.values.append(value)
        if _is_weight(tensor):
            value.weight = self._registry.weight(tensor, before.stack if before else value.stack)
            if value.in_place and before and before.weight:
                self._note_write_to_weight(value, before)
                if value.op not in (*_SWITCHES, "set_data"):
                    self._note_producer(value, tensor)
                return
        self.values.set(tensor, value)
        if value.op not in _SWITCHES:
            self._note_producer(value, tensor)
        if value.in_place and (base := tensor._base) is not None:
            whole = self.values.get(base)
            if whole is not None and whole.weight is None:
                merged = dataclasses.replace(
                    value, op="setitem", inputs=(whole, value), measures={}
                )
                self.describe(merged, base, measure=False)
                self.values.set(base, merged)

    def _note_write_to_weight(self, write: Value, current: Value) -> None:
        weight = write.weight
        assert weight is not None
        if current.tracked and not write.tracked:
            weight.frozen_at = write.place
        elif write.dtype != current.dtype:
            weight.cast_at = write.place
        elif write.op not in _SWITCHES:
            weight.written = write
        current.tracked, current.dtype, current.device = write.tracked, write.dtype, write.device
        current.low, current.high, current.shape = write.low, write.high, write.shape

    def _note_producer(self, value: Value, tensor: Tensor) -> None:
        storage = _storage(tensor)
        if storage is None:
            return
        if value.in_place or self._producers.get(storage) is None:
            self._producers.set(storage, value)
        if value.in_place and value.weight is None:
            # An initialiser may write through `.data`, `.detach()` or a view.
            source = value
            while source.inputs and source.weight is None and source.op != "clone":
                if not source.in_place and source.op not in ("data", "detach", "getitem", "view"):
                    return
                source = source.inputs[0]
            if source.weight:
                source.weight.written = value

    def _digest_data(self, args: tuple[Any, ...], values: tuple[Any, ...]) -> None:
        """Fingerprint the data that enter the graph, so that batches can be compared."""
        for tensor, value in zip(args, values, strict=True):
            is_data = isinstance(value, Value) and not value.tracked and not value.weight
            if is_data and value.numel > 1 and "digest" not in value.measures:
                value.measures["digest"] = measures.digest(tensor)
                self._digests_left -= 1

    def describe(self, value: Value, tensor: Tensor, *, measure: bool = True) -> Value:
        value.shape, value.dtype = shape_of(tensor), dtype_name(tensor)
        value.device, value.tracked = str(tensor.device), standing(tensor) != "constant"
        value.low = value.high = None
        if measure and value.numel <= measures.MOST_ELEMENTS:
            value.low, value.high = measures.span(tensor)
        return value

    def value_of(self, tensor: Tensor, user: Value) -> Value:
        """The record of a tensor that the call `user` takes; a new one if its making was missed."""
        known = self.values.get(tensor)
        if known is None:
            return self._first_sight(tensor, user)
        if known.function and not known.tracked and standing(tensor) == "computed":
            # A Function's forward runs without gradients, and its result joins the graph after.
            for inner in ancestors(known, lambda value: bool(value.function)):
                inner.tracked |= bool(inner.function) and inner.is_float
        if known.step == user.step:
            return known
        if known.weight is not None and user.op not in _SWITCHES:
            return self._first_sight(tensor, user)  # An update has changed it since.
        if known.generation < _MOST_GENERATIONS:
            return known
        bare = dataclasses.replace(known, inputs=(), args=(), kwargs={}, generation=0)
        bare.likely_from = None
        return self.values.set(tensor, bare)

    def _first_sight(self, tensor: Tensor, user: Value) -> Value:
        value = Value("unknown", user.stack, user.step, user.serial, callers=user.callers)
        self.describe(value, tensor)
        producer = self.last_write(tensor)
        if _is_weight(tensor):
            value.op = "weight"
            value.weight = self._registry.weight(tensor, producer.stack if producer else user.stack)
            value.weight.written = value.weight.written or producer
        is_parameter = isinstance(tensor, nn.Parameter)
        if producer is not None and standing(tensor) != "computed":
            # `Variable(x)`, `Parameter(x)` and `Tensor(x)` are hidden from modes, but share memory.
            is_fresh = producer.step == user.step and not producer.weight and bool(producer.inputs)
            if not value.weight or (is_fresh and (producer.tracked or not is_parameter)):
                value.op, value.inputs = "alias", (producer,)
                value.generation = producer.generation + 1
        if not value.inputs and standing(tensor) != "computed" and not is_parameter:
            value.likely_from = self._escape
        if user.op in _SWITCHES:
            # The call has run already; it was only worth making if it changed something.
            value.tracked = not value.tracked
        return self.values.set(tensor, value)

    def plain(self, argument: Any, call: Value, inputs: list[Value]) -> Any:
        """An argument as a record can hold it."""
        if isinstance(argument, Tensor):
            inputs.append(self.value_of(argument, call))
            return inputs[-1]
        if argument is None or isinstance(argument, int | float | str | type(...)):
            return argument
        if isinstance(argument, list | tuple):
            return tuple([self.plain(item, call, inputs) for item in argument[:_MOST_OUTPUTS]])
        if isinstance(argument, slice):
            ends = (argument.start, argument.stop, argument.step)
            return slice(*(self.plain(end, call, []) for end in ends))
        if isinstance(argument, torch.dtype | torch.device):
            return str(argument)
        return f"<{type(argument).__name__}>"

    def last_write(self, tensor: Tensor) -> Value | None:
        storage = _storage(tensor)
        return None if storage is None else self._producers.get(storage)

    def usual(self, call: Value) -> Value | None:
        """The same call, when it was last traced."""
        return self._latest.get((call.place, call.layer, call.op))

    def only_untraced_call(self, op: str) -> Value | None:
        """The one call of this name in the user's files that no trace has seen, if it is one."""
        seen = {
            (place.file, place.end_line) for place, _, name in self._latest if place and name == op
        }
        unseen = [p for p in self._places.calls_of(op) if (p.file, p.end_line) not in seen]
        return Value(op, (unseen[0],), self.trace.step) if len(unseen) == 1 else None

    def maker_of(self, node_number: int) -> Value | None:
        """The traced call that made an autograd node."""
        for spans in (*reversed(self._nodes), self._first_nodes):
            index = bisect_right(spans, node_number, key=lambda span: span[0]) - 1
            if index >= 0 and node_number < spans[index][1]:
                return spans[index][2]
        return None

    def forget(self) -> None:
        self.values.clear()
        self._producers.clear()


def _is_inside_function() -> bool:
    """An `autograd.Function`'s forward runs with both kinds of gradient off."""
    is_any_on = torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled()
    return not is_any_on and not torch.is_inference_mode_enabled()


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or standing(tensor) == "leaf"


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if measures.is_readable(tensor) else None


def _tensors_among(result: Any) -> list[Tensor]:
    items = result[:_MOST_OUTPUTS] if isinstance(result, list | tuple) else ()
    return [item for item in items if isinstance(item, Tensor)]

"""Makes the record of one call, and links it to those that made its arguments."""

import itertools
import sys
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from stepdoctor.experiments.examine.tape.records import (
    Call,
    Data,
    Operand,
    Result,
    Site,
    Weight,
    mapped,
)
from stepdoctor.facts import ops
from stepdoctor.observe.core import Locations, Registry, WeakTable
from stepdoctor.observe.trace.stacks import StackReader

ROUNDINGS = ops.group("round floor ceil trunc sign floordiv long int byte")
COMPARISONS = ops.group("gt ge lt le")
_PREPARES = ROUNDINGS | COMPARISONS | ops.DROPOUTS
_PREPARES |= ops.group("add sub mul div pow clamp exp log abs sigmoid tanh softmax normalize mean")
"""A trial may change these calls on data, so they are recorded, and what follows from them too."""
_FOLLOWS = ops.REARRANGES - {"pin_memory", "requires_grad"}
_FOLLOWS |= ops.group("masked_fill where rsub invert")
_DRAWS = ops.DROPOUTS | ops.RANDOM | ops.RECURRENT
_DRAWS |= ops.group(
    "multi_head_attention_forward scaled_dot_product_attention gumbel_softmax rrelu"
    " feature_alpha_dropout uniform exponential"
)
_SHARES_MEMORY = ops.RESHAPES | ops.DETACHES | {"getitem"}
_WRITES = ops.group("setitem set_data set_grad")
_QUESTIONS = ops.group(
    "dtype device ndim dim numel shape size hash is_cuda is_leaf is_nested is_sparse layout grad_fn"
    " requires_grad is_meta is_complex is_floating_point retains_grad item len repr format bool"
)
_LONGEST_PREPARATION, _LARGEST_PREPARED = 12, 32 << 20
"""Calls in a chain, and bytes of a tensor. Data with more are taken as they come."""
_MOST_IDLE_CALLS, _MOST_IDLE_BYTES = 2_000, 64 << 20
"""Without gradients since the last pass. More are an evaluation, and no part of a loss."""


class CallRecorder:
    """Knows for each live tensor what it is on the tape."""

    def __init__(self, locations: Locations, registry: Registry) -> None:
        self.known: WeakTable[Operand] = WeakTable()
        self.updates = 0
        self._registry, self._stacks = registry, StackReader(locations, registry)
        self._noise: WeakTable[bool] = WeakTable()
        self._sites: dict[object, Site] = {}
        self._serials = itertools.count()
        self.begin_pass()

    def begin_pass(self) -> None:
        self._idle_calls = self._idle_bytes = 0

    def site(self, op: str) -> tuple[Site, bool]:
        """Also whether it is in a reentrant checkpoint, which hides that it has a gradient."""
        stack, callers, by_library, inside = self._stacks.read(sys._getframe(1))
        module = callers[0][0] if callers else None
        if (site := self._sites.get(key := (op, stack, module))) is None:
            site = self._sites[key] = Site(op, stack, module, by_library)
        return site, inside == "checkpoint"

    def weight(self, tensor: Tensor) -> Weight:
        known = self.known.get(tensor)
        if not isinstance(known, Weight):
            known = Weight(self._registry.parameter(tensor), weakref.ref(tensor))
            self.known.set(tensor, known)
        return known

    def before(self, function: Any, op: str, in_place: bool, args: Any, kwargs: Any) -> Call | None:
        """The record of a call that is about to be made, unless no trial would make it."""
        if op in _QUESTIONS and not in_place:
            return None
        tensors = _tensors_among([*args, *kwargs.values()])
        if any(each.is_meta for each in tensors):  # As while `from_pretrained` builds a model.
            return None
        in_place = in_place or op in _WRITES or kwargs.get("inplace") is True
        known = [self._traced(each) for each in tensors]
        has_weights = any(known)
        if not has_weights and not self._prepares(op, in_place, tensors):
            return None
        first = known[0] if known else None
        part = "data" if type(first) is Weight else first.call.part if type(first) is Result else ""
        part = "grad" if op in ("grad", "set_grad") and part else part
        has_data = any(type(each) is Result and each.call.has_data for each in known) or any(
            not each and tensor.numel() > 1 for each, tensor in zip(known, tensors, strict=True)
        )
        is_plain_read = part and op in ("grad", "data", "set_grad")
        site, in_checkpoint = (Site(op), False) if is_plain_read else self.site(op)
        has_grad = torch.is_grad_enabled() or in_checkpoint
        if has_weights and has_data and not has_grad and not (part and in_place):
            self._idle_calls += 1
            self._idle_bytes += sum(t.nbytes for t, k in zip(tensors, known, strict=True) if not k)
            if self._idle_calls > _MOST_IDLE_CALLS or self._idle_bytes > _MOST_IDLE_BYTES:
                return None
        operands = [
            each or self._data(tensor, is_copied=has_weights)
            for each, tensor in zip(known, tensors, strict=True)
        ]
        remaining = iter(operands)

        def convert(value: Any) -> Any:
            return next(remaining) if isinstance(value, Tensor) else value

        plain = mapped(tuple(args), convert), {k: mapped(v, convert) for k, v in kwargs.items()}
        call = Call(function, *plain, operands, site, next(self._serials), self.updates, in_place)
        call.has_grad, call.has_weights, call.has_data = has_grad, has_weights, has_data
        call.part = part if in_place or op == "grad" or op in _SHARES_MEMORY else ""
        if not has_weights:
            made = (each.source for each in operands if type(each) is Data)
            call.depth = 1 + max((each.call.depth for each in made if each), default=0)
        if tensors:
            device = tensors[0].device
            if torch.is_autocast_enabled(device.type):
                call.autocast = device.type, torch.get_autocast_dtype(device.type)
            if op in _DRAWS:
                call.random_state = device, random_state(device)
        return call

    def _traced(self, tensor: Tensor) -> Weight | Result | None:
        """A value that is left from before the last update counts as data."""
        known = self.known.get(tensor)
        if type(known) is Result and known.call.has_weights:
            return known if known.call.updates == self.updates else None
        is_leaf = tensor.requires_grad and tensor.is_leaf
        if is_leaf or type(known) is Weight or isinstance(tensor, nn.Parameter):
            return self.weight(tensor)
        return None

    def _prepares(self, op: str, in_place: bool, tensors: list[Tensor]) -> bool:
        if in_place and tensors:
            self.known.pop(tensors[0])
            return False
        if op in ops.RANDOM:
            return True
        if not all(t.layout == torch.strided and t.nbytes <= _LARGEST_PREPARED for t in tensors):
            return False
        return op in _PREPARES or (op in _FOLLOWS and any(map(self._source_of, tensors)))

    def _source_of(self, tensor: Tensor) -> Result | None:
        known = self.known.get(tensor)
        source = known.source if type(known) is Data else known
        is_kept = type(source) is Result and 0 < source.call.depth <= _LONGEST_PREPARATION
        return source if is_kept else None  # type: ignore[return-value]

    def _data(self, tensor: Tensor, *, is_copied: bool) -> Data:
        """What a loss takes is copied, as the script may write to it again."""
        numbers, is_noise = tensor.detach(), bool(self._noise.get(tensor))
        if numbers.layout == torch.strided:
            numbers = numbers.cpu()
            known = self.known.get(tensor)
            if is_copied and type(known) is Data and _are_equal(known.tensor, numbers):
                return known
            numbers = numbers.clone() if is_copied and tensor.is_cpu else numbers
        data = Data(numbers, tensor.device, self._source_of(tensor), is_noise)
        if is_copied and tensor.layout == torch.strided:
            self.known.set(tensor, data)
        return data

    def after(self, call: Call, args: Any, result: Any) -> str:
        """Which part of a parameter the call has written to, if any."""
        if call.in_place and call.part:
            return call.part
        if call.op == "setitem":
            result = args[0]
        if call.op in ops.RANDOM and not call.has_weights:
            if isinstance(result, Tensor):
                self._noise.set(result, True)
        elif isinstance(result, Tensor):
            if call.in_place or not args or result is not args[0]:
                call.shape = () if result.is_nested else tuple(result.shape)
                self.known.set(result, Result(call))
        elif isinstance(result, tuple | list):
            for index, each in reversed(list(enumerate(result))):
                if isinstance(each, Tensor) and type(self.known.get(each)) is not Weight:
                    call.shape = () if each.is_nested else tuple(each.shape)
                    self.known.set(each, Result(call, index))
        return ""


def random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


def _tensors_among(values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += _tensors_among(value)
    return found

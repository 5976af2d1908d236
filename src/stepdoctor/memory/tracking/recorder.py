"""Runs a function on a few rows, logs its calls, and stops it before it changes any state.

`len(x)` is a plain number, which no mark can follow. The log of a run on another number of rows
shows which sizes and numbers come from it, and whether the function takes the same path.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepdoctor.memory.tracking.call_graph import CallGraph, Origin, Origins, Site
from stepdoctor.memory.tracking.rows import Coupled, Marks
from stepdoctor.patching.frames import is_own
from stepdoctor.torch_compat import private
from stepdoctor.torch_compat.errors import is_out_of_memory
from stepdoctor.torch_compat.operators import OperatorMode, describe, function_name
from stepdoctor.torch_compat.tensors import storage_key, tensors_in

T = TypeVar("T")
# Arguments that give a result's shape, which is compared in their place.
_SIZE_ARGUMENTS = frozenset({"size", "repeats", "stride", "input_sizes", "N", "C"})
ITEM = "_local_scalar_dense"
MOST_KEPT_DRAWS = 2**16  # Larger draws are nearly always dropout masks, which need no keeping.
_VIEWS = {"_unsafe_view": "view", "_reshape_alias": "view"}
# Which of these run depends on strides, and so on whether there is just one row.
_LAYOUT = frozenset(
    """view t transpose permute squeeze unsqueeze alias detach clone copy _to_copy mm addmm bmm
    mv""".split()  # noqa: SIM905
)
_RESHAPES = {"view", "reshape", "view_as", "reshape_as", "unflatten"}
_CHANGE_ONLY_STRIDES = {"squeeze", "unsqueeze", "t", "transpose", "detach", "as_strided"}
_SIZED_BY_NUMBERS = {"arange", "eye", "randperm", "linspace"}
_BATCH_NORM = "batch norm in train mode normalises by all rows"
_ON_GRADIENTS = {"register_hook", "retain_grad", "backward"}


class Entry(NamedTuple):
    """One call of an operator."""

    numbers: dict[str, Any]
    shape: tuple[int, ...]
    value: Any = None
    """Its result, if that came from Python or from a generator, or went to Python."""


@dataclass
class CallLog:
    """One run of a function on so many rows."""

    rows: int
    count: float | None
    """What the user's `count=` says of those rows."""
    entries: dict[tuple[Site, str], list[Entry]] = field(default_factory=lambda: defaultdict(list))
    sites: set[Site] = field(default_factory=set)
    sums_of_samples: set[Hashable] = field(default_factory=set)
    """The calls that were given a finished sum over a loop's samples."""


def _call_site(outermost: CodeType) -> Site:
    """The calls that led here, without torch's and ours, which change as hooks come and go."""
    calls = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not outermost:
        if not (str(frame.f_globals.get("__name__")).startswith("torch.") or is_own(frame.f_code)):
            calls.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return tuple(calls)


def _numbers_in(arguments: dict[str, Any], has_size: bool) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_plain, value))
        return isinstance(value, int | float | complex | str | torch.dtype)

    return {
        name: value
        for name, value in arguments.items()
        if is_plain(value) and not (has_size and name in _SIZE_ARGUMENTS)
    }


def require_indices_in_range(name: str, arguments: dict[str, Any]) -> None:
    """An index into the whole batch may lie past a piece's end, which would end a GPU's process."""
    pairs = []
    if name in ("index", "index_put"):
        dim = 0
        for index in arguments["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            pairs += [] if index is None or is_mask else [(index, arguments["self"].shape[dim])]
            dim += index.ndim if is_mask else 1
    elif name == "embedding":
        pairs = [(arguments["indices"], len(arguments["weight"]))]
    elif name.startswith("nll_loss"):
        target = arguments["target"]
        classes = arguments["self"].shape[min(1, arguments["self"].ndim - 1)]
        pairs = [(target[target != arguments["ignore_index"]], classes)]
    elif isinstance(arguments.get("index"), Tensor) and "dim" in arguments:
        pairs = [(arguments["index"], (arguments["self"].shape or [1])[arguments["dim"]])]
    if any(index.numel() and int(index.max()) >= size for index, size in pairs):
        raise Coupled(f"`{name}` takes an index into the whole batch")


@dataclass
class Shared:
    """What all the runs of one function on one batch have in common."""

    whole: CallLog
    answers: dict[Hashable, Tensor] = field(default_factory=dict)
    """The whole batch's value of each reduction that the function reads, or a guess at it."""
    statistics: Collection[int | None] = ()
    """The storages of batch norm's buffers."""
    batch_norm_per_piece: bool = False
    has_lists: bool = False
    """The function can count over the batch's samples in Python."""
    origins: Origins = field(default_factory=Origins)


class Call:
    """One call of an ATen operator."""

    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any], recorder: "Recorder") -> None:
        info = describe(func)
        self.func, self.args, self.kwargs = func, args, kwargs
        self.name = _VIEWS.get(info.name, info.name)
        self.arguments = {
            **info.defaults,
            **dict(zip(info.arguments, args, strict=False)),
            **kwargs,
        }
        self.tensors = tensors_in([v for k, v in self.arguments.items() if k != "out"], 2, None)
        self.written = tensors_in([self.arguments[name] for name in info.written], 2, None)
        self.is_view = func.is_view
        self.is_pointwise = info.is_pointwise
        # Attention and recurrent kernels carry the tag for their dropout, which is drawn by row.
        self.is_random = info.is_random and self.arguments.get("dropout_p") != 0
        self.is_reshape = self.name in _CHANGE_ONLY_STRIDES
        self.has_size = self.name in _SIZED_BY_NUMBERS or info.takes_size
        is_users_reshape = self.name == "view" and recorder.function in _RESHAPES
        self.is_logged = self.name not in _LAYOUT or is_users_reshape
        self.numbers = _numbers_in(self.arguments, self.has_size) if self.is_logged else {}
        if "batch_norm" in self.name:  # A cumulative average changes it at every call.
            self.numbers.pop("momentum", None)
        if self.name in ("cat", "stack"):
            self.numbers["tensors"] = len(self.tensors)
        self.key = (recorder.site, self.name)
        self.occurrence = len(recorder.log.entries.get(self.key, ()))
        self._marks = recorder.marks

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def dim(self) -> int:
        return int(self["dim"] % max(self.tensors[0].ndim, 1))

    def writes(self, tensor: Tensor) -> bool:
        return any(tensor is written for written in self.written)

    def run(self) -> Any:
        result = self.func(*self.args, **self.kwargs)
        # `lift_fresh` returns a tensor that `torch.tensor` has just filled.
        old = (
            () if self.name == "lift_fresh" else set(map(storage_key, self.tensors + self.written))
        )
        for tensor in tensors_in(result, 1, None):
            if storage_key(tensor) not in old:
                self._marks.allow_writes(tensor)
        return result


class Recorder:
    """One run of a function, which is logged and may change nothing that was there before it."""

    def __init__(self, shared: Shared, log: CallLog) -> None:
        self.shared, self.log, self.marks = shared, log, Marks()
        self.graph = CallGraph(log.rows, log.count)
        self.site: Site = ()
        self.function = ""
        """The torch function that is running."""
        self.has_read = False
        """A value has gone to Python, which may be another than the whole batch's."""
        self.failure: Coupled | None = None

    def take(self, copy_batch: Callable[[], T]) -> T:
        """The run's arguments."""
        return copy_batch()

    def record(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            with _Functions(self), Operators(self):
                result = function(*args, **kwargs)
        except Exception as error:
            if self.failure is None or is_out_of_memory(error):
                raise
        # Also if the function has caught it.
        if (failure := self.failure) is not None:
            self.failure = None
            raise failure
        return result

    def before_function(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        if name in _ON_GRADIENTS:
            raise Coupled(f"`{name}` needs the whole batch's gradient")
        if name == "data=":
            raise Coupled("an assignment to `.data` may change the model's state")

    def dispatch(self, call: Call) -> Any:
        self._require_repeatable(call)
        result = self.run(call)
        self.has_read |= call.name == ITEM
        if not self.function and isinstance(result, Tensor):  # As from `torch.from_numpy`.
            self.shared.origins.set(result, Origin(call.key, call.occurrence))
        if call.is_logged:
            is_tensor = isinstance(result, Tensor)
            value = result if call.name == ITEM else None
            is_small_draw = call.is_random and is_tensor and result.numel() <= MOST_KEPT_DRAWS
            if is_small_draw or call.name == "lift_fresh":
                value = result.detach().to("cpu", copy=True)
            shape = tuple(result.shape) if is_tensor else ()
            self.log.entries[call.key].append(Entry(call.numbers, shape, value))
        return result

    def run(self, call: Call) -> Any:
        require_indices_in_range(call.name, call.arguments)
        answer = self.shared.answers.get((call.key, call.occurrence))
        return call.run() if answer is None else answer.item()

    def _require_repeatable(self, call: Call) -> None:
        allowed = self.shared.statistics if self.shared.batch_norm_per_piece else None
        if "batch_norm" in call.name and call.arguments.get("training") and allowed is None:
            is_instance_norm = self.function == "instance_norm" and call["running_mean"] is None
            if not is_instance_norm:
                raise Coupled(_BATCH_NORM)
        for tensor in call.written:
            if not self.marks.is_writable(tensor) and storage_key(tensor) not in (allowed or ()):
                if storage_key(tensor) in self.shared.statistics:
                    raise Coupled(_BATCH_NORM)
                raise Coupled(f"`{call.name}_` changes a tensor that outlives the piece")
        if call.arguments.get("generator") is not None:
            raise Coupled(f"`{call.name}` draws from a generator of its own")
        if "c10d" in call.func.namespace:
            raise Coupled(f"`{call.name}` communicates with other ranks")

    def noting_failure(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        except Coupled as coupled:
            self.failure = self.failure or coupled
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            # If the whole batch has this error too, it is raised there.
            if not is_out_of_memory(error):
                first_line = str(error).partition("\n")[0]
                self.failure = self.failure or Coupled(f"a piece fails with '{first_line}'")
            raise


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name, kwargs = self._recorder, function_name(func), kwargs or {}
        with private.no_torch_function():
            recorder.noting_failure(recorder.before_function, name, args, kwargs)
        recorder.site, recorder.function = _call_site(Recorder.record.__code__), name
        try:
            result = recorder.noting_failure(func, *args, **kwargs)
            with private.no_torch_function():
                arguments, origins = (*args, *kwargs.values()), recorder.shared.origins
                recorder.graph.add((recorder.site, name), arguments, result, origins)
            return result
        finally:
            recorder.site, recorder.function = (), ""


class Operators(OperatorMode):
    """Passes each operator to a recorder."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    def run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        recorder = self._recorder
        call = Call(func, args, kwargs, recorder)
        # Libraries skip `expand` where there is one row.
        if (call.is_logged and call.name != "expand") or call.name in ("mm", "addmm", "bmm"):
            recorder.log.sites.add(recorder.site)
        return recorder.noting_failure(recorder.dispatch, call)

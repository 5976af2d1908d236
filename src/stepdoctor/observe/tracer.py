"""The function mode that feeds the recorder, and the patches that go with it."""

import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor

from stepdoctor.observe.recorder import ESCAPES, WRITES, Recorder, next_node_number
from stepdoctor.observe.tracebacks import past_own_frames
from stepdoctor.patching import Patches
from stepdoctor.patching.frames import STAND_IN, is_unwatched
from stepdoctor.patching.modes import QuietMode, hide_quiet_modes, insert_mode, remove_mode

CALLS_PER_STEP = 8_000
CALLS_WITHOUT_GRADIENT = 2_500
"""A budget of its own, so that a long evaluation leaves enough for the training that follows."""

_OPTIMIZERS = os.path.dirname(torch.optim.__file__)
_RENAMED = {
    "__float__": "float_of",
    "__int__": "int_of",
    "true_divide": "div",
    "truediv": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "radd": "add",
    "rmul": "mul",
    "rtruediv": "rdiv",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "special_expit": "sigmoid",
}
_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


def call_name(name: str) -> tuple[str, bool]:
    """A function's name as records have it, and whether it writes in place."""
    bare = name.strip("_")
    return _RENAMED.get(name) or _RENAMED.get(bare, bare), name[-1:] == "_" and name[-2:] != "__"


def _name_of(function: Any) -> tuple[str, bool]:
    name = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__"):
        descriptor = function.__self__
        attribute = getattr(descriptor, "__name__", "property")
        return (attribute if name == "__get__" else f"set_{attribute}"), False
    return call_name(name)


class Tracer(QuietMode):
    def __init__(self, recorder: Recorder, fail: Callable[[Exception], None]) -> None:
        super().__init__()
        self._recorder = recorder
        self._fail = fail
        self._stand_ins: dict[tuple[str, int], CodeType] = {}
        self._companions = Patches()
        self.thread = threading.get_ident()
        self.installed: set[int] = set()
        """The threads on whose stack it is."""
        self.muted = False
        self.precheck: Callable[[str, tuple[Any, ...], dict[str, Any]], None] | None = None
        """Sees each call first, and may raise in its place."""
        self.budget = CALLS_PER_STEP
        self.budget_without_gradient = CALLS_WITHOUT_GRADIENT

    @property
    def is_spent(self) -> bool:
        return self.budget <= 0 or self.budget_without_gradient <= 0

    def install(self) -> None:
        insert_mode(self)
        self.installed.add(threading.get_ident())
        self._companions.close()
        # Only for as long as the mode: the compiler knows these two by identity.
        hide_quiet_modes(self._companions)
        self._companions.wrap(torch, "from_numpy", self._from_numpy)

    def remove(self) -> None:
        # Inside its own handler the mode is off the stack, and torch will put it back.
        if remove_mode(self):
            self.installed.discard(threading.get_ident())
            self._companions.close()

    def retire(self) -> None:
        """Do nothing more, in any thread whose stack it could not be taken from."""
        self.muted, self.thread = True, 0
        self._companions.close()

    def _from_numpy(self, original: Callable[..., Tensor], *args: Any) -> Any:
        if self not in torch.overrides._get_current_function_mode_stack():
            return original(*args)
        result = original(*args)
        if self.is_recording():
            with torch._C.DisableTorchFunction():
                self.record("from_numpy", False, (), {}, result, sys._getframe(), sys.maxsize)
        return result

    def is_recording(self) -> bool:
        budget = self.budget if torch.is_grad_enabled() else self.budget_without_gradient
        if budget <= 0:
            self._recorder.trace.whole = False
            return False
        return not (
            self.muted
            or threading.get_ident() != self.thread
            or is_unwatched()
            or torch._C._are_functorch_transforms_active()
            or torch._C._get_tracing_state()
            or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        )

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.muted:
            return func(*args, **kwargs)
        caller = _real_caller(sys._getframe(1))
        first_node = next_node_number()
        try:
            if self.precheck is not None:
                self.precheck(_name_of(func)[0], args, kwargs)
            result = self._stand_in(caller)(func, args, kwargs)
        except Exception as error:
            if self.is_recording():
                self._record_failure(error, _name_of(func)[0], args, kwargs, caller)
            error.__traceback__ = past_own_frames(error.__traceback__)
            raise
        op, in_place = _name_of(func)
        if op in ("register_hook", "retain_grad"):
            self._recorder.has_tensor_hooks = True
        elif (
            (_holds_tensor(result) or op in ESCAPES or op in WRITES)
            and self.is_recording()
            and not caller.f_code.co_filename.startswith(_OPTIMIZERS)
        ):
            self.record(op, in_place, args, kwargs, result, caller, first_node)
        return result

    def record(self, *call: Any) -> None:
        if torch.is_grad_enabled():
            self.budget -= 1
        else:
            self.budget_without_gradient -= 1
        try:
            with torch._C.DisableTorchFunctionSubclass():
                self._recorder.record(*call)
        except Exception as error:
            self._fail(error)

    def _record_failure(self, error: Exception, *call: Any) -> None:
        try:
            with torch._C.DisableTorchFunctionSubclass():
                self._recorder.failed = id(error), self._recorder.call(*call)
        except (
            Exception
        ):  # After a device-side assert nothing can be read; the script's error wins.
            self._recorder.failed = None

    def _stand_in(self, caller: FrameType) -> Callable[..., Any]:
        """A function to call through, so that torch's warnings name the caller's line, not ours."""
        file, line = where = caller.f_code.co_filename, caller.f_lineno or 0
        code = self._stand_ins.get(where)
        if code is None:
            code = _CALL.replace(co_filename=file, co_firstlineno=line, co_name=STAND_IN)
            self._stand_ins[where] = code
        return FunctionType(code, caller.f_globals)


def _real_caller(frame: FrameType) -> FrameType:
    if frame.f_code.co_name == "handle_torch_function" and frame.f_back and frame.f_back.f_back:
        return frame.f_back.f_back
    return frame


def _holds_tensor(result: Any) -> bool:
    if isinstance(result, tuple | list) and result:
        result = result[0]
    return isinstance(result, Tensor)

"""Functions that stand between the script and torch, and that pass for torch's own."""

import sys
from collections.abc import Callable
from functools import update_wrapper, wraps
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any

from torch.compiler import is_compiling

from stepdoctor.patching.frames import is_own, skipped, stand_in
from stepdoctor.patching.tracebacks import past_own_frames
from stepdoctor.torch_compat.compiler import Function, never_compile


def transparent(function: Function) -> Function:
    """For a function that passes the script's call on: warnings and the compiler skip its frame."""
    return never_compile(skipped(function))


def wrapper_for(owner: Any, name: str, arounds: list[Callable[..., Any]]) -> Callable[..., Any]:
    """It calls `around(original, *args, **kwargs)` for as long as `arounds` holds one."""
    original, is_in_module = getattr(owner, name), isinstance(owner, ModuleType)
    is_builtin = is_in_module and isinstance(original, BuiltinFunctionType | MethodType | _Builtin)

    @wraps(original)
    @transparent
    def from_callers_line(*args: Any, **kwargs: Any) -> Any:
        """A built-in function's warnings name the innermost frame, whatever its file."""
        caller = sys._getframe(1)
        while caller.f_back and is_own(caller.f_code):
            caller = caller.f_back
        return stand_in(caller)(original, args, kwargs)

    def route() -> Any:
        """The compiler reads all of the wrapper's closure, and would refuse a method there."""
        return arounds, from_callers_line if is_builtin else original

    @wraps(original)
    @transparent
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(*args, **kwargs)
        active, callee = route()
        try:
            return active[0](callee, *args, **kwargs) if active else callee(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = past_own_frames(error.__traceback__)
            raise

    wrapper.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    if is_in_module:  # Pickle and fx find a function by these names.
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    return _Builtin(original, wrapper) if is_builtin else wrapper


class _Builtin:
    """A wrapper that, like a built-in function, does not become a method in a class."""

    def __init__(self, original: Any, wrapper: Callable[..., Any]) -> None:
        update_wrapper(self, wrapper)
        self._original, self._wrapper = original, wrapper

    @transparent
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._original.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._original)

    def __eq__(self, other: object) -> bool:
        return bool(self._original == other)

    def __hash__(self) -> int:
        return hash(self._original)

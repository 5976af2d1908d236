"""The two ways in which operators are brought to the virtual GPU.

A dispatch key of our own is the better: views, which are most of a step's operators, pass it by
in C++, and torch picks the same formulas as in a plain run. Where torch has no key to spare, a
dispatch mode does the same job more slowly.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, DispatchKey, _ExcludeDispatchKeyGuard
from torch.utils._python_dispatch import TorchDispatchMode

from stepdoctor.gpu import errors
from stepdoctor.gpu.machine import HOST, is_dense, tensors_in
from stepdoctor.gpu.operators import COMPOSITE, Operator, Operators
from stepdoctor.patching import Patches

# Reserved for a library outside torch. torch's own fake tensors use the Python key.
_KEY_NAME = "Fake"
_KEY: Any = torch._C._parse_dispatch_key(_KEY_NAME)
_KEY_SET = torch._C.DispatchKeySet(_KEY)
_NO_MODES = torch._C._DisableTorchDispatch
_set_excluded = torch._C._dispatch_tls_set_dispatch_key_excluded
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_PASSING_BY = frozenset(
    f"aten::{name}"
    for name in """_reshape_alias _unsafe_view alias as_strided detach expand narrow permute
    select.int slice.Tensor split.Tensor split_with_sizes squeeze squeeze.dim squeeze.dims t
    transpose.int unbind.int unsqueeze view""".split()  # noqa: SIM905
) | {"profiler::_record_function_enter_new", "profiler::_record_function_exit._RecordFunction"}


@functools.cache
def _describe(op: Any) -> Operator:
    if isinstance(op, str):
        namespace, _, name = op.partition("::")
        packet, _, overload = name.partition(".")
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    return Operator(op)


def _kernel(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    operator, operators = _describe(op), ByKey.operators
    try:
        with DisableTorchFunction():
            if operator.is_composite and all(map(is_dense, tensors_in(args))):
                return operator.op._op_dk(COMPOSITE, *args, **kwargs)
            _set_excluded(_KEY, True)  # Quicker than a guard.
            try:
                if operator.is_view or operators is None:
                    return operator.call(*args, **kwargs)
                return operators.run(operator, args, kwargs)
            finally:
                _set_excluded(_KEY, False)
    except Exception as error:
        del args, kwargs
        errors.hide_our_frames(error)
        raise


@functools.cache
def _claim_key() -> list[Any]:
    """Register our kernels, if the key is free and lies beneath modes and subclasses.

    They run only on a thread that has switched the key on. They stay for good, since such a
    thread may outlive its virtual GPU.
    """
    is_beneath = torch._C._dispatch_keyset_full_after(DispatchKey.Python).has(_KEY)
    if not is_beneath or torch._C._dispatch_has_backend_fallback(_KEY):
        return []
    libraries: dict[str, Any] = {
        namespace: torch._C._dispatch_library("IMPL", namespace, "")
        for namespace in ("_", "aten", "prims", "profiler")
    }
    libraries["_"].fallback(_KEY, _kernel, False)
    # torch can't reach a Python fallback while a mode or a subclass is being bypassed.
    for name in torch._C._dispatch_get_all_op_names():
        if library := libraries.get(name.partition("::")[0]):
            kernel = functools.partial(_kernel, name)
            is_passing = name in _PASSING_BY
            library.impl(name, _KEY, torch.library.fallthrough_kernel if is_passing else kernel)
    return list(libraries.values())


class _NoModesNorKey:
    """What hides operators from dispatch modes must hide them from us too."""

    def __enter__(self) -> None:
        self._modes, self._key = _NO_MODES(), _ExcludeDispatchKeyGuard(_KEY_SET)
        self._modes.__enter__()
        self._key.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._key.__exit__(*exception)
        self._modes.__exit__(*exception)


class ByKey:
    operators: ClassVar[Operators | None] = None

    def __init__(self, operators: Operators, patches: Patches) -> None:
        def keys_in_python(original: Any, *args: Any) -> Any:
            # Higher-order operators know nothing of the key; their parts come to us.
            return original(*args) - _KEY_SET

        patches.replace(ByKey, "operators", operators)
        patches.replace(torch._C, "_DisableTorchDispatch", _NoModesNorKey)
        patches.wrap(torch._ops, "key_extractor", keys_in_python)

    def on_this_thread(self) -> AbstractContextManager[Any]:
        return torch._C._IncludeDispatchKeyGuard(_KEY)

    def bypassed(self) -> AbstractContextManager[Any]:
        """Hide operators from the virtual GPU, but not from the script's own modes."""
        return _ExcludeDispatchKeyGuard(_KEY_SET)


class _Bypass(threading.local):
    is_on = False


class ByMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, operators: Operators) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._operators = operators
        self._machine = operators.machine
        self._bypass = _Bypass()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled on a virtual GPU, and skipping would import the compiler.
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise the compiler gives up on a function for good, even after we have left.
        return True

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def bypassed(self) -> AbstractContextManager[Any]:
        return _NO_MODES() if torch._C._len_torch_dispatch_stack() == 1 else self._passing_on()

    @contextmanager
    def _passing_on(self) -> Iterator[None]:
        before, self._bypass.is_on = self._bypass.is_on, True
        try:
            yield
        finally:
            self._bypass.is_on = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for kind in types:
            if kind.__torch_dispatch__ is not _PLAIN_DISPATCH:
                return NotImplemented  # A subclass unwraps itself, and its parts come back to us.
        try:
            with DisableTorchFunction():
                if isinstance(func, torch._ops.HigherOrderOperator):
                    return self._run_higher_order(func, args, kwargs or {})
                operator = _describe(func)
                if operator.is_view or self._machine.is_closed or self._bypass.is_on:
                    return operator.call(*args, **kwargs)
                if operator.is_composite and all(map(is_dense, tensors_in(args))):
                    with self.on_this_thread():
                        return func._op_dk(COMPOSITE, *args, **kwargs)
                return self._operators.run(operator, args, kwargs)
        except Exception as error:
            del args, kwargs
            errors.hide_our_frames(error)
            raise

    def _run_higher_order(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        device = max(map(self._machine.device_of, tensors_in(args)), default=HOST)
        result = op(*args, **kwargs)
        if device != HOST:
            for tensor in tensors_in([result]):
                self._machine.place(tensor, device, op.name())
        return result


Interception = ByKey | ByMode


def intercept(operators: Operators, patches: Patches) -> Interception:
    if _claim_key():
        return ByKey(operators, patches)
    operators.machine.ledger.dispatch_modes = 1
    return ByMode(operators)

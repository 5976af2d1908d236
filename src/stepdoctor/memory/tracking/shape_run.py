"""Runs a function on the whole batch's shapes, with no values and so with almost no memory.

It shows what no piece can: a branch such as `if len(x) > 32`. torch's fake tensors won't do, since
libraries take another path for them.
"""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from stepdoctor.memory.tracking.recorder import ITEM, Call, CallLog, Operators, Recorder, Shared
from stepdoctor.memory.tracking.rows import Coupled
from stepdoctor.torch_compat.dispatch import no_modes
from stepdoctor.torch_compat.meta import CACHED_CALLS, Form, run_on_meta, to_forms
from stepdoctor.torch_compat.tensors import storage_of

T = TypeVar("T")


class ShapeRun(Recorder):
    """Gives a placeholder for each result that depends on the batch: one zero, expanded.

    The rest is computed, so that what a library caches is right.
    """

    def __init__(
        self,
        shared: Shared,
        piece: CallLog,
        reads: Mapping[Hashable, Sequence[Any]],
        batch: Sequence[Tensor],
    ) -> None:
        """`reads` holds what each `item()` gave in the pieces, in their order."""
        super().__init__(shared, CallLog(shared.whole.rows, shared.whole.count))
        self._piece, self._reads = piece, reads
        self._without_values = weakref.WeakSet[Any](map(storage_of, batch))

    def take(self, copy_batch: Callable[[], T]) -> T:
        with Operators(self):
            return copy_batch()

    def run(self, call: Call) -> Any:
        if not call.is_random and not any(map(self._has_no_values, call.tensors)):
            with suppress(torch.OutOfMemoryError):
                return call.run()
        if call.name == ITEM and (values := self._reads.get(call.key)):
            return values[call.occurrence % len(values)]
        if call.written and call.is_reshape:
            return call.run()
        if call.written and "batch_norm" not in call.name:
            self._without_values.update(map(storage_of, call.written))
            return call.written[0] if len(call.written) == 1 else tuple(call.written)
        return self._placeholders(self._forms(call), call)

    def _has_no_values(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._without_values

    def _forms(self, call: Call) -> Any:
        try:
            return _result_forms(call.func, to_forms(call.args), to_forms([*call.kwargs.items()]))
        except (RuntimeError, ValueError, IndexError, AssertionError):
            # Values decide the size of a selection. The function does not read it, so any will do.
            if call.name in ("index", "masked_select", "nonzero") and (
                entries := self._piece.entries.get(call.key)
            ):
                dtype = torch.long if call.name == "nonzero" else call.tensors[0].dtype
                return Form(entries[call.occurrence % len(entries)].shape, dtype)
        raise Coupled(f"the shape of `{call.name}` is not known for the whole batch")

    def _placeholders(self, forms: Any, call: Call) -> Any:
        if not isinstance(forms, Form):
            is_many = isinstance(forms, list | tuple)
            return [self._placeholders(form, call) for form in forms] if is_many else forms
        options: dict[str, Any] = {"dtype": forms.dtype, "device": call.kwargs.get("device")}
        # A number on the host may be combined with a tensor on a device.
        like = max(call.tensors, key=lambda t: (not t.is_cpu, t.ndim > 0), default=None)
        zero = torch.zeros((), **options) if like is None else like.new_zeros((), **options)
        self._without_values.add(storage_of(zero))
        self.marks.allow_writes(zero)
        with no_modes():
            return zero.expand(forms.shape)


@lru_cache(maxsize=CACHED_CALLS)
def _result_forms(func: Any, args: Any, kwargs: Any) -> Any:
    with no_modes():
        return to_forms(run_on_meta(func, args, kwargs))

"""Puts each operator's results on a device, and counts their bytes."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from stepdoctor.gpu import errors, kernels, mixing
from stepdoctor.gpu.machine import HOST, Machine, is_dense, tensors_in
from stepdoctor.gpu.output_size import WORTH_FORESEEING, bound_for, output_bytes
from stepdoctor.gpu.randomness import Generators

COMPOSITE = DispatchKey.CompositeImplicitAutograd


def _has_kernel(op: Any, key: DispatchKey) -> bool:
    is_known = torch._C._dispatch_has_kernel(op.name())
    return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


class Operator:
    """What is worth working out only once about an operator."""

    def __init__(self, op: Any) -> None:
        self.op = op
        self.name: str = op._opname
        self.call = op._op
        returns, tags = op._schema.returns, op.tags
        # `lift_fresh` is how `torch.tensor` announces a tensor that it filled by hand.
        self.is_lift = self.name == "lift_fresh"
        # These are taken apart before they reach us, except in inference mode.
        self.is_composite = _has_kernel(op, COMPOSITE) and not _has_kernel(op, DispatchKey.CPU)
        is_view = op.is_view and not self.is_lift and not self.is_composite
        self.is_view = is_view or self.name == "_unsafe_view"
        self.is_fresh = self.is_lift or any(not each.alias_info for each in returns)
        self.is_per_item = self.name.startswith("_foreach_")
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.may_sync = self.name in ("_to_copy", "copy_", *mixing.INDEXING) or any(
            tag in tags for tag in (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
        )
        self.bound = bound_for(op) if self.is_fresh and not self.is_per_item else None
        # A kernel that has run can't take back its update of the running statistics.
        self.foresee_from = 0 if self.name == "native_batch_norm" else WORTH_FORESEEING
        self.is_product = self.name in kernels.PRODUCTS and op._overloadname == "default"
        self.is_ordinary = not (self.is_product or self.may_sync or self.is_random)


def _is_filled_by_hand(tensor: Tensor) -> bool:
    # NumPy's memory, which stays on the host, is the kind that can't be resized.
    return is_dense(tensor) and tensor.untyped_storage().resizable()


class Operators:
    def __init__(self, machine: Machine, generators: Generators) -> None:
        self.machine = machine
        self._generators = generators

    def _source(self, values: Any) -> int | None:
        """The first device among some arguments; HOST if none is on one; None if no tensors."""
        source = None
        for value in values:
            if isinstance(value, Tensor):
                source = self.machine.device_of(value)
                if source != HOST:
                    break
            elif type(value) is list and value and type(value[0]) is not int:
                if (listed := self._source(value)) not in (None, HOST):
                    return listed
                source = source or listed
        return source

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator that is no view. Torch functions and interception must be off."""
        machine = self.machine
        call = machine.thread.call
        source = self._source(args)
        if source is None and "out" in kwargs:
            source = self._source(kwargs.values())
        if source is None or (operator.is_lift and source == HOST and _is_filled_by_hand(args[0])):
            source = HOST
            if call is not None:
                device = call.ambient
            else:
                device = machine.thread.current_device if machine.has_cuda_tensor_type else HOST
        else:
            device = source
        if call is not None:
            if call.is_mixed:
                mixing.check_operator(machine, operator.op, args, kwargs)
            if call.target is not None:
                device = call.target
            elif call.is_backward:
                call.ambient = device
        if device == HOST:
            if source != HOST and operator.may_sync and self._syncs(operator, HOST, args, kwargs):
                machine.sync()
            return operator.call(*args, **kwargs)

        if machine.is_bad_fork:
            raise errors.cuda_error("initialization error")
        # A gradient is as large as a tensor that has already fitted.
        if operator.bound is not None and not (call is not None and call.is_backward):
            bound = operator.bound(args)
            if bound > operator.foresee_from:
                self._require_room(operator, device, bound, args, kwargs)
        try:
            if operator.is_ordinary or (operator.is_product and args[0].dtype is torch.float32):
                result = operator.call(*args, **kwargs)
            else:
                result = self._run_with_care(operator, source, device, args, kwargs)
        except (RuntimeError, IndexError) as error:
            result = kernels.recover(error, operator.op, args, kwargs)
            if result is None:
                raise
        if operator.is_fresh and type(result) is Tensor:
            machine.place(result, device, operator.name)
        elif result is not None:
            self._place(operator, result, device, args)
        return result

    def _run_with_care(
        self, operator: Operator, source: int, device: int, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if operator.is_product:
            return kernels.run_product(operator.op, args, kwargs)
        if operator.may_sync and source != HOST and self._syncs(operator, device, args, kwargs):
            self.machine.sync()
        if operator.is_random and kwargs.get("generator") is None:
            with self._generators.drawing_on(device):
                return operator.call(*args, **kwargs)
        return operator.call(*args, **kwargs)

    def _syncs(self, operator: Operator, device: int, args: Any, kwargs: dict[str, Any]) -> bool:
        name = operator.name
        if name == "_to_copy":
            is_blocking = not kwargs.get("non_blocking")
            return device == HOST and is_blocking and str(kwargs.get("device")) != "meta"
        if name == "copy_":
            return self.machine.device_of(args[0]) == HOST and not any(args[2:])
        if name in mixing.INDEXING:
            # A mask has to be counted first, unless one number is written through it.
            is_fill = "put" in name and args[2].numel() == 1 and len(args[1]) == 1
            return not is_fill and any(
                index.dtype is torch.bool and self.machine.device_of(index) != HOST
                for index in tensors_in(args[1])
            )
        return kwargs.get("output_size") is None

    def _require_room(
        self, operator: Operator, device: int, bound: float, args: Any, kwargs: dict[str, Any]
    ) -> None:
        totals = self.machine.ledger.devices[device]
        if bound > totals.limit - totals.live:
            nbytes = output_bytes(operator.op, args, kwargs)
            self.machine.require_room(device, nbytes, operator.name)

    def _place(self, operator: Operator, result: Any, device: int, args: Any) -> None:
        machine, name = self.machine, operator.name
        if isinstance(result, Tensor):
            # What is written in place stays where it is, but may have grown or been swapped.
            if operator.is_fresh or name == "set_" or machine.device_of(result) != HOST:
                machine.place(result, device, name)
        elif operator.is_per_item:
            for tensor, source in zip(result, tensors_in(args), strict=False):
                if (device := machine.device_of(source)) != HOST:
                    machine.place(tensor, device, name)
        else:
            for tensor in tensors_in([result]):
                machine.place(tensor, device, name)

"""The dispatch mode: puts each operator's results on a device, and counts their bytes."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

from stepdoctor.gpu import errors, kernels, mixing, output_size
from stepdoctor.gpu.cards import MIB
from stepdoctor.gpu.machine import HOST, Machine, tensors_in
from stepdoctor.gpu.randomness import Generators

# A smaller output is made first and counted afterwards, which is quicker than foreseeing it.
_WORTH_FORESEEING = 64 * MIB
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_PLAIN_DISPATCH = Tensor.__torch_dispatch__


def _has_kernel(op: Any, key: DispatchKey) -> bool:
    is_known = torch._C._dispatch_has_kernel(op.name())
    return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


class _Operator:
    """What is worth working out only once about an operator."""

    def __init__(self, op: Any) -> None:
        self.op = op
        self.name: str = op._opname
        self.call = op._op
        returns, tags = op._schema.returns, op.tags
        # `lift_fresh` is how `torch.tensor` announces a tensor that it filled by hand.
        self.is_view = op.is_view and self.name != "lift_fresh"
        # These are taken apart before they reach us, except in inference mode.
        self.is_composite = _has_kernel(op, _COMPOSITE) and not _has_kernel(op, DispatchKey.CPU)
        self.is_fresh = self.name == "lift_fresh" or any(not each.alias_info for each in returns)
        self.is_pointwise = torch.Tag.pointwise in tags
        self.is_per_item = self.name.startswith("_foreach_")
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        self.may_sync = self.name in ("_to_copy", "copy_", *mixing.INDEXING) or any(
            tag in tags for tag in (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
        )
        self.can_foresee = (
            self.is_fresh
            and op.namespace == "aten"
            and not self.is_per_item
            and self.name != "_unsafe_view"
            and "split" not in self.name
        )
        # A kernel that has run can't take back its update of the running statistics.
        self.foresee_from = 0 if self.name == "native_batch_norm" else _WORTH_FORESEEING
        self.adds_in_float32 = self.name in kernels.PRODUCTS and op._overloadname == "default"
        self.check = kernels.CHECKS.get(self.name)


def _is_filled_by_hand(operator: _Operator, args: Any) -> bool:
    # NumPy's memory, which stays on the host, is the kind that can't be resized.
    return operator.name == "lift_fresh" and args[0].untyped_storage().resizable()


class OperatorMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, machine: Machine, generators: Generators) -> None:
        super().__init__()
        self._machine = machine
        self._generators = generators
        self._operators: dict[int, _Operator] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Nothing is compiled on a virtual GPU, and skipping would import the compiler.
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise the compiler gives up on a function for good, even after we have left.
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind.__torch_dispatch__ is not _PLAIN_DISPATCH for kind in types):
            return NotImplemented  # A subclass unwraps itself, and its parts come back to us.
        try:
            with DisableTorchFunction():
                operator = self._operators.get(id(func))
                if operator is None:
                    if isinstance(func, torch._ops.HigherOrderOperator):
                        return self._run_higher_order(func, args, kwargs or {})
                    operator = self._operators[id(func)] = _Operator(func)
                if operator.is_composite and all(map(_is_dense, tensors_in(args))):
                    return self._take_apart(func, args, kwargs)
                if operator.is_view or self._machine.is_closed:
                    return operator.call(*args, **kwargs)
                return self._run(operator, args, kwargs)
        except Exception as error:
            del args, kwargs
            errors.hide_our_frames(error)
            raise

    def _take_apart(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            return op._op_dk(_COMPOSITE, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _run_higher_order(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        device = max(map(self._machine.device_of, tensors_in(args)), default=HOST)
        result = op(*args, **kwargs)
        if device != HOST:
            for tensor in tensors_in([result]):
                self._machine.place(tensor, device, op.name())
        return result

    def _run(self, operator: _Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        machine = self._machine
        call = machine.thread.call
        tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        source = HOST
        for tensor in tensors:
            source = machine.device_of(tensor)
            if source != HOST:
                break
        device = source
        if call is not None:
            if call.is_mixed:
                mixing.check_operator(machine, operator.op, args, kwargs)
            if call.target is not None:
                device = call.target
            elif not tensors or (source == HOST and _is_filled_by_hand(operator, args)):
                device = call.ambient
            elif call.is_backward:
                call.ambient = source
        elif machine.has_cuda_tensor_type and (not tensors or _is_filled_by_hand(operator, args)):
            device = machine.thread.current_device
        if source == HOST and device == HOST:
            return operator.call(*args, **kwargs)

        if machine.is_bad_fork:
            raise errors.cuda_error("initialization error")
        if operator.check is not None:
            operator.check(operator.name, args)
        if operator.may_sync and source != HOST and self._syncs(operator, device, args, kwargs):
            machine.sync()
        if device == HOST:
            return operator.call(*args, **kwargs)
        if operator.can_foresee:
            self._require_room(operator, device, args, kwargs, tensors)

        try:
            if operator.is_random and kwargs.get("generator") is None:
                with self._generators.drawing_on(device):
                    result = operator.call(*args, **kwargs)
            elif operator.adds_in_float32 and tensors[0].dtype in kernels.HALF_TYPES:
                result = kernels.run_in_float32(operator.op, args, kwargs)
            else:
                result = operator.call(*args, **kwargs)
        except (RuntimeError, IndexError) as error:
            result = kernels.recover(error, operator.op, args, kwargs)
        self._place(operator, result, device, args)
        return result

    def _syncs(self, operator: _Operator, device: int, args: Any, kwargs: dict[str, Any]) -> bool:
        name = operator.name
        if name == "_to_copy":
            is_blocking = not kwargs.get("non_blocking")
            return device == HOST and is_blocking and str(kwargs.get("device")) != "meta"
        if name == "copy_":
            return self._machine.device_of(args[0]) == HOST and not any(args[2:])
        if name in mixing.INDEXING:
            # A mask has to be counted first, unless one number is written through it.
            is_fill = "put" in name and args[2].numel() == 1 and len(args[1]) == 1
            is_fill = is_fill and self._machine.device_of(args[2]) == HOST
            return not is_fill and any(
                index.dtype is torch.bool and self._machine.device_of(index) != HOST
                for index in tensors_in(args[1])
            )
        return kwargs.get("output_size") is None

    def _require_room(
        self, operator: _Operator, device: int, args: Any, kwargs: Any, tensors: list[Tensor]
    ) -> None:
        if not all(map(_is_dense, tensors)):
            return
        totals = self._machine.ledger.devices[device]
        bound = output_size.rough_bound(operator.is_pointwise, args, tensors)
        if bound > operator.foresee_from and bound > totals.limit - totals.live:
            nbytes = output_size.output_bytes(operator.op, args, kwargs)
            self._machine.require_room(device, nbytes, operator.name)

    def _place(self, operator: _Operator, result: Any, device: int, args: Any) -> None:
        machine, name = self._machine, operator.name
        if isinstance(result, Tensor):
            # What is written in place stays where it is, but may have grown or been swapped.
            if operator.is_fresh or name == "set_" or machine.device_of(result) != HOST:
                machine.place(result, device, name)
        elif operator.is_per_item and result:
            for tensor, source in zip(result, tensors_in(args), strict=False):
                if (device := machine.device_of(source)) != HOST:
                    machine.place(tensor, device, name)
        elif name == "_pack_padded_sequence":
            machine.place(result[0], device, name)  # The batch sizes stay on the host.
        elif result is not None:
            for tensor in tensors_in([result]):
                machine.place(tensor, device, name)

"""The tensor methods and attributes that tell a device or change it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stepdoctor.gpu import errors
from stepdoctor.gpu.interception import Interception
from stepdoctor.gpu.machine import HOST, CallState, Machine, dense_parts, device_name
from stepdoctor.gpu.mixing import type_name


def _on_cpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments of `to`, with the CPU for whichever device they name."""
    if args and isinstance(args[0], (str, int, torch.device)):
        return ("cpu", *args[1:]), kwargs
    return args, {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs


class TensorMethods:
    """Each handler takes the function that it stands in for, and then that function's arguments."""

    def __init__(
        self, machine: Machine, mode: TorchFunctionMode, interception: Interception
    ) -> None:
        self._machine = machine
        self._mode = mode
        self._bypassed = interception.bypassed

    def handlers(self) -> dict[Any, Callable[..., Any]]:
        tensor: Any = Tensor
        return {
            tensor.device.__get__: self._device,
            tensor.is_cuda.__get__: lambda _, of: self._machine.device_of(of) != HOST,
            tensor.is_cpu.__get__: lambda get, of: self._machine.device_of(of) == HOST and get(of),
            tensor.grad.__set__: self._set_grad,
            tensor.get_device: lambda _, of: self._machine.device_of(of),
            torch.get_device: lambda _, of: self._machine.device_of(of),
            tensor.to: self._to,
            tensor.cuda: self._cuda,
            tensor.cpu: self._cpu,
            tensor.type: self._type,
            tensor.type_as: self._type_as,
            tensor.numpy: self._numpy,
            tensor.__array__: self._numpy,
            tensor.__dlpack__: self._dlpack,
            tensor.item: self._item,
            tensor.tolist: self._read,
            tensor.__repr__: self._repr,
            tensor.pin_memory: self._pin_memory,
            tensor.is_pinned: self._is_pinned,
            torch.device: self._named_device,
            torch._C._nn._parse_to: self._parse_to,
        }

    def _device(self, get: Any, tensor: Tensor) -> Any:
        device = self._machine.device_of(tensor)
        return get(tensor) if device == HOST else self._machine.torch_devices[device]

    def _set_grad(self, assign: Any, tensor: Tensor, gradient: Any) -> None:
        if isinstance(gradient, Tensor):
            wanted, found = self._machine.device_of(tensor), self._machine.device_of(gradient)
            if wanted != found:
                is_other_type = HOST in (wanted, found)
                kind = "with device type" if is_other_type else "located on device with index"
                names = [
                    device_name(device).partition(":")[0 if is_other_type else 2]
                    for device in (found, wanted)
                ]
                raise RuntimeError(
                    f"attempting to assign a gradient {kind} '{names[0]}' to a tensor {kind} "
                    f"'{names[1]}'. Please ensure that the gradient and the tensor are on the "
                    "same device"
                )
        assign(tensor, gradient)

    def _named_device(self, make: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_bare_index = len(args) == 1 and isinstance(args[0], int)
        return make("cuda", *args) if is_bare_index else make(*args, **kwargs)

    def _parse_to(self, parse: Any, /, *args: Any, **kwargs: Any) -> Any:
        named = args[0] if args else kwargs.get("device", kwargs.get("tensor"))
        if isinstance(named, Tensor):
            named = self._machine.device_of(named)
        if not isinstance(named, int) or named == HOST:
            return parse(*args, **kwargs)
        args, kwargs = _on_cpu(args, kwargs)
        return torch.device("cuda", named), *parse(*args, **kwargs)[1:]

    def _to(self, to: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        machine = self._machine
        named = args[0] if args else None
        if named is None or isinstance(named, torch.dtype):
            named = kwargs.get("device", kwargs.get("tensor"))
        source = target = machine.device_of(tensor)
        if isinstance(named, Tensor):
            target = machine.device_of(named)
        elif named is not None:
            target = machine.resolve(named)
            if target != HOST:
                args, kwargs = _on_cpu(args, kwargs)
        if source == target:
            return to(tensor, *args, **kwargs)
        # `_parse_to` refuses `copy`, and a move copies anyway.
        kwargs.pop("copy", None)
        args = args[: 3 if len(args) > 1 and not isinstance(args[1], bool) else 2]
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        return machine.move(
            tensor,
            target,
            device=device,
            dtype=dtype,
            non_blocking=non_blocking,
            memory_format=layout or torch.preserve_format,
        )

    def _cuda(
        self,
        _func: Any,
        tensor: Tensor,
        device: Any = None,
        non_blocking: bool = False,
        **options: Any,
    ) -> Any:
        device = "cuda" if device is None else device
        if self._machine.resolve(device) == HOST:
            raise RuntimeError("Invalid device, must be cuda device")
        return self._to(Tensor.to, tensor, device, non_blocking=non_blocking, **options)

    def _cpu(self, cpu: Any, tensor: Tensor, /, **options: Any) -> Any:
        if self._machine.device_of(tensor) == HOST:
            return cpu(tensor, **options)
        return self._machine.move(tensor, HOST, **options)

    def _type(self, convert: Any, tensor: Tensor, dtype: Any = None, *args: Any, **kw: Any) -> Any:
        source = self._machine.device_of(tensor)
        if dtype is None:
            return type_name(tensor, source)
        name = f"{dtype.__module__}.{dtype.__name__}" if isinstance(dtype, type) else dtype
        if not isinstance(name, str) or (dtype is Tensor and source == HOST):
            return convert(tensor, dtype, *args, **kw)
        target = HOST
        if name.startswith("torch.cuda."):
            target = self._machine.resolve("cuda") if source == HOST else source
            dtype = name.replace(".cuda", "")
        if source == target:
            return convert(tensor, dtype, *args, **kw)
        converted = torch.empty(0, device="cpu").type(dtype)
        return self._machine.move(tensor, target, dtype=converted.dtype)

    def _type_as(self, _func: Any, tensor: Tensor, other: Tensor) -> Any:
        return self._to(Tensor.to, tensor, other)

    def _numpy(self, convert: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        device = self._machine.device_of(tensor)
        if device != HOST:
            if not kwargs.get("force"):
                raise TypeError(
                    f"can't convert {device_name(device)} device type tensor to numpy. "
                    "Use Tensor.cpu() to copy the tensor to host memory first."
                )
            tensor = self._machine.move(tensor.detach(), HOST)
        return convert(tensor, *args, **kwargs)

    def _dlpack(self, export: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if self._machine.device_of(tensor) != HOST:
            raise errors.not_emulated(errors.DLPACK)
        return export(tensor, *args, **kwargs)

    def _item(self, item: Any, tensor: Tensor) -> Any:
        # Optimizers read a counter on the host for each parameter.
        if type(tensor) is Tensor and self._machine.device_of(tensor) == HOST:
            with self._bypassed():
                return item(tensor)
        return item(tensor)

    def _read(self, read: Any, tensor: Tensor) -> Any:
        if self._machine.device_of(tensor) != HOST:
            self._machine.sync()
        return read(tensor)

    def _repr(self, show: Any, tensor: Tensor, /, **kwargs: Any) -> Any:
        if self._machine.device_of(tensor) == HOST:
            return show(tensor, **kwargs)
        self._machine.sync()
        call = CallState(HOST)
        call.has_synced = True
        with self._mode, torch._C.DisableTorchFunctionSubclass(), self._bypassed():
            return self._machine.run(call, torch._tensor_str._str, tensor, **kwargs)

    def _pin_memory(self, _func: Any, tensor: Tensor, device: Any = None) -> Tensor:
        source = self._machine.device_of(tensor)
        if source != HOST:
            raise RuntimeError(
                f"cannot pin '{type_name(tensor, source)}' only dense CPU tensors can be pinned"
            )
        if self._is_pinned(None, tensor):
            return tensor
        pinned = tensor.clone()
        self._machine.pinned.update(part.untyped_storage() for part in dense_parts(pinned))
        return pinned

    def _is_pinned(self, _func: Any, tensor: Tensor, device: Any = None) -> bool:
        return any(part.untyped_storage() in self._machine.pinned for part in dense_parts(tensor))

"""Functions whose CUDA form treats devices otherwise than the operators that the CPU runs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepdoctor.gpu.machine import HOST, CallState, Machine, device_name, tensors_in, unseen


def _refuse_backward(_gradients: object) -> None:
    raise RuntimeError("cudnn RNN backward can only be called in training mode")


class Composites:
    """Each handler takes the function that it stands in for, and then that function's arguments."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def handlers(self) -> dict[Any, Callable[..., Any]]:
        recurrent = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
        return {
            **dict.fromkeys(recurrent, self._recurrent),
            torch._pack_padded_sequence: self._pack,
            torch._pad_packed_sequence: self._with_sizes_on_the_host,
            F.ctc_loss: self._moving_its_arguments,
            torch.ctc_loss: self._moving_its_arguments,
            F.one_hot: self._one_hot,
        }

    def _on_first_device(self, args: Any, kwargs: dict[str, Any]) -> CallState:
        return CallState(self._machine.device_of(tensors_in((*args, *kwargs.values()))[0]))

    def _moving_its_arguments(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._machine.run(self._on_first_device(args, kwargs), func, *args, **kwargs)

    def _one_hot(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = self._on_first_device(args, kwargs)
        # Only the CPU reads the labels to check them against a given count of classes.
        call.has_synced = (args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) != -1
        return self._machine.run(call, func, *args, **kwargs)

    def _recurrent(self, func: Any, rows: Tensor, /, *args: Any) -> Any:
        machine = self._machine
        is_packed = isinstance(args[2], (list, tuple))
        hidden, weights, _, _, _, is_training, *_ = args[1:] if is_packed else args
        device = machine.device_of(rows)
        for kind, tensors in (("hidden", hidden), ("parameter", weights)):
            for other in machine.devices_of(tensors_in([tensors])) - {device}:
                raise RuntimeError(
                    f"Input and {kind} tensors are not at the same device, found input tensor at "
                    f"{device_name(device)} and {kind} tensor at {device_name(other)}"
                )
        outputs = machine.run(CallState(device), func, rows, *args)
        if device != HOST and not is_training and torch.backends.cudnn.enabled:
            for output in outputs:
                if output.grad_fn is not None:
                    output.grad_fn.register_prehook(_refuse_backward)
        return outputs

    def _pack(self, pack: Any, rows: Tensor, lengths: Tensor, batch_first: bool) -> Any:
        device = self._machine.device_of(lengths)
        if device != HOST:
            raise RuntimeError(
                "'lengths' argument should be a 1D CPU int64 tensor, "
                f"but got {lengths.dim()}D {device_name(device)} Long tensor"
            )
        return self._with_sizes_on_the_host(pack, rows, lengths, batch_first)

    def _with_sizes_on_the_host(self, func: Any, /, *args: Any) -> Any:
        rows, sizes = self._moving_its_arguments(func, *args)
        with unseen():
            return rows, sizes.clone()

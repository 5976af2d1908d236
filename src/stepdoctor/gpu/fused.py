"""Dropout and attention, which a card runs as one kernel that keeps far less than the CPU's steps.

The CPU's steps run unseen, so the values stay a CPU run's; the bytes counted are the card's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepdoctor.gpu.errors import hide_our_frames
from stepdoctor.gpu.interception import Interception
from stepdoctor.gpu.machine import HOST, Machine, is_dense, tensors_in, unseen
from stepdoctor.gpu.randomness import Generators
from stepdoctor.patching import Patches


class _Fused:
    def __init__(
        self, machine: Machine, generators: Generators, interception: Interception
    ) -> None:
        self._machine = machine
        self._generators = generators
        self._interception = interception

    def _device(self, tensors: list[Tensor]) -> int:
        """The one device of some plain tensors, unless they are being traced or transformed."""
        if torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python):
            return HOST  # A probe, which is not counted.
        if torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
            return HOST
        with torch._C.DisableTorchFunction():
            if not all(type(x) is Tensor and is_dense(x) for x in tensors):
                return HOST
        devices = self._machine.devices_of(tensors)
        return devices.pop() if len(devices) == 1 else HOST

    def _run(
        self, name: str, device: int, compute: Callable[[], Tensor], saved: list[Any], extra: int
    ) -> Tensor:
        """Count the output, and until backward the storages in `saved` and `extra` bytes more."""
        with self._generators.drawing_on(device), self._interception.bypassed():
            output = compute()
        with unseen():
            self._machine.place(output, device, name)
            is_checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
            if output.grad_fn is not None and not is_checkpointed:
                saved.append(torch.UntypedStorage(extra))
                self._machine.place_storage(saved[-1], device, name)
                output.grad_fn.register_hook(lambda *_: saved.clear())
        return output

    def dropout(self, original: Any, tensor: Tensor, p: float, train: bool) -> Any:
        device = self._device([tensor]) if train and 0 < p < 1 else HOST
        if device == HOST or not tensor.numel():
            return original(tensor, p, train)
        self._machine.require_room(device, tensor.nbytes, "native_dropout")
        # The mask takes a byte for each element.
        compute = partial(original, tensor, p, train)
        return self._run("native_dropout", device, compute, [], tensor.numel())

    def attention(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._attend(original, args, kwargs)
        except Exception as error:
            del args, kwargs
            hide_our_frames(error)
            raise

    def _attend(self, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        compute = partial(original, *args, **kwargs)
        tensors = tensors_in((*args, *kwargs.values()))
        if not tensors or self._machine.device_of(tensors[0]) == HOST:
            return compute()
        is_fused = torch.backends.cuda.mem_efficient_sdp_enabled() or (
            torch.backends.cuda.flash_sdp_enabled()
        )
        if not torch.backends.cuda.math_sdp_enabled():
            # The script chose among the card's kernels, of which the CPU has only one.
            compute = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])(compute)
        # Without dropout the CPU has a fused kernel too.
        has_dropout = args[4] if len(args) > 4 else kwargs.get("dropout_p")
        device = self._device(tensors) if is_fused and has_dropout else HOST
        if device == HOST or tensors[0].dim() != 4 or tensors[0].dtype is torch.float64:
            return compute()
        storages = [tensor.untyped_storage() for tensor in tensors]
        log_sums = 4 * tensors[0].shape[:-1].numel()
        return self._run("_efficient_attention_forward", device, compute, storages, log_sums)


def install(
    machine: Machine, generators: Generators, interception: Interception, patches: Patches
) -> None:
    fused = _Fused(machine, generators, interception)
    # Not left to the function mode, which is off inside torch's own Python functions.
    patches.wrap(F, "scaled_dot_product_attention", fused.attention)
    patches.wrap(torch._VF, "dropout", fused.dropout)

"""Where CUDA's kernels and the CPU's differ in what they accept."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stepdoctor.gpu import errors
from stepdoctor.gpu.machine import tensors_in

_INTEGER_NAMES = {
    torch.uint8: "Byte",
    torch.int8: "Char",
    torch.int16: "Short",
    torch.int32: "Int",
    torch.int64: "Long",
}
_PRODUCT_KERNELS = {
    "mm": "addmm_cuda",
    "addmm": "addmm_cuda",
    "bmm": "baddbmm_cuda",
    "baddbmm": "baddbmm_cuda",
    "mv": "addmv_impl_cuda",
    "addmv": "addmv_impl_cuda",
    "dot": "dot",
}
HALF_TYPES = (torch.float16, torch.bfloat16)
PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"})
"""A card adds these up in float32. So do we: most CPUs are very slow at them in half precision."""
# What the CPU's kernel says where CUDA's trips an assertion.
_ASSERTIONS = {
    "embedding": "index out of range",
    "nll_loss_forward": "is out of bounds",
    "nll_loss2d_forward": "is out of bounds",
    "binary_cross_entropy": "should be between 0 and 1",
}


def _refuse_integer_product(name: str, args: Any) -> None:
    left, right = args[-2:]
    if left.dtype in _INTEGER_NAMES and left.dtype is right.dtype and left.numel():
        raise NotImplementedError(
            f"\"{_PRODUCT_KERNELS[name]}\" not implemented for '{_INTEGER_NAMES[left.dtype]}'"
        )


CHECKS: dict[str, Callable[[str, Any], None]] = dict.fromkeys(
    _PRODUCT_KERNELS, _refuse_integer_product
)
"""By operator: raises for arguments that only the CPU accepts."""


def run_in_float32(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Compute an operator on half-precision tensors in float32, and round its result."""
    kinds = {tensor.dtype for tensor in tensors_in(args) if tensor.is_floating_point()}
    if len(kinds) > 1:
        return op(*args, **kwargs)  # The kernel has its own words for this mistake.
    (half,) = kinds
    result = op(*_converted(args, half, torch.float32), **kwargs)
    return _converted(result, torch.float32, half)


def _converted(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda each: each.to(new) if each.dtype is old else each, values)


def recover(error: Exception, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Do what CUDA does with arguments that the CPU's kernel refused."""
    name, message = op._opname, str(error)
    if name in _ASSERTIONS and _ASSERTIONS[name] in message:
        assertion = errors.cuda_error("device-side assert triggered")
        assertion.add_note(f"The virtual GPU can say more than a real one: {message}")
        raise assertion from None
    if message.startswith("Could not run") and "'CPU' backend" in message:
        raise errors.not_emulated(f"{op}, which has no kernel for the CPU") from None
    raise

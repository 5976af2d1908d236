"""Takes chance out of a forward pass, so that two ways to compute a loss can be compared."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

# What each draw becomes. Masks keep everything, and 0.5 passes for both uniform and normal noise.
_DRAWS = {
    **dict.fromkeys(["bernoulli", "exponential", "geometric", "log_normal"], 1),
    **dict.fromkeys(["rand", "rand_like", "randn", "randn_like", "cauchy"], 0.5),
}
# Fused kernels take their dropout as an argument, forward and backward.
_DROPOUT_ARGUMENTS = ("dropout_p", "dropout")
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution", "mkldnn_rnn_layer"}
_TF32_ROUNDING = 2.0**-10


def eagerly() -> AbstractContextManager[Any]:
    """Run compiled code as written: a dispatch mode would otherwise turn it off for good."""
    return (
        torch.compiler.set_stance("force_eager")
        if "torch._dynamo" in sys.modules
        else nullcontext()
    )


def batch_norms(modules: Iterable[nn.Module]) -> list[_BatchNorm]:
    """The layers that normalise by the statistics of the rows that they are given."""
    norms = (module for module in modules if isinstance(module, _BatchNorm))
    return [norm for norm in norms if norm.training or norm.running_mean is None]


@contextmanager
def fixed_statistics(modules: Iterable[nn.Module]) -> Iterator[None]:
    norms = [(norm, norm.training, norm._buffers.copy()) for norm in batch_norms(modules)]
    try:
        for norm, _, _ in norms:
            norm.training = False
            if norm.running_mean is None:
                like = next((p for module in modules for p in module.parameters()), torch.empty(0))
                norm.running_mean = like.new_zeros(norm.num_features)
                norm.running_var = like.new_ones(norm.num_features)
        yield
    finally:
        for norm, training, buffers in norms:
            norm.training = training
            norm._buffers.update(buffers)


class Calm(TorchDispatchMode):
    """Turns dropout off and gives every row the same noise, with the model still in train mode."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.still_random = False
        """A draw had no constant to stand in for it."""
        self.product_rounding = self.scalar_rounding = torch.finfo(torch.float64).eps
        """The coarsest precision that a matrix product has had, and that a scalar has."""
        self._jitter = False

    @contextmanager
    def jittering(self) -> Iterator[None]:
        """Disturb products as another kernel's rounding might, to show how far that carries."""
        self._jitter = True
        try:
            yield
        finally:
            self._jitter = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run(func, args, dict(kwargs or {}))

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        names = [argument.name for argument in func._schema.arguments]
        if name == "_cudnn_init_dropout_state" or (name == "random_" and args[0].ndim == 0):
            # cuDNN seeds and caches its recurrent layers' dropout, which the next branch disables.
            return func(*args, **kwargs)
        if dropout := next((found for found in _DROPOUT_ARGUMENTS if found in names), None):
            index = names.index(dropout)
            if index < len(args):
                args = (*args[:index], 0.0, *args[index + 1 :])
            elif dropout in kwargs:
                kwargs[dropout] = 0.0
        elif torch.Tag.nondeterministic_seeded in func.tags:
            if "generator" in kwargs:
                kwargs["generator"] = None
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            return self._steady(name.rstrip("_"), given, func(*args, **kwargs))
        result = func(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and first.is_floating_point():
            if name in _PRODUCTS:
                self._round(name, first)
            if first.ndim == 0:
                self.scalar_rounding = max(self.scalar_rounding, torch.finfo(first.dtype).eps)
        return result

    def _steady(self, name: str, given: dict[str, Any], result: Any) -> Any:
        if name in _DRAWS:
            result.fill_(_DRAWS[name])
        elif name == "native_dropout":
            kept = 1 - given["p"] if given["train"] is not False else 1
            result[0].copy_(given["input"]).mul_(1 / kept if kept else 0)
            result[1].fill_(True)
        elif name == "uniform":
            result.fill_((given.get("from", 0) + given.get("to", 1)) / 2)
        elif name == "normal":
            result.fill_(0.5).mul_(given.get("std", 1)).add_(given.get("mean", 0))
        elif name in ("randint", "randint_like"):
            result.fill_((given.get("low", 0) + given["high"] - 1) // 2)
        else:
            self.still_random = True
        return result

    def _round(self, name: str, product: Tensor) -> None:
        rounding = torch.finfo(product.dtype).eps / 2
        if product.dtype == torch.float32:
            # Long float32 sums lose several bits, and cards may multiply in TF32.
            rounding = _TF32_ROUNDING if _may_use_tf32(name, product) else 16 * rounding
        self.product_rounding = max(self.product_rounding, rounding)
        if self._jitter:
            product.addcmul_(product, torch.randn_like(product), value=rounding)


def _may_use_tf32(name: str, product: Tensor) -> bool:
    # The dispatch key, as an emulated card has the device's name and the host's arithmetic.
    if not torch._C._dispatch_keys(product).has(torch._C.DispatchKey.CUDA):
        return False
    return name == "convolution" or torch.backends.cuda.matmul.fp32_precision == "tf32"

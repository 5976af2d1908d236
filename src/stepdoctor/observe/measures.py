"""Reads numbers from live tensors without leaving a mark on them, the graph or the RNG."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stepdoctor.facts import Value

MOST_ELEMENTS = 1 << 26
"""Larger tensors are not scanned in the trace: they may be data sets that live on disk."""
_SAMPLE = 64
_MOST_TOKENS = 1 << 16
_MOST_COPIED = 1 << 20

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_DTYPES = _FLOATS | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}


@contextmanager
def quietly() -> Iterator[None]:
    """Keep our own calls from every mode and tensor subclass."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def is_readable(tensor: Tensor) -> bool:
    """Reading it is plain arithmetic: no collective, compilation or graph capture is involved."""
    return (
        tensor.dtype in _DTYPES
        and tensor.layout is torch.strided
        and not (tensor._python_dispatch or tensor.is_nested)  # type: ignore[attr-defined]
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
        and (tensor.is_cpu or tensor.is_mps or (tensor.is_cuda and not is_capturing()))
    )


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def dense(tensor: Tensor) -> Tensor | None:
    """The numbers that this process holds of a tensor, which may be sparse or sharded."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor.layout is torch.sparse_coo:
        tensor = tensor.detach()._values()
    if tensor.is_complex() and not tensor.is_conj():
        tensor = torch.view_as_real(tensor.detach())
    if not is_readable(tensor) or not tensor.numel():
        return None
    if tensor.untyped_storage().nbytes() == 0:  # Freed by FSDP, or a lazy zero.
        return None
    return tensor.detach()


def span(tensor: Tensor) -> tuple[float, float] | tuple[None, None]:
    """The least and greatest element; both NaN if any is."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        numbers = dense(tensor)
        if numbers is None:
            return None, None
        if numbers.numel() == 1:
            only = numbers.item()
            return only, only
        # `aminmax` would copy a tensor that is not contiguous.
        if numbers.is_contiguous():
            low, high = numbers.aminmax()
        else:
            low, high = numbers.amin(), numbers.amax()
        return low.item(), high.item()


def is_finite(tensor: Tensor) -> bool:
    return all(end is None or math.isfinite(end) for end in span(tensor))


def norms(tensors: Iterable[Tensor | None]) -> list[float | None]:
    """Each tensor's Euclidean norm, with one read for each device."""
    with quietly():
        pending = [None if tensor is None else lazy_norm(tensor) for tensor in tensors]
        by_device: dict[torch.device, list[Tensor]] = {}
        for norm in pending:
            if norm is not None:
                by_device.setdefault(norm.device, []).append(norm)
        read = {device: iter(torch.stack(group).tolist()) for device, group in by_device.items()}
        return [None if norm is None else next(read[norm.device]) for norm in pending]


def lazy_norm(tensor: Tensor) -> Tensor:
    numbers = dense(tensor)
    if numbers is None or numbers.dtype not in _FLOATS:
        # Unreadable is not the same as zero, and must never pass for it.
        return torch.tensor(1.0 if tensor.numel() else 0.0, device="cpu")
    wider = torch.float32 if numbers.dtype is torch.float16 else None
    norm: Tensor = torch.linalg.vector_norm(numbers, dtype=wider)
    return norm.float()


def sample(tensor: Tensor) -> list[float]:
    """A few elements, spread over the tensor and the same ones each time."""
    with quietly():
        numbers = dense(tensor)
        if numbers is None:
            return []
        if not numbers.is_contiguous():
            while numbers.numel() > _MOST_COPIED and numbers.dim() > 1:
                numbers = numbers[len(numbers) // 2]
        flat = numbers.reshape(-1)
        return flat[:: (len(flat) // _SAMPLE) | 1][: 2 * _SAMPLE].tolist()


def digest(tensor: Tensor) -> int | None:
    """Equal for equal tensors, and almost never for others."""
    with quietly():
        numbers = dense(tensor)
        if numbers is None or numbers.numel() > MOST_ELEMENTS:
            return None
        small = numbers.is_floating_point() or numbers.numel() <= _MOST_COPIED
        return hash((numbers.shape, numbers.sum().item() if small else 0, *sample(numbers)))


def tensors_in(thing: Any, depth: int = 3) -> Iterator[Tensor]:
    """The tensors in a batch, however it is nested."""
    if isinstance(thing, Tensor):
        yield thing
    elif depth and isinstance(thing, list | tuple | Mapping):
        items = list(thing.values()) if isinstance(thing, Mapping) else thing
        for item in items[:64]:
            yield from tensors_in(item, depth - 1)


def _rows(numbers: Tensor) -> Tensor:
    """The first rows: enough to judge by, and small enough to copy."""
    if numbers.dim() < 2:
        return numbers.reshape(-1)[:_MOST_COPIED]
    return numbers[: max(1, _MOST_COPIED * len(numbers) // numbers.numel())]


def _distribution(numbers: Tensor) -> dict[str, Any]:
    """Along which dimensions it sums to one, as it is and after `exp`."""
    if numbers.dim() < 2 or not numbers.is_floating_point():
        return {}
    rows = _rows(numbers).float()
    dims = [dim for dim in {1, numbers.dim() - 1} if numbers.shape[dim] > 1]

    def normalised(candidate: Tensor) -> list[int]:
        return [dim for dim in dims if (candidate.sum(dim) - 1).abs().max() < 0.02]

    return {
        "probabilities": normalised(rows) if rows.min() >= 0 else [],
        "log_probabilities": normalised(rows.exp()),
    }


def _tokens(numbers: Tensor) -> dict[str, Any]:
    fits = not numbers.is_floating_point() and numbers.numel() <= _MOST_TOKENS
    return {"tokens": numbers.reshape(-1).tolist()} if fits else {}


def _saturation(limit: float) -> Callable[[Tensor], dict[str, Any]]:
    return lambda numbers: {"saturated": (_rows(numbers).abs() > limit).float().mean().item()}


_GATED = frozenset({"lstm", "gru", "rnn_tanh", "lstm_cell", "gru_cell", "rnn_tanh_cell"})

# Call name -> (argument position, measure). A limit is where the slope is 1% of its greatest.
_BY_CALL: dict[str, list[tuple[int, Callable[[Tensor], dict[str, Any]]]]] = {
    "cross_entropy": [(0, _distribution), (1, _tokens)],
    "nll_loss": [(0, _distribution), (1, _tokens)],
    "kl_div": [(0, _distribution), (1, _distribution)],
    "ctc_loss": [(0, _distribution)],
    "embedding": [(0, _tokens)],
    "tanh": [(0, _saturation(3.0))],
    "sigmoid": [(0, _saturation(6.0))],
}


def measure_arguments(op: str, arguments: tuple[Any, ...], values: tuple[Any, ...]) -> None:
    """Add to the arguments' records what rules need to know of them for this call."""
    if op in _GATED and len(arguments) > 2 and isinstance(values[0], Value):
        weight = arguments[2][0] if isinstance(arguments[2], list | tuple) else arguments[2]
        with quietly():
            given = dense(arguments[0])
            fits = (
                given is not None and given.shape[-1:] == weight.shape[1:] and is_readable(weight)
            )
            if given is not None and fits:
                drive = (
                    _rows(given).reshape(-1, given.shape[-1])[:256].float()
                    @ weight.detach().float().T
                )
                values[0].measures["saturates_gates"] = _saturation(6.0)(drive)["saturated"]
    for position, measure in _BY_CALL.get(op, ()):
        if position < len(values) and isinstance(values[position], Value):
            with quietly():
                numbers = dense(arguments[position])
                if numbers is not None and _rows(numbers).numel() <= 2 * _MOST_COPIED:
                    values[position].measures.update(measure(numbers))

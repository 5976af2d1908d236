"""Reads a loss as a weighted sum of reductions, and what each of them was divided by."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Edge = tuple[Any, int]
"""An autograd node, and which of its outputs is meant."""

_MEAN, _SUM = 1, 2  # at::Reduction
_KEEP_VALUE = {"ToCopy", "Clone", "Alias", "View", "UnsafeView", "Squeeze", "Unsqueeze"}
_COUNTERS = {"sum", "count_nonzero"}


@dataclass(frozen=True)
class Term:
    value: float
    """What it adds to the loss."""
    counts: tuple[float, ...]
    """Every number that it may be a mean over, outermost first."""
    looks_summed: bool


@dataclass(frozen=True)
class Reading:
    """One forward pass's loss, in plain numbers. A term has the same key in every pass."""

    rows: int
    value: float
    terms: dict[Hashable, Term]
    compiled: bool

    def rest(self) -> float:
        """The part of the loss that has no gradient."""
        return self.value - sum(term.value for term in self.terms.values())


def _kind(node: Any) -> str:
    return str(node.name()).partition("Backward")[0]


def _inputs(node: Any) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def _size(edge: Edge) -> int:
    return math.prod(edge[0]._input_metadata[edge[1]].shape)


def _number(saved: Tensor) -> float:
    # A dispatch mode would be handed a Python number that the graph had wrapped, and reject it.
    with torch._C._DisableTorchDispatch():
        return float(saved)


def _linear_inputs(node: Any) -> list[tuple[Edge, float, float | None]]:
    """(input, multiplier, divisor) for each scalar that this node adds up; else nothing."""
    kind, inputs = _kind(node), _inputs(node)
    if kind in ("Sum", "Mean") and _kind(inputs[0][0]) == "Stack":
        stacked = _inputs(inputs[0][0])
        divisor = float(_size(inputs[0])) if kind == "Mean" else None
        return [(edge, 1.0, divisor) for edge in stacked if all(_size(e) == 1 for e in stacked)]
    if not inputs or any(_size(edge) != 1 for edge in inputs):
        return []
    on_left = node.next_functions[0][0] is not None
    if kind in ("Add", "Sub", "Rsub"):
        alpha = float(getattr(node, "_saved_alpha", 1))
        signs = {"Add": (1.0, alpha), "Sub": (1.0, -alpha), "Rsub": (-alpha, 1.0)}[kind]
        signed = zip(node.next_functions, signs, strict=False)
        return [(edge, sign, None) for edge, sign in signed if edge[0] is not None]
    if len(inputs) > 1:
        return []
    if kind == "Mul":
        return [(inputs[0], _number(node._saved_other if on_left else node._saved_self), None)]
    if kind == "Div" and on_left:
        return [(inputs[0], 1.0, _number(node._saved_other))]
    if kind == "Neg" or kind in _KEEP_VALUE:
        return [(inputs[0], -1.0 if kind == "Neg" else 1.0, None)]
    return []


def _scalar_nodes(node: Any, past_forks: bool) -> Iterator[Any]:
    """This node and the scalar arithmetic beneath it, down to the reductions."""
    pending, seen = [node], {node}
    for node in pending:
        yield node
        if hasattr(node, "_saved_reduction") or _kind(node) in ("Sum", "Mean", "Nansum"):
            continue
        below = [edge[0] for edge in _inputs(node) if _size(edge) == 1 and edge[0] not in seen]
        if past_forks or (len(below) == 1 and _kind(node) != "Add"):
            seen.update(below)
            pending += below


def _own_count(node: Any) -> float | None:
    kind = _kind(node)
    if kind == "Mean" or getattr(node, "_saved_reduction", None) == _MEAN:
        # Negative log likelihood leaves ignored targets out, and adds up the class weights.
        weighted = kind.startswith("NllLoss")
        return float(node._saved_total_weight if weighted else _size(_inputs(node)[0]))
    if kind == "Div":
        return next((divisor for _, _, divisor in _linear_inputs(node)), None)
    return None


def _is_sum(node: Any) -> bool:
    return _kind(node) in ("Sum", "Nansum") or getattr(node, "_saved_reduction", None) == _SUM


class LossReader(TorchFunctionMode):
    """Keeps the scalars of one forward pass, as the graph keeps only their derivatives."""

    def __init__(self) -> None:
        super().__init__()
        self._scalars: dict[Edge, tuple[Tensor, Hashable]] = {}
        self._tallies: list[Tensor] = []

    def run(self, loss_fn: Callable[..., Any], piece: tuple[Any, ...]) -> Any:
        with self:
            return loss_fn(*piece)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self._watch(func, args, kwargs or {})

    def _watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        # Arguments too: custom functions and compiled code make scalars that no mode sees.
        for argument in args[:2]:
            self._keep(argument)
        result = func(*args, **kwargs)
        self._keep(result)
        is_tally = getattr(func, "__name__", "") in _COUNTERS and isinstance(result, Tensor)
        if is_tally and result.ndim == 0 and not result.requires_grad:
            self._tallies.append(result.clone())
        return result

    def _keep(self, value: Any) -> None:
        if not (isinstance(value, Tensor) and value.grad_fn is not None and value.numel() == 1):
            return
        edge = (value.grad_fn, value.output_nr)
        if edge not in self._scalars and torch.is_grad_enabled():
            # A copy, since `loss += ...` overwrites the original.
            self._scalars[edge] = (value.clone(), _call_site())

    def read(
        self, loss: Tensor, rows: int, *, by_term: bool
    ) -> tuple[Reading, dict[Hashable, tuple[Tensor, float]]]:
        """The reading, and each term as a live scalar with its factor in the loss."""
        terms: dict[Hashable, Term] = {}
        live: dict[Hashable, tuple[Tensor, float]] = {}
        repeats: Counter[Hashable] = Counter()
        compiled = False
        for scalar, site, node, factor, divisors in self._reductions(loss, by_term):
            nodes = list(_scalar_nodes(node, past_forks=by_term))
            counts = [*divisors, *(n for n in map(_own_count, nodes) if n is not None)]
            value = scalar.item() * factor
            if value == 0 and 1 in counts and any(tally.item() == 0 for tally in self._tallies):
                # `clamp(min=1)` or `max(n, 1)` stood in for a count of nothing.
                counts = [0.0 if count == 1 else count for count in counts]
            compiled |= any(_kind(below) == "CompiledFunction" for below in nodes)
            key = (site, _kind(node), len(counts))
            repeats[key] += 1
            terms[key, repeats[key]] = Term(value, tuple(counts), any(map(_is_sum, nodes)))
            live[key, repeats[key]] = (scalar, factor)
        return Reading(rows, loss.item(), terms, compiled), live

    def _reductions(
        self, loss: Tensor, by_term: bool
    ) -> Iterator[tuple[Tensor, Hashable, Any, float, tuple[float, ...]]]:
        if loss.grad_fn is None:
            return
        root = (loss.grad_fn, loss.output_nr)
        if not by_term or root not in self._scalars:
            yield loss, (), loss.grad_fn, 1.0, ()
            return
        pending: list[tuple[Edge, float, tuple[float, ...]]] = [(root, 1.0, ())]
        while pending:
            edge, factor, divisors = pending.pop()
            parts = _linear_inputs(edge[0])
            if not parts or any(part not in self._scalars for part, _, _ in parts):
                yield *self._scalars[edge], edge[0], factor, divisors
                continue
            for part, times, divisor in reversed(parts):
                if divisor is None:
                    pending.append((part, factor * times, divisors))
                else:
                    share = factor / divisor if divisor else math.nan
                    pending.append((part, share, (*divisors, divisor)))


def _call_site() -> Hashable:
    """The lines that led here from the loss function, without those that hooks come and go on."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not LossReader.run.__code__:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "stepdoctor"):
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)

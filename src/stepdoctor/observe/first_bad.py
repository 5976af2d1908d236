"""Works out which call made the first NaN or infinity of a forward pass."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepdoctor.facts import BadNumber, Value
from stepdoctor.facts.lineage import ancestors
from stepdoctor.observe import measures
from stepdoctor.observe.graph import Graph, Node, op_of, saved
from stepdoctor.observe.outlines import Outlines
from stepdoctor.observe.registry import dtype_name

_RESULTS = ("result", "result0", "output")
_STATISTICS = (
    "result1",
    "result2",
    "result3",
    "logsumexp",
    "total_weight",
    "attn_mask",
    "attn_bias",
)
_MOVES = frozenset(
    {"view", "unsafe_view", "reshape_alias", "t", "transpose", "permute", "expand", "clone"}
    | {"squeeze", "unsqueeze", "slice", "select", "split", "neg", "relu"}
)

_OF_ONE_OPERAND = ("log", "log2", "log10", "log1p", "acos", "asin", "acosh", "atanh", "logit")

# For nodes that save their operands and not their result.
_RECOMPUTE: dict[str, Callable[[Node, dict[str, Tensor]], Tensor]] = {
    **dict.fromkeys(_OF_ONE_OPERAND, lambda node, s: getattr(torch, op_of(node))(s["self"])),
    "div": lambda _, s: s.get("self", torch.ones_like(s["other"])) / s["other"],
    "mul": lambda _, s: s["self"] * s["other"],
    "xlogy": lambda _, s: torch.xlogy(s["self"], s["other"]),
    "pow": lambda node, s: s["self"] ** s.get("exponent", node._saved_exponent),
    "nll_loss": lambda node, s: 0 / (s["total_weight"] + (node._saved_reduction != 1)),
}
_RECOMPUTE["nll_loss2_d"] = _RECOMPUTE["nll_loss"]


def name_of(low: float | None, high: float | None) -> str:
    return "NaN" if high is not None and math.isnan(high) else "inf" if high == math.inf else "-inf"


def is_deliberate(value: Value) -> bool:
    """An infinity that the user wrote out, as in an attention mask."""
    constants = (*value.args, *value.kwargs.values())
    written = any(isinstance(number, float) and math.isinf(number) for number in constants)
    return written or (value.op in ("unknown", "tensor") and value.high != math.inf)


def origin_in_trace(bad: Value) -> Value:
    """Follow a bad number back through traced calls to the one that made it."""
    while True:
        sources = [source for source in bad.inputs if source.has_nan]
        if not sources and not ("softmax" in bad.op and bad.inputs[0].high != math.inf):
            infinite = [source for source in bad.inputs if source.is_bad]
            sources = [source for source in infinite if _is_accidental(source)]
        if not sources:
            return bad
        bad = min(sources, key=lambda source: source.serial)


def _is_accidental(infinite: Value) -> bool:
    chain = [value for value in ancestors(infinite, lambda v: v.is_bad) if value.is_bad]
    firsts = [value for value in chain if not any(source.is_bad for source in value.inputs)]
    return not all(is_deliberate(value) for value in firsts)


def from_trace(bad: Value, number: BadNumber) -> BadNumber:
    origin = origin_in_trace(bad)
    number.phase = "forward" if origin.inputs and origin.op != "alias" else "input"
    if origin.weight and origin.weight.is_parameter:
        number.phase, number.weights = "weights", [origin.weight]
    number.op, number.value, number.operands = origin.op, origin, list(origin.inputs)
    number.result, number.example, number.exact = name_of(origin.low, origin.high), (), True
    return number


def operands_of(node: Node) -> dict[str, Tensor]:
    return {
        name: tensor
        for name, tensor in saved(node).items()
        if name not in _RESULTS + _STATISTICS and tensor.is_floating_point()
    }


def describe_operands(
    number: BadNumber, operands: dict[str, Tensor], result: Tensor | None
) -> None:
    """Add the operands' ranges, and their values where `result` first went bad."""
    ordered = sorted(operands.items(), key=lambda item: item[0] != "self")
    for name, tensor in ordered:
        low, high = measures.span(tensor)
        operand = Value(
            name, shape=tuple(tensor.shape), dtype=dtype_name(tensor), low=low, high=high
        )
        number.operands.append(operand)
    if result is not None and result.numel() and all(_fits(t, result) for _, t in ordered):
        where = int((~result.isfinite()).flatten().to(torch.uint8).argmax())
        number.example = tuple(t.expand_as(result).flatten()[where].item() for _, t in ordered)


def _fits(operand: Tensor, result: Tensor) -> bool:
    pairs = zip(reversed(operand.shape), reversed(result.shape), strict=False)
    return operand.dim() <= result.dim() and all(size in (1, full) for size, full in pairs)


def _result_of(node: Node) -> Tensor | None:
    op, tensors = op_of(node), saved(node)
    if kept := [tensors[name] for name in _RESULTS if name in tensors]:
        return kept[0]
    if op == "mean" and not math.prod(node._saved_self_sym_sizes):
        return torch.tensor(math.nan, device="cpu")
    if (
        getattr(node, "_saved_reduction", 0) == 1
        and "self" in tensors
        and not tensors["self"].numel()
    ):
        return torch.tensor(math.nan, device="cpu")
    if op == "var" and "self" in tensors:
        per_group = tensors["self"].numel() / max(1, math.prod(node._input_metadata[0].shape))
        correction = 1 if node._saved_correction is None else node._saved_correction
        return torch.tensor(math.nan if per_group <= correction else 0.0, device="cpu")
    try:
        return _RECOMPUTE[op](node, tensors)
    except KeyError:  # Not in the table, or this derivative did not need that operand.
        return None


def from_graph(graph: Graph, outlines: Outlines, number: BadNumber) -> BadNumber:
    """Read the first bad number from what the nodes saved for backward."""

    def is_news(span: Any, usual: list[Value]) -> bool:
        # An infinity that a healthy traced step had too is a mask.
        masked = any(value.is_bad and not value.has_nan for value in usual)
        return math.isnan(span[1]) or not masked

    with measures.quietly(), torch.no_grad():
        for node in graph.in_order():
            operands, result = operands_of(node), _result_of(node)
            for name, tensor in operands.items():
                if not measures.is_finite(tensor):
                    span, maker = measures.span(tensor), outlines.maker(node, graph)
                    if is_news(span, [maker, *maker.inputs] if maker else []):
                        number.result = name_of(*span)
                        producer = getattr(node, f"_saved_{name}").grad_fn
                        return _blame(producer, node, tensor, graph, outlines, number)
            if result is not None and not measures.is_finite(result):
                span, maker = measures.span(result), outlines.maker(node, graph)
                if is_news(span, [maker] if maker else []):
                    number.result = name_of(*span)
                    if op_of(node) == "div" and "self" not in operands:
                        number.result = "inf or NaN"  # It depends on a numerator that is gone.
                    if op_of(node) in _MOVES:
                        return _blame(node, node, result, graph, outlines, number)
                    number.phase, number.op, number.value = "forward", op_of(node), maker
                    describe_operands(number, operands, result)
                    return number
        return _blame(graph.roots[0], graph.roots[0], None, graph, outlines, number)


def _blame(
    producer: Node | None,
    consumer: Node,
    bad: Tensor | None,
    graph: Graph,
    outlines: Outlines,
    number: BadNumber,
) -> BadNumber:
    """A bad tensor came to `consumer`, and no node before had one to show."""
    passes_on = _MOVES | ({"mean", "sum", "abs"} if number.result == "NaN" else set())
    while producer in graph.edges and op_of(producer) in passes_on:
        consumer, producer = producer, graph.edges[producer][0]
    is_inside = producer in graph.edges
    node = producer if is_inside else consumer
    maker = outlines.maker(node, graph)
    data = [v for v in maker.inputs if not v.tracked and v.is_float] if maker else []
    # Sums and products of finite numbers overflow; only a bad input makes them NaN.
    adds_constant = None in graph.edges[node] and op_of(node) != "mul"
    is_sum_of_nan = op_of(node) in ("add", "sub") and number.result == "NaN"
    if not is_inside or (adds_constant and (data or is_sum_of_nan)):
        alike = [v for v in data if bad is not None and v.shape[1:] == tuple(bad.shape[1:])]
        number.phase, number.value = "input", next(iter(alike or data), maker)
        if bad is not None and not is_inside:
            number.operands = [_locate_in_batch(bad)]
    else:
        number.phase, number.op, number.value = "forward", op_of(node), maker
        number.exact = bad is not None
        describe_operands(number, operands_of(node), None)
    return number


def _locate_in_batch(batch: Tensor) -> Value:
    rows = (~batch.isfinite()).reshape(len(batch) if batch.dim() else 1, -1).any(1)
    bad_rows = {"bad_rows": rows.nonzero().flatten()[:64].tolist()}
    return Value("batch", shape=tuple(batch.shape), dtype=dtype_name(batch), measures=bad_rows)

"""Decides what an out-of-memory error is put down to, and words what all causes share."""

import ast
import re
from dataclasses import dataclass
from typing import Literal

from stepdoctor.facts import Crash, Place
from stepdoctor.facts.devices import Holder, Shortage
from stepdoctor.findings.units import size
from stepdoctor.rules.keeping import carried_over, loop_around, store_into
from stepdoctor.rules.rule import Diagnosis
from stepdoctor.rules.wording import line

CONSEQUENCES = ("graph-kept-alive",)

_LARGE_SHARE = 0.2
"""Of the memory beside the model's: a holder of this much is the cause."""
_GROWING_SHARE = 0.05
"""Enough for a collection of many tensors, once whole steps have fitted."""
_MODELS_SHARE = 0.75
_EVALUATES = re.compile(r"(^|_)(val|valid|eval|test|predict|infer|score|accuracy|embed)")
_KEEPS_TWO_MOMENTS = re.compile(r"Adam|Adadelta|Rprop")

Kind = Literal["traceback", "graphs", "outputs", "evaluation", "model", "tensor", "batch"]


@dataclass(frozen=True)
class Cause:
    kind: Kind
    shortage: Shortage
    holder: Holder | None = None
    place: Place | None = None


def cause_of(crash: Crash) -> Cause | None:
    shortage = crash.devices.shortage if crash.devices else None
    if shortage is None:
        return None
    is_models = training_needs(shortage) >= _MODELS_SHARE * room(shortage)
    # Beside a model that has never fitted, whatever else there is would look large.
    negligible = room(shortage) / (8 if is_models and crash.step < 2 else 50)
    if kept := _kept(crash, shortage, negligible):
        return kept
    if shortage.phase == "move" or is_models:
        return Cause("model", shortage)
    beside_model = shortage.used - shortage.model_bytes + shortage.asked
    if is_evaluating(crash, shortage) and shortage.graphs >= _LARGE_SHARE * beside_model / 2:
        return Cause("evaluation", shortage, place=shortage.forward_at or crash.place)
    return _one_tensor(crash, shortage) or Cause("batch", shortage)


def room(shortage: Shortage) -> int:
    """What this process could use: less than the capacity where others hold some of the card."""
    return min(shortage.capacity or shortage.used, shortage.used + shortage.asked) or 1


def training_needs(shortage: Shortage) -> int:
    """The model's bytes once every trainable weight has its gradient and its optimizer state."""
    if shortage.optimizer is None or not (shortage.is_training or shortage.gradients):
        return shortage.model_bytes
    moments = 2 if _KEEPS_TWO_MOMENTS.search(shortage.optimizer.kind) else 0
    needs = shortage.parameters + shortage.trainable
    needs += max(shortage.optimizer_state, moments * shortage.trainable)
    return needs + shortage.asked * (shortage.phase == "update")


def is_evaluating(crash: Crash, shortage: Shortage) -> bool:
    if shortage.phase != "forward":
        return False
    scope = (place := shortage.forward_at or crash.place) and place.scope
    if scope and _EVALUATES.search(scope.name) and "backward" not in ast.unparse(scope):
        return True
    return not shortage.is_training


def _kept(crash: Crash, shortage: Shortage, negligible: float) -> Cause | None:
    beside_model = max(1, shortage.used - shortage.model_bytes)
    for holder in sorted(shortage.holders, key=lambda holder: -holder.nbytes):
        has_grown = crash.step >= 2 and holder.items >= 3
        least = _GROWING_SHARE if has_grown else _LARGE_SHARE
        is_slight = holder.nbytes < max(least * beside_model, negligible)
        if (
            not is_slight
            and not holder.in_forward
            and (cause := _how_kept(holder, crash, shortage))
        ):
            return cause
    if shortage.unreachable >= beside_model / 2 and (place := _comprehension(crash, shortage)):
        return Cause("outputs", shortage, place=place)
    return None


def _how_kept(holder: Holder, crash: Crash, shortage: Shortage) -> Cause | None:
    if holder.kind == "traceback":
        return Cause("traceback", shortage, holder)
    near = (holder.owner, holder.scope, holder.made_at, *crash.stack)
    has_graphs = holder.graph_bytes > holder.own_bytes
    if holder.kind == "collection":
        place = store_into(holder.name, near, holder.made_at)
        if place and (holder.items > 1 or has_graphs or _is_in_loop_of(place, crash)):
            return Cause("graphs" if has_graphs else "outputs", shortage, holder, place)
    place = carried_over(holder.name, near)
    if place is None:
        return None
    if has_graphs and (holder.shape in ((), (1,)) or holder.old_graph_bytes):
        return Cause("graphs", shortage, holder, place)
    if re.search(
        r"\b(cat|concat|concatenate|vstack|hstack)\(", ast.unparse(place.node or ast.Pass())
    ):
        return Cause("graphs" if has_graphs else "outputs", shortage, holder, place)
    return None


def _is_in_loop_of(place: Place, crash: Crash) -> bool:
    loop = loop_around(place)
    return loop is not None and any(loop_around(running) is loop for running in crash.stack)


def _comprehension(crash: Crash, shortage: Shortage) -> Place | None:
    """One that was collecting the model's outputs; the exception has emptied it."""
    forward = shortage.forward_at
    outside = crash.stack[crash.stack.index(forward) :] if forward in crash.stack else ()
    for place in outside:
        for node in ast.walk(place.statement or ast.Pass()):
            is_collecting = isinstance(node, ast.ListComp | ast.DictComp | ast.GeneratorExp)
            if is_collecting and any(part is place.node for part in ast.walk(node)):
                return place
    return None


def _one_tensor(crash: Crash, shortage: Shortage) -> Cause | None:
    """Half the card goes to a tensor that the script made itself, and no layer did."""
    half = (shortage.capacity or room(shortage)) / 2
    for holder in shortage.holders:
        if holder.own_bytes >= half and not holder.in_forward and not holder.graph_bytes:
            is_batch = bool(holder.shape) and holder.shape[0] == shortage.rows
            if holder.made_at and not is_batch:
                return Cause("tensor", shortage, holder, holder.made_at)
    call = crash.call
    is_layers = call is not None and (call.by_library or bool(call.layer and call.layer.is_builtin))
    is_batch = crash.loader is not None and call is not None and call.op in ("to", "cuda")
    if shortage.asked >= half and shortage.phase == "forward" and not is_layers and not is_batch:
        return Cause("tensor", shortage, place=crash.place)
    return None


def diagnosis(
    crash: Crash,
    shortage: Shortage,
    place: Place | None,
    message: str,
    label: str,
    evidence: list[str],
    fix: str,
    related: list[tuple[Place | None, str]] | None = None,
) -> Diagnosis:
    """A cause's own words, followed by the figures that every cause gives."""
    of_capacity = f" of {size(shortage.capacity)}" * bool(shortage.capacity)
    asked = f"asked for {size(shortage.asked)} more" if shortage.asked else "ran out"
    largest = (f"{size(p.nbytes)} from {line(p.place)} ({p.label})" for p in shortage.portions[:3])
    missing = shortage.capacity - shortage.used - shortage.asked
    figures = [
        f"{shortage.device} {asked} with {size(shortage.used)}{of_capacity} in use, "
        f"{size(shortage.model_bytes)} of that by weights, gradients and optimizer state",
        f"largest: {', '.join(largest)}" if shortage.portions else "",
        f"another {size(missing)} of the card holds no tensor of this process: look for other "
        "processes with `nvidia-smi`, and against fragmentation set "
        "`PYTORCH_ALLOC_CONF=expandable_segments:True`"
        if missing > shortage.capacity / 5
        else "",
    ]
    return Diagnosis(
        "error",
        place or crash.place,
        f"out of memory: {message}",
        label,
        [*evidence, *figures],
        fix,
        [*(related or ()), (crash.place, "runs out here")],
    )

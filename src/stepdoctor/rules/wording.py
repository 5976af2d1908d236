"""Phrases that many findings share."""

import ast
import re
from collections.abc import Iterable

from stepdoctor.facts import Layer, Place, Value, Weight
from stepdoctor.facts.lineage import COPIES, source_of

_WRAPPERS = re.compile(r"(Variable|Tensor|Parameter|from_numpy)\(")


def count(number: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("s", "ch")) else "s")
    return f"{number:,} {noun if number == 1 else plural}"


def names(things: Iterable[Weight | Layer], most: int = 2) -> str:
    """`a, b and 4 more`."""
    listed = list(dict.fromkeys(things))
    shown = [thing.name for thing in listed[: most + (len(listed) == most + 1)]]
    last = f"{len(listed) - len(shown)} more" if len(listed) > len(shown) else shown.pop()
    return f"{', '.join(shown)} and {last}" if shown else last


def number(value: float | None) -> str:
    if value is None:
        return "?"
    return str(int(value)) if isinstance(value, int) else f"{value:.3g}".replace("nan", "NaN")


def extent(value: Value) -> str:
    """`from 0.02 to 0.97`."""
    if not value.numel:
        return "empty"
    if value.has_nan:
        return "with NaN"
    if value.low == value.high:
        return f"{'all ' * (value.numel > 1)}{number(value.low)}"
    return f"from {number(value.low)} to {number(value.high)}"


def line(place: Place | None, otherwise: str = "library code") -> str:
    return f"line {place.line}" if place else otherwise


def quoted(call: Value, position: int, otherwise: str) -> str:
    """What the user wrote for an argument of a loss or a function, in backticks."""
    written = call.place.argument(position, "") if call.place and not call.by_library else ""
    return f"`{written}`" if written else otherwise


def called(value: Value) -> str:
    """`nn.Softmax` for a layer of torch's, else the function's name."""
    if value.op in ("weight", "unknown", "alias"):
        return "what came before"
    return f"nn.{value.layer.kind}" if is_layers_own(value) and value.layer else value.op


def is_layers_own(value: Value) -> bool:
    """The call is the whole of a ready-made layer, and stands in no line of the user's."""
    layer = value.layer
    return layer is not None and layer.is_builtin and not value.by_library


def written_at(value: Value) -> Place | None:
    """Where the user chose this call: for a layer in a `Sequential`, the line that built it."""
    is_unnamed = len(value.callers) > 1 and value.callers[1][0].kind == "Sequential"
    built = value.layer.place if is_unnamed and is_layers_own(value) and value.layer else None
    return built or value.place


def made_at(value: Value) -> Place | None:
    """Where these numbers were computed, before any copy or cast."""
    source = source_of(value, COPIES)
    return source.weight.place if source.weight else defined_at(source)


def defined_at(value: Value) -> Place | None:
    """Its place; but if torch hid its making from us, the assignment that the source shows."""
    seen = value.place
    if seen is None or value.op not in ("unknown", "alias") or _WRAPPERS.search(seen.text):
        return seen
    mentioned = (
        node
        for node in ast.walk(seen.node or ast.Pass())
        if isinstance(node, ast.Name | ast.Attribute)
    )
    definitions = filter(None, (seen.definition(ast.unparse(node)) for node in mentioned))
    return next((place for place in definitions if _WRAPPERS.search(place.code)), seen)


def describe(value: Value) -> str:
    """`shape (32, 10), float32, on cpu, from linear at line 12`."""
    source = source_of(value, COPIES)
    if source.weight and source.weight.is_parameter:
        origin = source.weight.name
    elif source.op == "unknown":
        origin = f"first seen at {line(source.place)}"
    else:
        origin = f"from {'the loader' if source.loader else source.op} at {line(source.place)}"
    earlier = " (when last traced)" if value.measures.get("stale") else ""
    return f"shape {value.shape}{earlier}, {value.dtype}, on {value.device}, {origin}"


def rerun(step: int) -> str:
    return f"`stepdoctor run --trace-at {step}` on the same script"


def outer_place(value: Value) -> Place | None:
    """The line that called the function in which the value was made."""
    return value.stack[1] if len(value.stack) > 1 else None

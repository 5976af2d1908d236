"""Saves a report as JSON, and reads it back."""

import dataclasses
import json
import math
import os
import threading
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

from stepdoctor.findings import FORMAT_VERSION, Report

# JSON has no such numbers, so they are saved as these strings.
_NON_FINITE = ("NaN", "Infinity", "-Infinity")
_KINDS = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "an object",
}


class ReportError(ValueError):
    """A file is not a report that this version can read."""


def replace_file(path: str | Path, text: str) -> None:
    """Write a file so that a reader, or a kill, finds either the old text or the new."""
    target = Path(path)
    draft = target.with_name(f".stepdoctor-{os.getpid()}-{threading.get_ident()}.tmp")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_json(report: Report, path: str | Path) -> None:
    replace_file(path, json.dumps(_encode(report), indent=1, allow_nan=False) + "\n")


def read_json(path: str | Path) -> Report:
    try:
        saved = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ReportError(f"{path} is truncated or is not JSON: {error}") from None

    try:
        if not isinstance(saved, dict) or "version" not in saved:
            raise ReportError('it has no "version"')
        version = _decode(saved["version"], int, "version")
        if version <= FORMAT_VERSION:
            if "findings" not in saved:
                raise ReportError('it has no "findings"')
            report: Report = _decode(saved, Report, "")
            return report
    except ReportError as error:
        raise ReportError(f"{path} is not a stepdoctor report: {error}") from None
    raise ReportError(
        f"{path} has format version {version}, newer than the version {FORMAT_VERSION} "
        "that this stepdoctor reads: upgrade stepdoctor"
    )


def _encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {f.name: _encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def _decode(value: Any, kind: Any, where: str) -> Any:
    """Check a JSON value against a field's annotation, and build what the annotation names."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType and NoneType in parts:
        return None if value is None else _decode(value, parts[0], where)
    if origin is Literal:
        if value not in parts:
            raise ReportError(f"{where} should be one of {', '.join(parts)}")
        return value
    if origin is list:
        items = enumerate(_decode(value, list, where))
        return [_decode(item, parts[0], f"{where}[{index}]") for index, item in items]
    if origin is tuple:
        if len(_decode(value, list, where)) != len(parts):
            raise ReportError(f"{where} should have {len(parts)} items")
        return tuple(_decode(item, part, where) for item, part in zip(value, parts, strict=True))
    if origin is dict:
        entries = _decode(value, dict, where).items()
        return {key: _decode(item, parts[1], f"{where}.{key}") for key, item in entries}
    if dataclasses.is_dataclass(kind):
        return _decode_record(_decode(value, dict, where), kind, where)
    if kind is float and (type(value) is int or value in _NON_FINITE):
        return float(str(value))
    if type(value) is not kind:
        raise ReportError(f"{where} should be {_KINDS.get(kind, kind.__name__)}")
    return value


def _decode_record(saved: dict[str, Any], record: Any, where: str) -> Any:
    values = {}
    for field in dataclasses.fields(record):
        if field.name in saved:
            key = f"{where}.{field.name}".lstrip(".")
            values[field.name] = _decode(saved[field.name], field.type, key)
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise ReportError(f'{where} has no "{field.name}"')
    return record(**values)

"""Changes to one plain value, in Python or in a YAML, JSON or TOML file."""

import ast
import json
import re
from dataclasses import dataclass

from stepdoctor.editing.change import Change, quoted
from stepdoctor.editing.document import Document, Draft, Splice, Unsafe, located
from stepdoctor.editing.expressions import Replace
from stepdoctor.facts import Location, Source

_STRING = r"""(?:"(?:[^"\\]|\\.)*"|'[^']*')"""
_ENTRY = re.compile(rf"(?:(?P<key>(?:{_STRING}|[^:=&])+?)\s*[:=]\s*)?(?:[&!]\S+\s+)*(?P<value>.*)")
_TOKEN = re.compile(rf"""({_STRING}|[^\s,:=\[\]{{}}"']+)(\s*(?::(?!/)|=))?""")
_PLAIN = re.compile(r"[\d.e+-]+|true|false|null")
_YAML_WORD = re.compile(r"(?!(?i:yes|no|on|off|true|false|null)$)[A-Za-z_][\w./-]*")


@dataclass(frozen=True)
class SetValue(Change):
    """The literal `old` within an expression becomes `new`; failing that, the whole expression."""

    at: Location | None
    old: object
    new: object
    name: str = ""

    def make(self, draft: Draft) -> str:
        document, node = located(self.at)
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            is_unpacked = isinstance(getattr(node, "targets", [None])[0], ast.Tuple)
            node = node if is_unpacked else node.value
        literals = [n for n in ast.walk(node) if isinstance(n, ast.Constant) and self._is_old(n)]
        # `default=1` is meant, where the same call also has `nargs=1`.
        defaults = [n for n in literals if getattr(document.parents[n], "arg", "") == "default"]
        if len(defaults or literals) == 1:
            node = (defaults or literals)[0]
        elif default := [k.value for k in getattr(node, "keywords", ()) if k.arg == "default"]:
            node = default[0]
        parent = document.parents[node]
        is_value = not isinstance(parent, ast.Expr) and node not in getattr(
            parent, "decorator_list", ()
        )
        if not (self.at and isinstance(node, ast.expr) and is_value):
            raise Unsafe
        is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
        new = python_text(self.new, document.code(node)[-1] if is_text else "")
        said = Replace(self.at.of(node), new).make(draft)
        return f"set {quoted(self.name)} to {new}" if self.name else said

    def _is_old(self, node: ast.Constant) -> bool:
        if isinstance(node.value, bool) or isinstance(self.old, bool):
            return node.value is self.old
        try:
            return node.value == self.old or float(str(node.value)) == self.old
        except ValueError:
            return False


def python_text(value: object, quote: str = "") -> str:
    """`quote` is that of the string which it replaces. `torch.float32` is otherwise no string."""
    if isinstance(value, str) and value.startswith("torch."):
        return f"{quote}{value.removeprefix('torch.')}{quote}" if quote else value
    if isinstance(value, str):
        return repr(value) if quote == "'" else json.dumps(value, ensure_ascii=False)
    return f"{quote}{_number(value)}{quote}"


def _number(value: object) -> str:
    return repr(float(f"{value:.6g}")) if isinstance(value, float) else repr(value)


@dataclass(frozen=True)
class SetKey(Change):
    """The entry at `at` in a file of settings gets another value."""

    at: Location | None
    value: object

    def make(self, draft: Draft) -> str:
        document, entry = _entry(self.at)
        if not entry["value"] or entry["value"][0] in "|>":  # It goes on in the next line.
            raise Unsafe
        new = _config_text(self.value, document.file)
        draft.add(document, Splice(*entry.span("value"), new))
        return f"set {quoted(_key(entry) or entry[0].split()[0])} to {new}"


@dataclass(frozen=True)
class RenameKey(Change):
    """The entry at `at` in a file of settings gets another key."""

    at: Location | None
    key: str

    def make(self, draft: Draft) -> str:
        document, entry = _entry(self.at)
        if not (old := _key(entry)):
            raise Unsafe
        start = document.text.rindex(old, *entry.span("key"))
        draft.add(document, Splice(start, start + len(old), self.key))
        return f"rename `{old}` to `{self.key}`"


@dataclass(frozen=True)
class AddKey(Change):
    """A YAML block gets an entry after the one at `at`."""

    at: Location | None
    key: str
    value: object

    def make(self, draft: Draft) -> str:
        document, entry = _entry(self.at)
        before = document.text[: entry.start()].rpartition("\n")[2]
        if before.strip(" -") or not _is_yaml(document.file) or not entry["value"]:
            raise Unsafe
        line = f"{self.key}: {_config_text(self.value, document.file)}"
        end = len(document.text)
        draft.add(document, Splice(end, end, f"{' ' * len(before)}{line}\n", follows=True))
        return f"add {quoted(line)}"


def _entry(at: Location | None) -> tuple[Document, re.Match[str]]:
    """The entry's line alone. A location does not quote other entries, so the file is read."""
    if at is None:
        raise Unsafe
    own = at.text.encode()[at.column : at.end_column].decode()
    try:
        with open(at.file, encoding="utf-8-sig") as file:
            line = file.readlines()[at.line - 1].removesuffix("\n")
    except (OSError, ValueError, IndexError):
        raise Unsafe from None
    found = list(re.finditer(rf"(?<![\w.-]){re.escape(own)}(?![\w.])", line))
    if at.text == line:
        start = len(line.encode()[: at.column].decode())
    elif len(found) == 1:
        start = found[0].start()
        before, after = (_TOKEN.sub(_hidden, x) for x in (line[:start], line[start + len(own) :]))
        line = before + own + after
    else:
        raise Unsafe
    source = Source(["\n"] * (at.line - 1) + [f"{line}\n"])
    document, start = Document(at.file, source, is_python=False), at.line - 1 + start
    if not (entry := _ENTRY.fullmatch(document.text, start, start + len(own))):
        raise Unsafe
    return document, entry


def _hidden(token: re.Match[str]) -> str:
    """Any text on the same line may be a credential."""
    return token[0] if token[2] or _PLAIN.fullmatch(token[0]) else "X" * len(token[0])


def _key(entry: re.Match[str]) -> str:
    return (entry["key"] or "").rpartition(".")[2].strip("\"' ")


def _is_yaml(file: str) -> bool:
    return file.endswith((".yaml", ".yml"))


def _config_text(value: object, file: str) -> str:
    if isinstance(value, float):
        # PyYAML reads `1e-05` as a string.
        return re.sub(r"^(-?\d+)e", r"\1.0e", _number(value))
    value = value.removeprefix("torch.") if isinstance(value, str) else value
    if isinstance(value, str) and _is_yaml(file) and _YAML_WORD.fullmatch(value):
        return value
    return json.dumps(value)

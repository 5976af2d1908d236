"""Traces the user's statements, and logs the digests of what each one reads and writes."""

import ast
import linecache
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from stepdoctor.experiments.compare.recording.log import Log
from stepdoctor.experiments.compare.recording.values import Values, attributes, is_code
from stepdoctor.experiments.compare.records import Line, Site, Stack
from stepdoctor.facts.location import Source
from stepdoctor.patching import Patches
from stepdoctor.patching.frames import is_own, is_users

_FIRST_EXECUTIONS, _DETAILED_EXECUTIONS = 6, 130
"""Of each statement: in the whole run, and in a detailed step, where it may serve a whole batch."""
_MOST_PAUSES = 32
"""The generators are read around so many of the user's calls that one statement makes."""
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>", "<lambda>")
_SKIPPED = ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Try
_MISSING = object()


@dataclass(eq=False)
class _Statement:
    site: Site
    loaded: list[str]
    stored: list[str]
    executions: Counter[int | None] = field(default_factory=Counter)
    """By detailed step, and under None for all others."""


@dataclass
class _Execution:
    statement: _Statement
    stack: Stack
    step: int
    first_line: int
    reads: dict[str, int]
    generators: dict[str, int] | None
    """Their states when the statement last had control."""
    writes: dict[str, int] = field(default_factory=dict)
    pauses: int = 0


class LineRecorder:
    """The trace function of the main thread."""

    def __init__(self, log: Log) -> None:
        self.log, self.values = log, Values(log)
        self.library_calls: dict[str, Callable[[FrameType], None]] = {}
        """What to call when a library's function of this name begins."""
        self._statements: dict[str, dict[int, _Statement]] = {}
        self._current: dict[FrameType, _Statement | None] = {}
        self._running: dict[FrameType, _Execution] = {}
        self._is_users: dict[str, bool] = {}
        self._logged = 0

    def install(self, patches: Patches) -> None:
        patches.callback(sys.settrace, sys.gettrace())
        sys.settrace(self._on_call)

    def finish(self) -> None:
        """Log the statements that are still running, innermost first."""
        for frame in reversed(list(self._running)):
            self._end(frame)

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        if (is_traced := self._is_users.get(code.co_filename)) is None:
            is_traced = self._is_users[code.co_filename] = code.co_filename != "<string>" and (
                is_users(frame)
            )
        if not is_traced:
            if code.co_name in self.library_calls:
                self.log.run(self.library_calls[code.co_name], frame)
            return None
        if self.log.is_busy or code.co_name in _COMPREHENSIONS or is_own(code):
            return None
        self._run(self._enter, frame)
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "line":
            statement = self._statements_of(frame.f_code.co_filename).get(frame.f_lineno)
            if statement is not self._current.get(frame):
                self._current[frame] = statement
                is_due = statement is not None and self._is_due(statement)
                if is_due or frame in self._running:
                    self._run(self._advance, frame, statement if is_due else None)
        elif event == "return":
            self._current.pop(frame, None)
            self._run(self._leave, frame, arg)
        return self._on_event

    def _run(self, work: Callable[..., None], *args: Any) -> None:
        with self.values.unobserved():
            self.log.run(work, *args)

    def _is_due(self, statement: _Statement) -> bool:
        step = self.log.step if self.log.is_detailed else None
        statement.executions[step] += 1
        limit = _FIRST_EXECUTIONS if step is None else _DETAILED_EXECUTIONS
        return statement.executions[step] <= limit

    def _caller(self, frame: FrameType) -> _Execution | None:
        """The logged statement that called this frame, perhaps through a library."""
        caller = frame.f_back
        while caller is not None and caller not in self._current:
            caller = caller.f_back
        return self._running.get(caller) if caller else None

    def _enter(self, frame: FrameType) -> None:
        if (caller := self._caller(frame)) is None or caller.generators is None:
            return
        self._note_generators(caller)
        caller.pauses += 1
        caller.generators = None
        # Its arguments may have been computed in the call, and then have no other origin.
        code = frame.f_code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if frame.f_lasti <= 2 and (
            arguments := self._digests(frame, [n for n in names if n != "self"])
        ):
            self._write(Line(self.log.step, caller.stack, 0, dict(caller.reads), arguments, True))

    def _leave(self, frame: FrameType, result: Any) -> None:
        if (execution := self._running.get(frame)) and result is not None:
            execution.writes["return"] = self.values.digest(result)
        self._end(frame)
        if (caller := self._caller(frame)) and caller.pauses < _MOST_PAUSES:
            caller.generators = self.values.generators()

    def _advance(self, frame: FrameType, statement: _Statement | None) -> None:
        self._end(frame)
        if statement is not None:
            stack = (statement.site, *self.log.stack(frame)[1:])
            reads, states = self._digests(frame, statement.loaded), self.values.generators()
            execution = _Execution(statement, stack, self.log.step, self._logged, reads, states)
            self._running[frame] = execution

    def _end(self, frame: FrameType) -> None:
        if (execution := self._running.pop(frame, None)) is None:
            return
        self._note_generators(execution)
        reads, writes, statement = execution.reads, execution.writes, execution.statement
        after = self._digests(frame, statement.loaded)
        writes |= {name: digest for name, digest in after.items() if reads.get(name) != digest}
        writes |= self._digests(frame, statement.stored)
        nested = self._logged - execution.first_line
        self._write(Line(execution.step, execution.stack, nested, reads, writes))

    def _write(self, line: Line) -> None:
        self.log.identify()
        self.log.keep_source(line.stack[0].file)
        self.log.write(line)
        self._logged += 1

    def _note_generators(self, execution: _Execution) -> None:
        if execution.generators is not None:
            for name, state in self.values.generators().items():
                # A statement that imports a library has not drawn from its generator.
                if (before := execution.generators[name]) not in (0, state):
                    execution.reads.setdefault(name, before)
                    execution.writes[name] = state

    def _digests(self, frame: FrameType, paths: list[str]) -> dict[str, int]:
        """A path such as `self.layer.forward` is followed as far as stored attributes lead."""
        digests, variables = {}, frame.f_locals
        for path in paths:
            name, *rest = path.split(".")
            thing = variables[name] if name in variables else frame.f_globals.get(name, _MISSING)
            for attribute in rest:
                inner = self.values.attribute(thing, attribute, _MISSING)
                if inner is _MISSING or is_code(inner) or _is_library(thing):
                    break
                name, thing = f"{name}.{attribute}", inner
            if thing is not _MISSING and not is_code(thing) and name not in digests:
                digests[name] = self.values.digest(thing)
        return digests

    def _statements_of(self, file: str) -> dict[int, _Statement]:
        if file not in self._statements:
            by_line = self._statements[file] = {}
            for node in Source(linecache.getlines(file)).statements:
                if not isinstance(node, _SKIPPED):
                    statement = _statement(file, node)
                    lines = range(statement.site.line, statement.site.end_line + 1)
                    by_line |= dict.fromkeys(lines, statement)
        return self._statements[file]


def _is_library(thing: Any) -> bool:
    return is_code(thing) and "-packages" in str(attributes(thing).get("__file__"))


def _statement(file: str, node: ast.stmt) -> _Statement:
    """Of a statement with a body, only the head."""
    head = [n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr | ast.withitem)]
    loaded: dict[str, None] = {}
    stored: dict[str, None] = {}
    end = node.lineno if hasattr(node, "body") else node.end_lineno or node.lineno
    pending: list[ast.AST] = list(head)
    for each in pending:
        end = max(end, getattr(each, "end_lineno", end))
        root = each
        while isinstance(root, ast.Attribute):
            root = root.value
        if isinstance(each, ast.Name | ast.Attribute) and isinstance(root, ast.Name):
            is_stored = isinstance(each.ctx, ast.Store)
            if is_stored:
                stored[ast.unparse(each)] = None
            if not is_stored or isinstance(node, ast.AugAssign):
                loaded[ast.unparse(each)] = None
        else:
            pending += ast.iter_child_nodes(each)
    # The variables of a comprehension are its own, whatever else has their names.
    loops = (each.target for each in pending if isinstance(each, ast.comprehension))
    own = {name.id for target in loops for name in ast.walk(target) if isinstance(name, ast.Name)}
    reads, writes = ([p for p in kind if p.split(".")[0] not in own] for kind in (loaded, stored))
    return _Statement(Site(file, node.lineno, end), reads, writes)

"""Runs a function on each piece of a batch, and joins its results into the whole batch's."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from stepdoctor.memory.batches import Arguments, SplittableBatch, even_spans
from stepdoctor.memory.counters import Counters
from stepdoctor.memory.python_state import PythonState
from stepdoctor.memory.step import StepContext, as_tensors, is_raised_by_script
from stepdoctor.memory.tracking.call_graph import CallGraph, Origin, require_same_formula
from stepdoctor.memory.tracking.recorder import ITEM, CallLog, Recorder, Shared
from stepdoctor.memory.tracking.row_tracker import RowTracker
from stepdoctor.memory.tracking.rows import Coupled, Mark, Marks, Rows, Samples
from stepdoctor.memory.tracking.shape_run import ShapeRun
from stepdoctor.memory.tracking.totals import Combined, Replay, Root, Tape, same_values
from stepdoctor.memory.trees import Path, is_plain_list, leaves, map_leaves
from stepdoctor.patching.frames import internal_work
from stepdoctor.patching.saved_state import Buffers, RandomState
from stepdoctor.torch_compat import private
from stepdoctor.torch_compat.autograd import Graph, function_class, node_hooks, sequence_number
from stepdoctor.torch_compat.errors import is_out_of_memory
from stepdoctor.torch_compat.modules import DDP_SINK, is_lazy
from stepdoctor.torch_compat.tensors import storage_key

MOST_PASSES = 5
"""Each pass settles the values that the function reads, up to the first wrong guess."""
_SAME_READ = 1e-5  # Relative: some kernels of a GPU add in another order each time.


@dataclass
class Piece:
    """One tracked run. It holds the run's graph."""

    result: Any
    found: dict[Path, Any]
    marks: dict[Path, Mark | None]
    """Of the result's tensors."""
    tape: Tape
    guessed: bool
    first_node: int

    def graph(self, roots: Iterable[Root]) -> Graph:
        """The graph below these roots, if torch's own formulas are all that it runs."""
        graph = Graph(as_tensors(roots))
        for node in (*graph.edges, *graph.leaves):
            custom = function_class(node)
            if custom is not None and custom.__name__ != DDP_SINK:
                raise Coupled(f"the backward of `{custom.__name__}` may mix rows")
            if not all(map(_is_ours, node_hooks(node))):
                raise Coupled("a hook needs the whole batch's gradient")
            if sequence_number(node) < self.first_node:
                raise Coupled("the function uses a graph that was built outside it")
        return graph


class PieceRunner:
    """One function, one batch, and one way to cut it."""

    def __init__(
        self,
        step: StepContext,
        function: Callable[..., Any],
        batch: SplittableBatch,
        most_rows: int,
        counters: Counters,
        count: Callable[..., Any] | None = None,
        keeps_arguments: bool = False,
    ) -> None:
        """`counters` are as the plain step would find them.

        `keeps_arguments`: the caller would see a change to the arguments, so none may happen.
        """
        if reason := batch.why_untrackable():
            raise Coupled(reason)
        self.batch, self.spans = batch, even_spans(batch.rows, most_rows)
        self.combined = Combined()
        self._function, self._count, self._keeps_arguments = function, count, keeps_arguments
        if any(map(is_lazy, step.modules)):
            raise Coupled("a lazy layer has yet to be initialised")
        self._step, self._counters = step, counters
        self._first_run: Marks | None = None
        self._generators = RandomState([])
        self._logs: dict[int, CallLog] = {}
        self._graphs: list[CallGraph] = []
        self._reads: dict[range, dict[Hashable, list[Any]]] = {}
        """What each `item()` gave, by piece."""
        self._outline: dict[Path, str] | None = None
        self.shared = Shared(self._new_log(batch.rows, batch.whole))
        self.shared.has_lists = batch.has_lists()
        norms = [module for module in step.modules if isinstance(module, private.BatchNorm)]
        self.shared.statistics = {storage_key(b) for norm in norms for b in norm.buffers()}
        self.shared.batch_norm_per_piece = step.batch_norm_per_piece
        self._norms = norms if step.batch_norm_per_piece else []

    def _new_log(self, rows: int, arguments: Callable[[], Arguments]) -> CallLog:
        if self._count is None:
            return CallLog(rows, None)
        args, kwargs = arguments()
        return CallLog(rows, _checked_count(self._count(*args, **kwargs)))

    def _log_of(self, span: range) -> CallLog:
        return self._new_log(len(span), lambda: self.batch.take(span))

    def begin_pass(self) -> None:
        """Run a few rows forward, as the reference for pieces of another size."""
        self._logs, self._outline, self.combined = {}, None, Combined()
        self._graphs, self._reads = [], {}
        largest, statistics = len(self.spans[0]), Buffers(self._norms)
        with internal_work():
            if largest > 1:
                # Batch norm refuses one row.
                self._record(range(2 if largest > 2 else 3 if self._norms else 1))
            else:
                # With one row a dimension of rows looks like any other, so two are followed first.
                self._record(range(1))
                self._follow_two_rows()
        statistics.restore()

    def _follow_two_rows(self) -> None:
        with suppress(torch.OutOfMemoryError):
            return self.combined.require_alike(self.run(range(2)).tape)
        with saved_tensors_hooks(lambda _: None, _not_saved):
            return self.combined.require_alike(self.run(range(2)).tape)

    def _record(self, span: range) -> None:
        self._run(span, Recorder(self.shared, self._log_of(span)))

    def run(self, span: range) -> Piece:
        reference = next(log for rows, log in reversed(self._logs.items()) if rows != len(span))
        tracker = RowTracker(self.shared, self._log_of(span), reference)
        first_node = private.next_node_number()
        result, found = self._run(span, tracker)
        tensors = {path: leaf for path, leaf in found.items() if isinstance(leaf, Tensor)}
        marks = {path: tracker.mark_of_result(tensor) for path, tensor in tensors.items()}
        tracker.finish()
        self._reads[span] = {
            key: [entry.value for entry in entries]
            for key, entries in tracker.log.entries.items()
            if key[1] == ITEM
        }
        for mark in marks.values():
            if isinstance(mark, Samples) or (isinstance(mark, Rows) and mark.positions):
                raise Coupled("a result belongs to one sample or position")
        return Piece(result, found, marks, tracker.tape, tracker.guessed, first_node)

    def _run(self, span: range, recorder: Recorder) -> tuple[Any, dict[Path, Any]]:
        def mark(tensor: Tensor, mark: Mark) -> None:
            recorder.marks.set(tensor, mark)
            if not self._keeps_arguments:
                recorder.marks.allow_writes(tensor)

        self._first_run = self._first_run or recorder.marks
        args, kwargs = recorder.take(lambda: self.batch.take(span, mark))
        for path, leaf in leaves((args, kwargs)).items():
            if isinstance(leaf, Tensor):
                self.shared.origins.set(leaf, Origin(path))
        state = PythonState(*self._step.roots, *((args, kwargs) if self._keeps_arguments else ()))
        # Each piece makes the draws that the whole batch would make once.
        self._generators.restore_beyond_torch()
        torch.clear_autocast_cache()  # Its casts belong to the last piece's graph.
        try:
            result = recorder.record(self._function, args, kwargs)
        except Exception as error:
            # The whole batch may not have this error. If it does, the error is raised there.
            is_doubtful = recorder.has_read or not self._logs or isinstance(error, AssertionError)
            if (is_doubtful or self._keeps_arguments) and not _ends_the_attempt(error):
                raise Coupled(f"a piece fails with {type(error).__name__}") from None
            raise
        finally:
            change = state.restore()
            torch.clear_autocast_cache()
        if change:
            raise Coupled(f"the function changes {change}")
        self._logs.setdefault(len(span), recorder.log)
        found = leaves(result)
        recorder.graph.add(((), "return"), tuple(found.values()), None, self.shared.origins)
        if recorder.graph not in self._graphs:
            self._graphs.append(recorder.graph)
        outline = {path: _outline(leaf) for path, leaf in found.items()}
        if self._outline not in (None, outline):
            raise Coupled("a result that is not a tensor differs between pieces")
        self._outline = outline
        return result, found

    def require_same_for_whole_batch(self) -> None:
        """After a pass: the whole batch, with the counters as they were, must do the same."""
        runs = sorted(self._graphs, key=lambda graph: graph.rows)
        knows_size = self.shared.has_lists or any(run.has_read_size for run in runs)
        if self._step.refusals.has_refused or not (knows_size or self._counters.have_changed()):
            return
        reads: dict[Hashable, list[Any]] = defaultdict(list)
        for span in self.spans:
            for key, values in self._reads[span].items():
                reads[key] += values
        whole = ShapeRun(self.shared, self._logs[len(self.spans[0])], reads, self.batch.tensors)
        after_pieces, statistics = self._step.counters(), Buffers(self._norms)
        self._counters.restore()
        try:
            with internal_work():
                self._run(range(self.batch.rows), whole)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise Coupled(f"the whole batch fails with {type(error).__name__}") from None
            if not is_raised_by_script(error):
                raise
            return  # It refuses the whole batch, so there is nothing to compare with.
        finally:
            after_pieces.restore()
            statistics.restore()
        require_same_formula(whole.graph, runs)

    def has_leaked(self) -> bool:
        """Whether something still holds a tensor of the first run, as a hook's list would."""
        if self._first_run is not None and self._first_run.is_in_use():
            gc.collect(1)
        return self._first_run is not None and self._first_run.is_in_use()

    def settle(self, replay: Replay) -> bool:
        """Whether the function was given the whole batch's values. The next pass will be."""
        answers = self.shared.answers
        wrong = {
            key: value
            for key, value in replay.reads.items()
            if not same_values(value.reshape(-1), answers[key].reshape(-1), _SAME_READ)
        }
        answers.update(wrong)
        return not wrong


def _is_ours(hook: Any) -> bool:
    """Those of the virtual GPU and of a watch change no value."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("stepdoctor.")


def _not_saved(_: None) -> Tensor:
    raise Coupled("two rows don't fit, which it takes to follow the rows")


def _ends_the_attempt(error: Exception) -> bool:
    return isinstance(error, Coupled) or is_out_of_memory(error)


def _outline(leaf: Any) -> str:
    return repr(leaf) if is_plain_list([leaf]) or is_plain_list(leaf) else type(leaf).__name__


def _checked_count(count: Any) -> float:
    is_number = count.numel() == 1 if isinstance(count, Tensor) else hasattr(count, "__float__")
    if not (is_number and 0 <= float(count) < math.inf):
        raise ValueError(f"count= must return one number, 0 or more, but returned {count!r}.")
    return float(count)


class RowParts:
    """The results that have rows, gathered piece by piece."""

    def __init__(self, on_host: bool) -> None:
        self._on_host = on_host
        self._parts: dict[Path, list[Tensor]] = {}
        self._marks: dict[Path, Rows] | None = None

    def add(self, piece: Piece) -> None:
        marks = {path: mark for path, mark in piece.marks.items() if isinstance(mark, Rows)}
        if self._marks not in (None, marks):
            raise Coupled("the pieces' results have their rows in different places")
        self._marks = marks
        for path in marks:
            tensor = piece.found[path].detach()
            # A copy, since a view such as `hidden[:, 0]` would keep all of `hidden`.
            part = tensor.cpu() if self._on_host else tensor.clone()
            self._parts.setdefault(path, []).append(part)

    def join(self, piece: Piece, other: Callable[[Tensor, Any], Tensor]) -> Any:
        """The last piece's result for all rows. `other` gives the tensors without rows."""

        def join_leaf(leaf: Any, path: Path) -> Any:
            if not isinstance(mark := piece.marks.get(path), Rows):
                return other(leaf, mark) if isinstance(leaf, Tensor) else leaf
            return _concatenate(self._parts.pop(path), mark)

        return map_leaves(join_leaf, piece.result)


def _concatenate(parts: Sequence[Tensor], rows: Rows) -> Tensor:
    if rows.outer == 1:
        return torch.cat(list(parts), rows.dim)
    blocks = [part.unflatten(rows.dim, (rows.outer, -1)) for part in parts]
    return torch.cat(blocks, rows.dim + 1).flatten(rows.dim, rows.dim + 1)

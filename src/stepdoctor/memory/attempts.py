"""Tries one way after another to run a batch, and undoes each attempt that fails."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from traceback import clear_frames
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stepdoctor.memory.batches import SplittableBatch
from stepdoctor.memory.devices import reclaim
from stepdoctor.memory.grad_cache import CallSplitter
from stepdoctor.memory.offload import Offload
from stepdoctor.memory.piece_runner import PieceRunner
from stepdoctor.memory.pieces import Hints, Pieces
from stepdoctor.memory.python_state import PythonState
from stepdoctor.memory.sizing import Sizer, fewer_rows
from stepdoctor.memory.step import Snapshot, StepContext, is_raised_by_script, loss_in
from stepdoctor.memory.tracking.rows import Coupled
from stepdoctor.memory.trees import map_tensors
from stepdoctor.memory.write_log import WriteLog
from stepdoctor.patching.saved_state import Buffers
from stepdoctor.torch_compat import private
from stepdoctor.torch_compat.compiler import force_eager
from stepdoctor.torch_compat.errors import is_out_of_memory
from stepdoctor.torch_compat.operators import versions

_ON_HOST = "whole, with its saved tensors on the host"


class DoesNotFit(torch.OutOfMemoryError, ValueError):
    """The batch does not fit whole, and there is no exact way to run it in parts that does."""


@dataclass
class SplitState:
    """What earlier calls have left."""

    sizer: Sizer
    hints: Hints = field(default_factory=Hints)
    spare_buffers: Buffers | None = None
    warned: set[str] = field(default_factory=set)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            logging.getLogger("stepdoctor").warning("%s", message)


@dataclass(slots=True)
class Task:
    """The arguments of one call of a SplitBackward."""

    loss_fn: Callable[..., Any]
    batch: SplittableBatch
    count: Callable[..., Any] | None
    encode: Callable[[Any], Any] | None


class Attempts:
    """One call of a SplitBackward."""

    def __init__(
        self, step: StepContext, task: Task, python: PythonState, state: SplitState
    ) -> None:
        self._step, self._task, self._python, self._state = step, task, python, state
        self._counters = step.counters()
        self._saved: Snapshot | None = None
        self._writes: WriteLog | None = None
        self._weights = [p for p in step.gradients.tensors() if not is_lazy(p)]
        self._versions = versions(self._weights)
        self._result: Any = None
        self._cuts: set[int] = set()
        self._commit = False
        self.hooked: list[Tensor] = []
        """What the commit returned."""
        self._tried: list[int] = []
        self._has_run = False
        """The counters may have moved."""
        self._ran_out = False
        """The latest attempt failed for lack of memory."""
        self._memory_error = ""
        self._coupled: Coupled | None = None
        self._splitter: CallSplitter | None = None

    def run(self, commit: bool) -> Any:
        """Put the whole batch's gradient in `.grad`. Only `commit` adds the earlier ones to it."""
        self._commit = commit
        batch, sizer = self._task.batch, self._state.sizer
        rows = sizer.first_try(batch, self._step.devices)
        if rows is None:
            if self._attempt(self._whole):
                return self._result
            rows = self._note_failure(batch.rows)
        if rows:
            with force_eager():
                self._split(rows)
        else:
            self._last_resort()
        return self._result

    def _split(self, rows: int) -> None:
        if self._task.encode is None and (size := self._shrinking(self._in_pieces, rows)):
            return self._tell(f"in pieces of at most {size} rows")
        if self._coupled is None and self._task.encode is None:
            return self._last_resort()
        # Between batch norms lie single layers, which it saves little to split.
        is_normalised = any(
            isinstance(module, private.BatchNorm) and module.training
            for module in self._step.modules
        )
        is_early = is_normalised and not self._step.batch_norm_per_piece
        if is_early and self._attempt(self._offloaded):
            return self._tell(_ON_HOST)
        if size := self._shrinking(self._calls_in_pieces, rows):
            if self._splitter and self._splitter.has_split:
                return self._tell(f"with the model in pieces of at most {size} rows")
            return self._tell(_ON_HOST)
        return self._last_resort()

    def _shrinking(self, way: Callable[[SplittableBatch, int], Any], rows: int) -> int:
        """The size of the pieces that fitted, or 0."""
        while rows:
            if self._attempt(way, rows):
                return rows
            is_elsewhere = self._splitter is not None and not self._splitter.is_in_piece
            if not self._ran_out or is_elsewhere:
                return 0
            if rows > 1 or not self._step.gradients.move_to_host():
                rows = self._note_failure(rows)
        return 0

    def _note_failure(self, rows: int) -> int:
        """Returns the next size to try, or 0."""
        self._tried.append(rows)
        self._state.sizer.failed(self._task.batch, rows, self._step.devices)
        return fewer_rows(self._task.batch.rows, rows)

    def _last_resort(self) -> None:
        self._step.gradients.move_to_host()
        reclaim(self._step.devices, thoroughly=True)
        self._state.spare_buffers = None
        if not self._attempt(self._offloaded):
            self._state.sizer.forget()
            raise DoesNotFit(f"{self._memory_error}\n{self._describe()}")
        self._tell(_ON_HOST)

    def _attempt(self, way: Callable[..., Any], *options: Any) -> bool:
        step, batch = self._step, self._task.batch
        self._ran_out = is_final = is_refusal = False
        try:
            if self._saved is None:
                on_host = bool(self._tried)
                self._saved = step.snapshot(spare=self._state.spare_buffers, on_host=on_host)
                self._state.spare_buffers = self._saved.buffers
            self._writes = WriteLog(self._saved.buffers.tensors, on_host=way != self._whole)
            # Whatever computed the batch can be differentiated only once, so that comes last.
            detached, cuts = batch.detached()
            self._cuts = {id(leaf) for _, leaf in cuts}
            self._result = way(detached, *options)
            if reached := [(start, leaf.grad) for start, leaf in cuts if leaf.grad is not None]:
                is_final = True
                step.backward(*zip(*reached, strict=True))
            self._writes.undo(only=batch.tensors)
            self.hooked = step.commit() if self._commit else []
            return True
        except Coupled as coupled:
            clear_frames(coupled.__traceback__)
            self._coupled = self._coupled or coupled.without_traceback()
        except RuntimeError as error:
            if is_final or not is_out_of_memory(error):
                raise
            is_refusal = is_raised_by_script(error)
            clear_frames(error.__traceback__)
            self._memory_error, self._ran_out = str(error), True
        # Out here, the exception and what it holds are gone.
        self._result = None
        self._rewind()
        reclaim(step.devices)
        self._has_run = True
        if is_refusal:  # Its counters may have decided that: put back, they would decide it again.
            self._counters = step.counters()
            self._counters.iterator = None
            step.refusals.has_refused = True
        elif self._counters.iterator:
            raise DoesNotFit(
                f"{self._coupled or self._memory_error}\nSplitBackward can't try again: the "
                f"function has taken an item from `{self._counters.iterator}`. Take it outside "
                "the function, and pass it in."
            )
        return False

    def undo(self) -> None:
        self._rewind(must_repeat=False)
        self._counters.restore()
        self._step.gradients.restore()

    def _rewind(self, must_repeat: bool = True) -> None:
        self._step.discard()
        writes = self._writes
        now = versions(self._weights)
        pairs = zip(self._weights, now, self._versions, strict=False)
        is_lost = any(a != b and not (writes and writes.covers(w)) for w, a, b in pairs)
        if writes is not None:
            writes.undo()
        self._writes = None
        torch.clear_autocast_cache()
        self._python.restore()
        if self._saved is not None:
            self._saved.restore()
        self._versions = versions(self._weights)
        if is_lost and must_repeat:
            raise DoesNotFit(
                f"{self._memory_error}\nSplitBackward can't try again: compiled code or a hook in "
                "the backward pass has changed a parameter. Move that change out of the call."
            )

    def _whole(self, batch: SplittableBatch, encode: Any = None) -> Any:
        task, (args, kwargs) = self._task, batch.whole()
        if self._has_run:
            self._counters.restore()
        if self._cuts:  # The model may write to its input in place, which a leaf does not allow.
            args, kwargs = map_tensors(
                lambda t: t.clone() if id(t) in self._cuts else t, (args, kwargs)
            )
        assert self._writes is not None
        with self._writes:
            if task.encode is not None:
                args = ((encode or task.encode)(args[0]), *args[1:])
            result = task.loss_fn(*args, **kwargs)
        self._step.backward([self._step.scaled(loss_in(result))])
        return result.detach() if isinstance(result, Tensor) else map_tensors(Tensor.detach, result)

    def _in_pieces(self, batch: SplittableBatch, rows: int) -> Any:
        runner = PieceRunner(
            self._step, self._task.loss_fn, batch, rows, self._counters, self._task.count
        )
        return Pieces(self._step, runner, self._state.hints).run()

    def _offload(self, batch: SplittableBatch) -> Offload:
        return Offload([*self._weights, *batch.tensors])

    def _offloaded(self, batch: SplittableBatch) -> Any:
        with self._offload(batch).installed():
            return self._whole(batch)

    def _calls_in_pieces(self, batch: SplittableBatch, rows: int) -> Any:
        offload, encode = self._offload(batch), self._task.encode
        splitter = self._splitter = CallSplitter(self._step, batch.rows, rows, offload)
        try:
            with offload.installed(), splitter.installed():
                if encode is not None and not isinstance(encode, torch.nn.Module):
                    encode = partial(splitter.call, encode)
                return self._whole(batch, encode)
        finally:
            self._coupled = self._coupled or splitter.reason

    def _tell(self, how: str) -> None:
        rows = self._task.batch.rows
        why = f" The whole loss does not split: {self._coupled}." if self._coupled else ""
        if self._tried:
            self._state.warn_once(
                how.partition(" of ")[0],
                f"A batch of {rows} rows ran out of memory, so SplitBackward ran it {how}.{why} "
                "It will go on splitting as needed, without saying so.",
            )
        elif how == _ON_HOST:
            message = f"SplitBackward ran a batch of {rows} rows {how}.{why}"
            self._state.warn_once(how, message)

    def _describe(self) -> str:
        if self._coupled is None:
            sizes = ", ".join(map(str, dict.fromkeys(self._tried)))
            if not self._task.batch.rows:
                return "SplitBackward found no rows to split: pass the batch after the function."
            advice = "Even 1 row does not fit"
            if self._task.encode is not None:
                advice += ", or else the loss over all the embeddings does not"
            return f"SplitBackward tried {sizes} rows at a time. {advice}."
        if "batch norm" in self._coupled.reason:
            advice = (
                "use GroupNorm, put batch norm in eval mode, or pass batch_norm_per_piece=True, "
                "which normalises each piece by its own rows and so changes the gradient"
            )
        elif self._splitter is not None and self._splitter.has_split:
            advice = "make what is computed from all rows at once smaller"
        else:
            advice = "move that out of the loss function"
        return (
            f"SplitBackward can't split this step exactly: {self._coupled}. Nor does it fit whole "
            f"with its saved tensors on the host. Lower the batch size, or {advice}."
        )

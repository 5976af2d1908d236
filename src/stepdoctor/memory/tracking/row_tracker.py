"""Follows the rows of one piece through every operator, and raises `Coupled` where it can't."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from stepdoctor.memory.tracking.call_graph import for_whole_batch
from stepdoctor.memory.tracking.op import Op, Reduced
from stepdoctor.memory.tracking.recorder import (
    ITEM,
    MOST_KEPT_DRAWS,
    Call,
    CallLog,
    Entry,
    Recorder,
    Shared,
    require_indices_in_range,
)
from stepdoctor.memory.tracking.row_rules import OPEN_END, follow
from stepdoctor.memory.tracking.rows import UNKNOWN, Coupled, Mark, Rows, Samples, Total
from stepdoctor.memory.tracking.totals import Tape, same_values
from stepdoctor.torch_compat.pytree import tree_leaves, tree_map
from stepdoctor.torch_compat.saved_tensors import innermost_hooks
from stepdoctor.torch_compat.tensors import tensors_in

# Operators whose result is alike along a dimension that their arguments size.
_FILLS = frozenset(
    """empty empty_strided zeros ones full rand randn randint normal new_empty new_empty_strided
    new_zeros new_ones new_full expand repeat""".split()  # noqa: SIM905
)
_ACCUMULATE = {"add", "sub", "mul", "div"}
_READS_VALUES = {"tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "__reduce_ex__"}
_READS_SIZE = {"__len__", "shape", "size", "numel", "nelement", "__iter__", "unbind"}


class RowTracker(Recorder):
    """Runs a function on one piece, and checks that it does what it would do to these rows."""

    def __init__(self, shared: Shared, log: CallLog, reference: CallLog) -> None:
        """`reference` is a run on another number of rows."""
        super().__init__(shared, log)
        self.tape = Tape()
        self.guessed = False
        """A value of the whole batch was needed, and this run had none that may be right."""
        self._reference = reference
        self._by_sample: dict[int, Counter[Hashable]] = defaultdict(Counter)
        self._not_in_loops: set[Any] = set()
        """Calls that would change the result if they were repeated for each sample."""
        self._outer_hooks = innermost_hooks()
        self._has_selection = self._only_checks_values = False

    def before_function(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        super().before_function(name, args, kwargs)
        marks = [self.marks.get(tensor) for tensor in tensors_in(args, 2, None)]
        self._has_selection = any(isinstance(mark, Rows) and not mark.inner for mark in marks)
        classes = kwargs.get("num_classes", args[-1]) if name == "one_hot" else None
        self._only_checks_values = isinstance(classes, int) and classes > 0
        if not marks or marks[0] is None:
            return
        if name in _READS_VALUES:
            raise Coupled(f"`{name}` takes values of the batch out of torch")
        if name in _READS_SIZE and self._has_selection:
            raise Coupled("the number of selected items is read as a Python number")
        if name in ("__getitem__", "__setitem__") and isinstance(marks[0], Rows):
            _require_open_slice(args[0], args[1], marks[0].dim)

    def finish(self) -> None:
        self.tape.take_roots()
        if differing := (self.log.sites ^ self._reference.sites) - {()}:
            code, line = min(differing, key=len)[0]
            error = Coupled("the function takes another path on other rows")
            error.line = f"{code.co_filename}:{line}"
            raise error
        for key in self._not_in_loops & self._reference.entries.keys():
            if len(self.log.entries[key]) != len(self._reference.entries[key]):
                raise Coupled("a loop runs more often on more rows")
        work = [self._by_sample[row] for row in range(self.log.rows)]
        if any(each != work[0] for each in work):
            raise Coupled("a loop does not treat every sample alike")

    def mark_of_result(self, tensor: Tensor) -> Mark | None:
        mark = self.marks.get(tensor)
        if isinstance(mark, Samples) and self._is_finished_sum(mark):
            return self._sum_of_samples(tensor, "result")
        return mark

    def run(self, call: Call) -> Any:
        if self.guessed:  # A wrong size may follow from it.
            require_indices_in_range(call.name, call.arguments)
        given = call.tensors[1:] if call.name.startswith("new_") else call.tensors
        given = [] if call.name == "lift_fresh" else given
        marks = {id(t): mark for t in given if (mark := self.marks.get(t)) is not None}
        if call.name == "detach" and UNKNOWN in marks.values():  # Autograd saves it.
            return self._marked(call, call.run(), UNKNOWN)
        if any(isinstance(mark, Samples) for mark in marks.values()):
            if self._adds_samples(call, marks):
                rows = [row for mark in marks.values() for row in mark.rows]  # type: ignore[union-attr]
                return self._marked(call, call.run(), Samples(tuple(sorted(rows))))
            self._finish_sums(call, marks)
        kinds = set(map(type, marks.values()))
        if Samples in kinds:
            return self._on_samples(call, marks)
        if call.name.endswith("_like") and kinds == {Total}:
            kinds = set()
        if Total in kinds and (Rows in kinds or call.name in _FILLS):
            self._give_whole_values(call, marks)
        elif Total in kinds:
            return self._on_totals(call, marks)
        rows_of = {key: mark for key, mark in marks.items() if isinstance(mark, Rows)}
        return self._on_rows(call, rows_of) if rows_of else self._on_constants(call)

    def _expected(self, call: Call, occurrence: int | None = None) -> Entry | None:
        """The same call in the reference run, which may have looped over fewer samples."""
        entries = self._reference.entries.get(call.key) if call.is_logged else None
        if not entries:
            return None
        return entries[(call.occurrence if occurrence is None else occurrence) % len(entries)]

    def _require_same_numbers(self, call: Call, expected: Entry | None) -> None:
        # Without an entry, torch has chosen another formula for the same line.
        if expected is not None and not _same_numbers(call.numbers, expected.numbers):
            raise Coupled(f"`{call.name}` is given a number that differs between pieces")

    def _marked(self, call: Call, result: Any, marks: Mark | list[Any]) -> Any:
        """A list gives the marks of the first results, and the rest are not to be used."""
        for index, tensor in enumerate(tensors_in(result, 1, None)):
            mark = marks
            if isinstance(mark, list):
                mark = mark[index] if index < len(mark) else UNKNOWN
            if isinstance(mark, Rows) and mark.dim >= tensor.ndim:
                mark = UNKNOWN
            self.marks.set(tensor, mark, call.is_view, bool(call.written) and not call.is_reshape)
        return result

    def _on_constants(self, call: Call) -> Any:
        expected, result = self._expected(call), call.run()
        if call.name == "lift_fresh" and not (expected and same_values(result, expected.value)):
            raise Coupled("a tensor is made from Python values that differ between pieces")
        if call.name in _ACCUMULATE:
            self._not_in_loops.add(call.key)
        if not isinstance(result, Tensor):
            if expected and repr(result) != repr(expected.value) and call.name == ITEM:
                raise Coupled("a value that is not of the batch differs between pieces")
            self._require_same_numbers(call, expected)
            if call.is_random:
                raise Coupled(f"`{call.name}` draws one value for all rows")
            return result
        if expected is not None and result.shape != expected.shape and call.has_size:
            return self._marked(call, result, self._sized_by_rows(call, result, expected))
        self._require_same_numbers(call, expected)
        if call.is_random:
            # One draw for the whole batch, as for layer drop: every piece must get the same.
            repeats = len(self._reference.entries.get(call.key, ()))
            if not expected or call.occurrence >= repeats or result.numel() > MOST_KEPT_DRAWS:
                raise Coupled(f"`{call.name}` draws one value for all rows")
            result.copy_(expected.value)
        return result

    def _sized_by_rows(self, call: Call, result: Tensor, expected: Entry) -> Rows:
        rows, pairs = self.log.rows, list(zip(result.shape, expected.shape, strict=False))
        dim, *others = [d for d, (size, other) in enumerate(pairs) if size != other] or [0, 0]
        size, other = pairs[dim] if pairs else (0, 1)
        if not others and size * self._reference.rows == other * rows and size % rows == 0:
            numbers = call.numbers
            if call.name == "arange" and numbers.get("start", 0) == 0 and numbers["end"] == size:
                return Rows(0, inner=size // rows, positions=size // rows)
            if call.name in _FILLS:
                self._require_same_numbers(call, expected)
                return Rows(dim, inner=size // rows)
        raise Coupled(f"`{call.name}` makes a tensor that depends on the number of rows")

    def _on_rows(self, call: Call, marks: dict[int, Rows]) -> Any:
        first = marks.get(id(call.tensors[0]))
        if call.name in ("select", "unbind") and first == Rows(call.dim()):
            picked = [call["index"] % self.log.rows] if call.name == "select" else None
            samples = [Samples((row,)) for row in picked or range(self.log.rows)]
            return self._marked(call, call.run(), samples)
        expected = self._expected(call)
        # A linear layer adds its bias by itself or not, depending on the strides.
        if call.is_logged and not call.has_size and call.name != "add":
            self._not_in_loops.add(call.key)
        is_cut = call.name in ("slice", "split", "split_with_sizes")
        if is_cut and first and first.outer > 1 and first.dim == call.dim() and expected:
            return self._cut_between_blocks(call, first, expected)
        self._require_same_numbers(call, expected)
        op = Op(call.name, call.arguments, call.tensors, marks, self.log.rows)
        outcome = follow(op, call.is_pointwise)
        result = call.run()
        if isinstance(outcome, Reduced):
            return self._marked(call, result, self._add_parts(call, outcome, result))
        if expected is not None and call.has_size and isinstance(outcome, Rows):
            ours, theirs = list(result.shape), list(expected.shape)
            for shape in (ours, theirs):
                del shape[outcome.dim : outcome.dim + 1]
            if ours != theirs:
                raise Coupled(f"`{call.name}` sizes another dimension by the number of rows")
        return self._marked(call, result, outcome)

    def _cut_between_blocks(self, call: Call, rows: Rows, expected: Entry) -> Any:
        """Takes apart what `cat` joined, as for two views or a chosen and a rejected answer."""
        block, size = self.log.rows * rows.inner, call.tensors[0].shape[rows.dim]
        ours, theirs = (
            [
                n
                for n in tree_leaves([v for k, v in each.items() if k not in ("dim", "step")])
                if n < OPEN_END
            ]
            for each in (call.numbers, expected.numbers)
        )
        scaled = [n * self._reference.rows for n in ours] == [n * self.log.rows for n in theirs]
        if (
            not scaled
            or call.numbers.get("step", 1) != 1
            or any(n % block or n > size for n in ours)
        ):
            raise Coupled(f"`{call.name}` picks rows by their position")
        result = call.run()
        blocks = [part.shape[rows.dim] // block for part in tensors_in(result, 1, None)]
        return self._marked(call, result, [Rows(rows.dim, n, rows.inner) for n in blocks])

    def _add_parts(self, call: Call, reduced: Reduced, result: Any) -> list[Total]:
        value, *others = tensors_in(result, 1)
        count = float(others[0]) if reduced.items is None else reduced.items
        totals = [self.tape.add_part(call.key, reduced.how, value, count)]
        return totals + [self.tape.add_part(call.key, reduced.second, each, 1) for each in others]

    def _on_totals(self, call: Call, marks: dict[int, Mark]) -> Any:
        if call.name == ITEM:
            return self._read(call, marks[id(call.tensors[0])])
        if call.is_random:
            raise Coupled(f"`{call.name}` draws from a value of the whole batch")
        if call.name != "detach":  # Autograd detaches a result before it gives it a node.
            self.tape.take_roots()
        args = list(call.args)
        if call.is_logged:
            self._not_in_loops.add(call.key)
        if call.numbers.keys() == {"other"}:
            args[1] = self._number_for_whole_batch(call, args[1])
        else:
            self._require_same_numbers(call, self._expected(call))

        def to_slot(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return item
            return marks.get(id(item)) or self.tape.add_constant(item)

        arguments = tree_map(to_slot, (args, call.kwargs))
        result = call.run()
        totals = [self.tape.new_slot() for _ in tensors_in(result, 1, None)]
        if not totals and result is not None:
            raise Coupled(f"`{call.name}` reads a value of the whole batch")
        self.tape.add_operation(call.func, arguments, totals)
        return self._marked(call, result, totals)

    def _number_for_whole_batch(self, call: Call, number: float) -> float:
        """What a sum is divided by or compared with: a constant, or a count such as `len(x)`."""
        expected, log, reference = self._expected(call), self.log, self._reference
        other = expected.numbers.get("other") if expected else None
        # Inside `kl_div` and others, torch itself divides by the number of selected items.
        if other is not None and not (self._has_selection and call.name == "div"):
            counted = log.count is not None and reference.count is not None
            # `max(1, n)` is 1 in every piece if what it counts is rare.
            may_count = number == log.count or (number == 1 and self.shared.has_lists)
            if number == other and not (may_count and call.name in ("mul", "div")):
                return number
            sizes: list[Any] = [(log.rows, reference.rows, self.shared.whole.rows)]
            sizes += [(log.count, reference.count, self.shared.whole.count)] if counted else []
            found = {for_whole_batch(number, other, each) for each in sizes} - {None}
            if len(found) == 1 and number != other:
                return found.pop()  # type: ignore[return-value]
        raise Coupled("a sum is scaled by a Python number that differs between pieces")

    def _read(self, call: Call, total: Any) -> Any:
        """`item()` of a reduction gives the whole batch's value, as far as that is known."""
        key, expected, local = (call.key, call.occurrence), self._expected(call), call.run()
        if self._only_checks_values:
            return local
        self.tape.add_read(key, total)
        if key not in self.shared.answers:
            # A truth value, such as "is any token padding", is often the same for a few rows.
            self.guessed |= not isinstance(local, bool)
            self.shared.answers[key] = call.tensors[0].new_full(
                (), expected.value if expected else local
            )
        answer = self.shared.answers[key].item()
        if answer != local:
            self._require_no_recomputation()
        return answer

    def _give_whole_values(self, call: Call, marks: dict[int, Mark]) -> None:
        """Make each reduction that is applied to rows, as in `mask / mask.sum()`, the whole's."""
        for index, tensor in enumerate(call.tensors):
            if not isinstance(total := marks.get(id(tensor)), Total):
                continue
            if (tensor.requires_grad and torch.is_grad_enabled()) or call.writes(tensor):
                raise Coupled(f"`{call.name}` applies a reduction over the rows to each row")
            self._require_no_recomputation()
            key = (call.key, call.occurrence, index)
            self.tape.add_read(key, total)
            self.guessed |= key not in self.shared.answers
            # In place, since autograd has saved this very tensor already.
            tensor.copy_(self.shared.answers.setdefault(key, tensor.clone()))

    def _require_no_recomputation(self) -> None:
        if innermost_hooks() != self._outer_hooks:
            raise Coupled("a value of the whole batch is used under checkpointing")

    def _adds_samples(self, call: Call, marks: dict[int, Mark]) -> bool:
        """Whether this is a step of `sum(loss(sample) for sample in batch)`."""
        if call.name != "add" or call["alpha"] != 1:
            return False
        terms = [marks.get(id(term), term) for term in (call["self"], call["other"])]
        if isinstance(terms[0], Samples) and isinstance(terms[1], Samples):
            return terms[0] != terms[1] or len(terms[0].rows) > 1
        (start,) = (term for term in terms if not isinstance(term, Samples))
        if isinstance(start, Tensor):
            return not (start.ndim or start.requires_grad or start.any())
        return bool(start == 0)

    def _is_finished_sum(self, mark: Samples) -> bool:
        times = Counter(mark.rows)
        return len(times) == self.log.rows and len(set(times.values())) == 1

    def _finish_sums(self, call: Call, marks: dict[int, Mark]) -> None:
        # With one row, only the reference can tell its own value from the sum over all rows.
        if self.log.rows == 1 and call.key not in self._reference.sums_of_samples:
            return
        for tensor in call.tensors:
            mark = marks.get(id(tensor))
            if isinstance(mark, Samples) and self._is_finished_sum(mark):
                self.log.sums_of_samples.add(call.key)
                marks[id(tensor)] = self._sum_of_samples(tensor, call.key)

    def _sum_of_samples(self, tensor: Tensor, key: Hashable) -> Total:
        total = self.tape.add_part(key, "sum", tensor, 1)
        self.tape.take_roots()
        self.marks.set(tensor, total)
        return total

    def _on_samples(self, call: Call, marks: dict[int, Mark]) -> Any:
        in_order = [Samples((row,)) for row in range(self.log.rows)]
        if call.name in ("stack", "cat") and [marks.get(id(t)) for t in call.tensors] == in_order:
            result = call.run()
            is_even = call.name == "stack" or all(t.shape[call.dim()] == 1 for t in call.tensors)
            return self._marked(call, result, Rows(call["dim"] % result.ndim, inner=int(is_even)))
        mark, *others = set(marks.values())
        if others or not isinstance(mark, Samples) or len(set(mark.rows)) > 1:
            raise Coupled(f"`{call.name}` mixes samples")
        # In `loss += a; loss += b`, only the first sample's terms are added to each other.
        adds_own_terms = call.name == "add" and len(marks) == 2 and call["alpha"] == 1
        if call.is_logged and not adds_own_terms:
            done = self._by_sample[mark.rows[0]]
            self._require_same_numbers(call, self._expected(call, done[call.key]))
            done[call.key] += 1
        return self._marked(call, call.run(), mark)


def _same_numbers(a: dict[str, Any], b: dict[str, Any]) -> bool:
    return a == b or repr(a) == repr(b)  # NaN is not equal to itself.


def _require_open_slice(tensor: Tensor, index: Any, dim: int) -> None:
    """`x[:8, 0]` runs no operator for its first slice while a piece has at most 8 rows."""
    items = index if isinstance(index, tuple) else (index,)
    widths = [
        0 if item is None or item is ... else item.ndim if _is_mask(item) else 1 for item in items
    ]
    position = 0
    for item, width in zip(items, widths, strict=True):
        if (
            position == dim
            and isinstance(item, slice)
            and item.stop is not None
            and item.stop >= tensor.shape[dim]
        ):
            raise Coupled("a slice picks rows by their position")
        position += tensor.ndim - sum(widths) if item is ... else width


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.bool

"""One call of an operator on a batch's rows, and what may become of the rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

from stepdoctor.memory.tracking.rows import Coupled, Rows


class Reduced(NamedTuple):
    """The operator reduces over the rows. The pieces' results combine in this way."""

    how: Literal["sum", "mean", "max", "min"]
    items: float | None = 1
    """What a mean is over. None if the operator returns that as its second result."""
    second: Literal["sum", "max"] = "sum"
    """How the pieces' second results combine, if the operator has one."""


Outcome = Rows | Reduced | list[Rows]


@dataclass(slots=True)
class Op:
    """One call of an operator, of which at least one input has rows."""

    name: str
    args: dict[str, Any]
    tensors: list[Tensor]
    marks: dict[int, Rows]
    """By the `id` of an input."""
    rows: int

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    def of(self, tensor: Tensor | None) -> Rows | None:
        return self.marks.get(id(tensor))

    def coupled(self) -> Coupled:
        return Coupled(f"`{self.name}` mixes rows")

    def only(self, *names: str) -> Rows:
        """The rows of the first input, which the named ones must share and no other may have."""
        given = [self.args[name] for name in names if self.args.get(name) is not None]
        given = given or self.tensors[:1]
        first = self.of(given[0])
        if first is None or any(self.of(tensor) != first for tensor in given):
            raise self.coupled()
        if sum(map(self.marks.__contains__, map(id, self.tensors))) != len(given):
            raise self.coupled()
        return first

    def dims(self, name: str = "dim") -> list[int]:
        """The dimensions that an argument names. None or an empty list means all."""
        ndim, dims = self.tensors[0].ndim, self.args.get(name)
        return [d % ndim for d in ([dims] if isinstance(dims, int) else dims or range(ndim))]

    def broadcast(self, tensors: Sequence[Tensor], ndim: int | None = None) -> Rows:
        """The rows of tensors that are aligned at their last dimensions."""
        ndim = max(tensor.ndim for tensor in tensors) if ndim is None else ndim
        found = {
            (rows.at(rows.dim + ndim - tensor.ndim), tensor.shape[rows.dim])
            for tensor in tensors
            if (rows := self.of(tensor))
        }
        if len(found) != 1:
            raise self.coupled()
        rows = found.pop()[0]
        self.require_broadcasts(tensors, rows.dim - ndim)
        return rows

    def require_broadcasts(self, tensors: Iterable[Tensor], from_end: int) -> None:
        for tensor in tensors:
            if not self.of(tensor) and tensor.ndim >= -from_end and tensor.shape[from_end] != 1:
                raise Coupled(f"`{self.name}` pairs rows with a tensor that is not of the batch")

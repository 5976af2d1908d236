"""What a rule may ask of the observers, by yielding it."""

from dataclasses import dataclass

from stepdoctor.facts.values import Value


@dataclass(frozen=True)
class TraceAhead:
    """Trace the rest of this step, and this many more."""

    steps: int = 1


@dataclass(frozen=True)
class Influence:
    """How strongly does one row of `output` depend on each row of `source`?

    A row is a vector along the last dimension, or along `class_dim` for the output; rows are
    numbered in order. Only `on_loss` may ask, as the graph must be alive. The answer is a list
    of gradient norms, or None where finding out could run the user's code or leave a mark.
    """

    output: Value
    class_dim: int
    row: int
    source: Value

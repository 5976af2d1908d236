"""Reads the numbers that a script prints, and what their names say about them."""

import re
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["loss", "score", "other"]
"""A loss is better when lower, and a score when higher."""

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NUMBER = re.compile(
    r"(?<![\w.@])(?<![a-z]-)[-+]?"
    r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?(?:e[-+]?\d+)?|nan\b|inf\b)",
    re.IGNORECASE,
)
_WORD = re.compile(r"m(?:AP|IoU)|IoU|[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])|[^\W\d_]+")
_KINDS: dict[Kind, re.Pattern[str]] = {
    "loss": re.compile(
        r"\w*loss(es)?|err(ors?)?|r?mse|rmsle|s?mape|mae|l[12]|nll|b?ce|kld?|cost"
        r"|perplexity|ppl|bp[cd]|[wc]er|fid|distance|residual|regret"
    ),
    "score": re.compile(
        r"acc(uracy|uracies)?\d*|top\d?|f1|auc|auroc|m?iou|dice|psnr|ssim|precision|recall|m?ap\d*"
        r"|bleu|rouge\w*|rewards?|returns?|r2|explained|match|hits?|mrr|ndcg|correct|success"
    ),
}
_NO_RESULT = re.compile(r"epochs?|steps?|it|iters?|iteration|batch|lr|time|eta|seconds?|runtime")
_UNIT = re.compile(r" ?(ms|s|sec|seconds|it/s|[KMG]i?B)\b|:$")
_SAME_NAME = re.compile(r"\)?, ?(\w+\()?|/| \(")  # In a list, and in `98/100 (98%)`.
_FILLERS = {"tensor", "array", "np", "float32", "float64"}
_HELD_OUT = re.compile(r"\b(val\w*|test\w*|eval\w*|dev|held|holdout)\b")
_LONGEST_LINE = 500  # A longer one is data, or a model's description.


@dataclass
class Printed:
    """The values that a script printed at one place in one kind of line."""

    name: str
    kind: Kind
    is_held_out: bool
    values: list[float] = field(default_factory=list)

    @property
    def last(self) -> float:
        return self.values[-1]

    @property
    def is_accuracy(self) -> bool:
        return self.kind == "score" and "acc" in self.name


def read_numbers(output: str) -> dict[object, Printed]:
    """Two runs give a number the same key if the words around it are the same. Latest last."""
    found: dict[object, Printed] = {}
    for line in _ESCAPE.sub("", output).splitlines():
        if len(line) > _LONGEST_LINE:
            continue
        numbers, texts = _NUMBER.findall(line), _NUMBER.split(line)
        words = [[w for w in map(str.lower, _WORD.findall(t)) if w not in _FILLERS] for t in texts]
        shape = " ".join(word for each in words for word in each)
        name: list[str] = []
        place = 0
        for at, number in enumerate(numbers):
            if words[at]:
                name, place = words[at], at
            elif not at:  # As in `92% accuracy`.
                name = words[1] if texts[1].startswith("%") else []
            elif not _SAME_NAME.fullmatch(texts[at]):
                name = []
            is_part = texts[at].endswith("/") or (texts[at + 1] == "/" and at + 1 < len(numbers))
            if not name or is_part or _NO_RESULT.fullmatch(name[-1]) or _UNIT.match(texts[at + 1]):
                continue
            key = shape, sum(map(len, words[: place + 1]))
            is_held_out = bool(_HELD_OUT.search(" ".join(name)))
            series = found.pop(key, None) or Printed(" ".join(name), _kind(name), is_held_out)
            series.values.append(float(number.replace(",", "")))
            found[key] = series
    return found


def _kind(name: list[str]) -> Kind:
    """`dice loss` and `loss dice` are both losses."""
    return next(
        (kind for kind, words in _KINDS.items() if any(map(words.fullmatch, name))), "other"
    )

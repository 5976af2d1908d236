"""The GPU ran out of memory because an earlier exception still holds the failed attempt's tensors.

## What it finds

A retry inside an `except` block, an exception that was saved in a variable, and the last error of
an interactive session, with the bytes that only their tracebacks keep alive.

## Why it matters

A traceback holds its frames, and they hold their tensors and graphs. So a smaller batch, which
would fit, fails too; and `empty_cache()` frees none of it.

## Example

Run with `--gpu 256KiB`.

```diff
 deep = nn.Sequential(*(nn.Linear(8, 8) for _ in range(16))).cuda()
 def attempt(rows):
     deep(torch.randn(rows, 8).cuda()).sum().backward()
 try:
     attempt(1024)
 except torch.OutOfMemoryError:
-    attempt(256)  # found here
+    pass
+attempt(256)
```

## Lookalikes

An out-of-memory error that the script recovers from is quiet.
"""

import ast

from stepdoctor.facts import Crash, Place
from stepdoctor.findings.units import size
from stepdoctor.rules.keeping import words_in
from stepdoctor.rules.rule import Rule, Says
from stepdoctor.rules.shortages import CONSEQUENCES, cause_of, diagnosis
from stepdoctor.rules.wording import count


class OomKeptTraceback(Rule):
    explains = CONSEQUENCES

    def on_crash(self, crash: Crash) -> Says:
        cause = cause_of(crash)
        if cause is None or cause.kind != "traceback" or cause.holder is None:
            return
        holder = cause.holder
        calls = [place for place in crash.stack if not isinstance(place.statement, ast.Raise)]
        retry = next((place for place in calls if _handlers(place, inside=True)), None)
        if holder.name == "sys.last_value":
            place, label = crash.place, "has only what the last error left"
            keeper = "the session's last error"
            fix = "raise any small error, such as `1/0`, so that the session lets go of that one"
        elif holder.name or retry is None:
            place, label = _saved_at(holder.scope), "keeps the exception"
            keeper = f"the exception in `{holder.name}`" if holder.name else "a caught exception"
            fix = "keep `str(error)` and not the exception, and retry after the `except` block"
        else:
            place, label = retry, "retries inside the except block"
            keeper = "the exception that `except` is handling"
            fix = (
                "only set a flag in the `except` block, and retry after it has ended; "
                "`stepdoctor.SplitBackward` does so, and keeps the whole batch's gradient"
            )
        yield diagnosis(
            crash,
            cause.shortage,
            place,
            f"the traceback of {keeper} still holds {size(holder.nbytes)}",
            label,
            [f"its frames keep the tensors of {count(holder.items, 'failed attempt')} alive"],
            fix,
            [(holder.scope, "the attempt that failed")],
        )


def _handlers(place: Place, *, inside: bool) -> list[ast.ExceptHandler]:
    """Those that the place is in; or else, those that guard it. Innermost first."""
    return [
        handler
        for node in reversed(place.source.statements)
        if isinstance(node, ast.Try)
        for handler in node.handlers
        for body in [handler.body if inside else node.body]
        if body[0].lineno <= place.line <= (body[-1].end_lineno or 0)
    ]


def _saved_at(attempt: Place | None) -> Place | None:
    for handler in _handlers(attempt, inside=False) if attempt else ():
        assert attempt is not None
        for node in ast.walk(handler):
            is_kept = isinstance(node, ast.Assign) or (
                isinstance(node, ast.Expr) and "append" in words_in(node)
            )
            if (
                isinstance(node, ast.stmt)
                and is_kept
                and words_in(node) & {handler.name, "exc_info"}
            ):
                return attempt.of(node)
    return attempt

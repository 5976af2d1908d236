"""The script asks for a CUDA device, and this machine or this build of torch has none.

## What it finds

The line that names the device, and which of three things is missing: CUDA in the torch build, a
visible card, or a driver.

## Why it matters

The message is raised at the first move, and does not say what to do.

## Example

```diff
-device = torch.device("cuda")  # found here
+device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
 model.to(device)
```

## Lookalikes

None: it speaks only after a crash.
"""

import ast
import re

from stepdoctor.editing import (
    Change,
    Repair,
    Replace,
    SetArgument,
    part,
)
from stepdoctor.facts import Crash, Location
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.written import (
    callee_of,
    calls_named,
    expressions,
    is_inside,
)

_MESSAGE = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|is_available\(\) is False"
    r"|driver .* too old|not linked with support for cuda|No supported gpu backend"
    r"|from the 'CUDA' backend|type torch\.cuda\.\w+ not available"
)
_NAME = re.compile(r"cuda(:\d+)?")


class NoCuda(Rule):
    def on_crash(self, crash: Crash) -> RuleOutput:
        if not _MESSAGE.search(crash.message):
            return
        facts = crash.environment
        if (build := facts["cuda build"]) == "none":
            why = f"torch {facts['torch']} is a build without CUDA"
            cure = "install a CUDA build of torch"
        elif facts.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            why, cure = "CUDA_VISIBLE_DEVICES hides every card", "unset CUDA_VISIBLE_DEVICES"
        else:
            why = f"torch is built for CUDA {build}, and finds no card with a working driver"
            cure = "check `nvidia-smi`"
        fallback = "mps" if "mps" in facts else "cpu"
        portable = f'choose the device with `"cuda" if torch.cuda.is_available() else "{fallback}"`'
        edit = _if_available(crash.location, fallback)
        if "deserialize" in crash.message:
            is_load = callee_of(crash.location) == "load"
            edit = SetArgument(
                crash.location if is_load else None, "map_location", f'"{fallback}"', 1
            )
            portable = f'pass `map_location="{fallback}"` to `torch.load`'
        yield Diagnosis(
            "error",
            _named_at(crash.location),
            message="the script asks for CUDA, and there is none here",
            label="asks for a GPU",
            evidence=[why],
            fix=f"{portable}. With an NVIDIA card, {cure}. To run the script as it is, on a virtual"
            " GPU, add `--gpu t4`",
            related=[(crash.location, "fails here")],
            edits=[edit],
        )


def _named_at(failure: Location | None) -> Location | None:
    if failure is None or "cuda" in failure.code:
        return failure
    parts = ast.walk(failure.node or ast.Pass())
    names = (ast.unparse(each) for each in parts if isinstance(each, ast.Name | ast.Attribute))
    definitions = filter(None, map(failure.definition, names))
    return next((location for location in definitions if "cuda" in location.code), failure)


def _if_available(near: Location | None, fallback: str) -> Change:
    """For each place in the file that asks for CUDA and has no test yet."""
    otherwise = f'if torch.cuda.is_available() else "{fallback}"'
    tests = list(expressions(near, lambda node: isinstance(node, ast.IfExp | ast.Compare)))
    tests += calls_named(near, "autocast", "GradScaler", "print", "startswith")
    names = expressions(
        near, lambda n: isinstance(n, ast.Constant) and _NAME.fullmatch(str(n.value))
    )
    changes: list[Change] = [
        Replace(at, f"$it {otherwise}") for at in names if not any(is_inside(at, t) for t in tests)
    ]
    moves = [at for at in calls_named(near, "cuda") if not part(at, 0)]
    changes += [
        Replace(at, f'$input.to("cuda" {otherwise}, $rest)')
        for at in moves
        if not any(at != other and is_inside(at, other) for other in moves)
    ]
    return Repair("use CUDA only if it is available", *changes)

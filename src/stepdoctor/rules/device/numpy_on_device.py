"""A tensor on the GPU is handed to NumPy.

## What it finds

A `.numpy()` without `.cpu()`; and, where NumPy or a plotting or metrics library is given a list of
such tensors, the line that fills the list.

## Why it matters

The error usually comes at the end of an epoch, from inside the library.

## Example

Run with `--gpu t4`.

```diff
 import numpy as np
 model, losses = model.cuda(), []
 for step in range(3):
     loss = F.cross_entropy(model(x.cuda()), y.cuda())
     update(loss)
-    losses.append(loss.detach())  # found here
+    losses.append(loss.item())
 print(np.mean(losses))
```

## Lookalikes

None: it speaks only after a crash.
"""

import ast
import re

from stepdoctor.analysis.syntax import names_in, store_into, stored_in
from stepdoctor.editing import (
    Replace,
)
from stepdoctor.facts import Crash
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.written import (
    expressions,
    is_inside,
)

_MESSAGE = re.compile(r"can't convert (\w+:\d+) device type tensor to numpy")


class NumpyOnDevice(Rule):
    explains = ("graph-kept-alive",)

    def on_crash(self, crash: Crash) -> RuleOutput:
        refusal = _MESSAGE.search(crash.message)
        if refusal is None or crash.devices is None:
            return
        location, device = crash.location, refusal[1]
        subject, fix, made = "a tensor", "convert it with `.detach().cpu().numpy()`", None
        label = "needs it on the CPU"
        mentioned = [
            (name, variable)
            for scope in crash.devices.scopes[:1]
            for name in names_in(scope.location.node)
            if (variable := scope.variables.get(name)) and variable.device == device
        ]
        is_explicit = location is not None and location.code.endswith(".numpy()")
        edit = Replace(location if is_explicit else None, "$input.detach().cpu().numpy()")
        if mentioned and location:
            name, variable = max(mentioned, key=lambda pair: pair[1].is_operand)
            made = variable.value.location if variable.value else None
            parts = ast.walk(location.node or ast.Pass())
            keys = (part.value for part in parts if isinstance(part, ast.Constant))
            word = next((key for key in keys if isinstance(key, str)), name.removeprefix("self."))
            is_kept = variable.is_collection and not is_explicit
            near = (location, made)
            store = is_kept and (store_into(word, near, made) or store_into(name, near, made))
            if store:
                subject, location, label = f"what `{name}` holds", store, "stores a GPU tensor"
                how = ".detach().cpu()" if variable.shape else ".item()"
                fix, stored = f"store `{how}` of it instead", stored_in(store.statement)
                edit = Replace(store.of(stored[1]) if stored else None, f"$it{how}")
            elif not is_explicit:
                subject, fix = f"`{name}`", f"pass `{name}.detach().cpu().numpy()`"
                uses = expressions(location, lambda node: ast.unparse(node) == name)
                edit = Replace(
                    next((at for at in uses if is_inside(at, location)), None), "$it.detach().cpu()"
                )
        yield Diagnosis(
            "error",
            location,
            message=f"{subject} is on {device}, where NumPy can't read it",
            label=label,
            evidence=["NumPy reads only the CPU's memory, and torch never copies there unasked"],
            fix=fix,
            edits=[edit],
            related=[(made, "made here"), (crash.location, "converted here")],
            affects=[made, location and location.statement],
        )

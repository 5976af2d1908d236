"""Dropout stays active after `eval()`.

## What it finds

Dropout that runs inside a model in eval mode because `eval()` can't reach it: `F.dropout` without
`training=self.training`, an `nn.Dropout` that is built in `forward`, or a fixed `dropout_p` in
`scaled_dot_product_attention`.

## Why it matters

Predictions are random, and worse than the model is.

## Example

```diff
 class Net(nn.Sequential):
     def forward(self, x):
-        return super().forward(F.dropout(x, 0.5))  # found here
+        return super().forward(F.dropout(x, 0.5, training=self.training))

 net = Net(*model)
 update(F.cross_entropy(net(x), y))
 net.eval()
 net(x)
```

## Lookalikes

Monte Carlo dropout is quiet when it switches its layers back with `train()`, or spells out
`training=True`.
"""

import re

from stepdoctor.facts import Trace
from stepdoctor.rules.passes import dropout_state
from stepdoctor.rules.rule import Diagnosis, Rule, Says
from stepdoctor.rules.wording import is_layers_own, written_at


class DropoutIgnoresEval(Rule):
    def on_trace(self, trace: Trace) -> Says:
        seen = set()
        for call in trace.values:
            if not dropout_state(call) or call.by_library or call.place in seen:
                continue
            layer = call.layer if is_layers_own(call) else None
            owners = call.callers[1:] if layer else call.callers
            is_out_of_reach = layer is None or layer.born_in is not None or bool(layer.container)
            is_meant = (
                call.place
                and not layer
                and re.search(r"train\w*=|, (True|self\.\w+)\)", call.place.code)
                and call.op != "scaled_dot_product_attention"
            )
            if not owners or owners[0][1] or not is_out_of_reach or is_meant:
                continue
            seen.add(call.place)
            if layer:
                fix = "build the dropout once, in `__init__`, as an attribute of the module"
            elif "attention" in call.op:
                fix = "pass `dropout_p=p if self.training else 0.0`"
            else:
                fix = "pass `training=self.training`"
            yield Diagnosis(
                "warning",
                written_at(call),
                "this dropout stays active in eval mode",
                "eval() does not reach it",
                [f"it dropped elements while {owners[0][0].name} was in eval mode"],
                fix,
                step=trace.step,
            )

"""After fine-tuning, the pretrained model is loaded again in place of the one that was saved.

## What it finds

A model that is loaded and run after its fine-tuned version was saved, where nothing ever reads the
saved weights.

## Why it matters

The results are those of the model before its training. They look plausible, since it is pretrained.

## Example

```diff
 import tempfile
 from transformers import GPT2Config, GPT2LMHeadModel
 with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory() as tuned:
     GPT2LMHeadModel(GPT2Config(vocab_size=4, n_embd=8, n_layer=1, n_head=1)).save_pretrained(base)
     model = GPT2LMHeadModel.from_pretrained(base).train()
     optimizer = torch.optim.Adam(model.parameters())
     for step in range(3):
         update(model(y[None], labels=y[None]).loss)
     model.save_pretrained(tuned)
-    served = GPT2LMHeadModel.from_pretrained(base)  # found here
+    served = GPT2LMHeadModel.from_pretrained(tuned)
     served.generate(y[None], max_new_tokens=2, pad_token_id=0)
```

## Lookalikes

A comparison gets a note: the trained model runs too, or the other's name says what it is, as
`baseline` does. A pretrained model that is then trained is quiet, and so is one that an adapter is
merged into.
"""

import os
import re

from stepdoctor.editing import Alternative, Replace, SetArgument
from stepdoctor.facts import (
    Checkpoint,
    Location,
    ModelRun,
    RunSummary,
    Setting,
    Trace,
    digests_of,
    outermost,
)
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput
from stepdoctor.rules.checkpoint._edits import around, path_of
from stepdoctor.rules.checkpoint._weights import Runs, called, is_trained, parameters

_ON_PURPOSE = re.compile(r"base|ref|orig|before|pre_?train|untrain|teacher|zero|stock|plain", re.I)


class BaseModelReloaded(Runs, Rule):
    def __init__(self) -> None:
        super().__init__()
        self._last_used: dict[object, int] = {}
        """By model: the latest step in which it gave a result that was not trained on."""

    def on_results(self, trace: Trace) -> None:
        for value in trace.values if trace.step and self.runs else ():
            if value.callers and not value.grad_enabled:
                self._last_used[value.callers[-1][0].ancestry[-1]] = trace.step

    def on_summary(self, summary: RunSummary) -> RuleOutput:
        for model, run in self.runs.items() if summary.finished else ():
            is_loaded = model.is_pretrained and not any(w.is_random for w in parameters(run))
            if not is_loaded or is_trained(run) or not (saved := _unread(run)) or not saved.model:
                continue
            trained = saved.model.ancestry[-1]
            # An adapter that is loaded and merged leaves no tensor of its file in the model.
            start = self.runs.get(trained)
            if not start or not set() < digests_of(parameters(run)) <= digests_of(start.weights):
                continue
            is_compared = self._last_used.get(trained, -1) >= saved.step
            is_compared |= bool(_ON_PURPOSE.search(model.name))
            yield Diagnosis(
                "note" if is_compared else "warning",
                outermost(model.created_at),
                message=f"{model.name} runs with the weights from before the fine-tuning",
                label="loads the pretrained weights again",
                evidence=[f"{called(saved)} holds the trained weights, and is never loaded"],
                fix=f"load {called(saved)}",
                related=[(saved.location, "saved here"), (run.location, "runs here")],
                step=run.step,
                subjects=[model],
                setting=Setting("checkpoint", better=os.path.dirname(saved.file) or "."),
                edits=_edits(saved, outermost(model.created_at)),
            )


def _edits(saved: Checkpoint, loaded: Location | None) -> list[Alternative]:
    if "adapter_model" in saved.file:
        code = "peft.PeftModel.from_pretrained($it, {})"
        return [Replace(loaded, around(code, path)) for path in path_of(saved)]
    return [SetArgument(loaded, "pretrained_model_name_or_path", p, 0) for p in path_of(saved)]


def _unread(run: ModelRun) -> Checkpoint | None:
    """What the script last saved of a trained model of the same class, before this one was made."""
    trained = [each for each in run.checkpoints if each.is_trained and each.model]
    if not trained or any(each.has_run or each in run.sources for each in trained):
        return None
    saved = trained[-1]
    into_wrappers = (load for load in run.loads if run.model not in load.module.ancestry)
    if any(load.loaded and load.step >= saved.step for load in into_wrappers):
        return None
    kinds = {
        m.kind for w in (*saved.weights, *saved.left_out) if w.module for m in w.module.ancestry
    }
    is_same = saved.model is not None and (
        saved.model.kind == run.model.kind or run.model.kind in kinds
    )
    is_asked = saved.location is not None and "save" in saved.location.code
    is_later = run.first_step >= saved.step > 0 and saved.model not in run.model.ancestry
    return saved if is_same and is_asked and is_later and not _is_older(run, saved) else None


def _is_older(run: ModelRun, saved: Checkpoint) -> bool:
    """Such as a reference that is loaded beside the model that trains."""
    pairs = zip(reversed(run.model.created_at), reversed(saved.created_at), strict=False)
    return next((built.line < save.line for built, save in pairs if built != save), True)

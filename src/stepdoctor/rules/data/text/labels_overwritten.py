"""A collator throws the rows' labels away, and makes new ones from the inputs.

## What it finds

Rows whose labels mask the prompt, or hold another text, and a collator for plain language modelling
that copies the inputs over them.

## Why it matters

The model is trained on the prompts too, or on them alone, and nothing says so.

## Example

```diff
 from transformers import ByT5Tokenizer, DataCollatorForLanguageModeling, DataCollatorForSeq2Seq
 rows = [{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, -100, 8]}]
-collator = DataCollatorForLanguageModeling(ByT5Tokenizer(), mlm=False)  # found here
+collator = DataCollatorForSeq2Seq(ByT5Tokenizer())
 batch = collator(rows)
```

## Lookalikes

Labels that are a copy of the inputs are quiet, with or without their padding.
"""

from stepdoctor.facts import IGNORED, LabelsReplaced, Setting
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput


class LabelsOverwritten(Rule):
    def on_replaced(self, replaced: LabelsReplaced) -> RuleOutput:
        yield Diagnosis(
            "warning",
            replaced.location,
            message="the collator replaces the rows' labels with a copy of the inputs",
            label="makes its own labels",
            evidence=[
                f"the rows mask their prompts with {IGNORED}, and the batches do not"
                if replaced.had_masked_prompt
                else "the rows' labels are other tokens than their inputs"
            ],
            fix="use a collator that only pads the labels",
            setting=Setting("collator"),
        )

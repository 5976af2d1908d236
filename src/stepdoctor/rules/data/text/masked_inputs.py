"""A model that predicts the next token is trained on batches for masked language modelling.

## What it finds

A causal model whose labels are mostly at positions where the input is the mask token.

## Why it matters

Only a few tokens have a label, and the text before them is damaged by masks that the model will
never see in use.

## Example

```diff
 from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel
 tokenizer = ByT5Tokenizer()
 model = GPT2LMHeadModel(GPT2Config(vocab_size=384, n_embd=8, n_layer=1, n_head=1, eos_token_id=1))
 optimizer = torch.optim.Adam(model.parameters())
 tokenizer.mask_token = "<extra_id_0>"
 ids = tokenizer(["a few words"] * 8, return_tensors="pt").input_ids
-hidden = torch.arange(12) % 4 == 3
-labels = ids.masked_fill(~hidden, -100)  # found here
-ids = ids.masked_fill(hidden, tokenizer.mask_token_id)
+labels = ids
 update(model(ids, labels=labels).loss)
```

## Lookalikes

Masks in the input are quiet where the other tokens have labels too.
"""

from stepdoctor.analysis.text import ReadsText, trained
from stepdoctor.analysis.wording import count
from stepdoctor.facts import IGNORED, RunSummary, Setting, innermost
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput

_LEAST_LABELS, _MOST = 16, 0.5


class MaskedInputs(ReadsText, Rule):
    explains = ("end-token-not-learnt",)

    def on_summary(self, summary: RunSummary) -> RuleOutput:
        first = next(iter(self.batches), None)
        if first is None or not first.model.is_causal or not (tokenizer := first.tokenizer):
            return
        pairs = (pair for row in self.rows for pair in zip(row.ids, row.labels or (), strict=False))
        inputs = [token for token, label in pairs if label != IGNORED]
        masked = sum(token == tokenizer.mask for token in inputs)
        if len(inputs) >= _LEAST_LABELS and masked > _MOST * len(inputs):
            yield Diagnosis(
                "warning",
                innermost(first.collator) or self.labels_at() or first.location,
                message="a model that predicts the next token gets masked tokens to fill in",
                label="labels the masked tokens alone",
                evidence=[f"{masked} of {count(len(inputs), 'sampled label')} are at a mask token"],
                fix="leave the inputs whole, and use them as the labels",
                step=0,
                subjects=trained(summary),
                setting=Setting("masking") if first.collator else None,
            )

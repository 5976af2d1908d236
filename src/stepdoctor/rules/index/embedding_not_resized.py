"""Tokens are added to the tokenizer, and the model's embedding has no rows for them.

## What it finds

A crash on a token id that the script added to the vocabulary, such as a new padding token.

## Why it matters

The tokenizer and the model are separate, and a new token changes only the first. On a GPU the crash
is a device-side assert, far from its cause.

## Example

```diff
 from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel
 tokenizer = ByT5Tokenizer()
 model = GPT2LMHeadModel(GPT2Config(vocab_size=384, n_embd=8, n_layer=1, n_head=1, eos_token_id=1))
-tokenizer.add_tokens(["<sep>"])  # found here
+tokenizer.add_tokens(["<sep>"])
+model.resize_token_embeddings(len(tokenizer))
 model(tokenizer("a<sep>b", return_tensors="pt").input_ids)
```

## Lookalikes

An embedding that has spare rows for the new tokens is quiet.
"""

from stepdoctor.analysis.wording import count, location_of
from stepdoctor.facts import Crash, Setting, TokenizerChanged, TokenizerInfo, ops
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput


class EmbeddingNotResized(Rule):
    explains = ("index-out-of-range", "device-side-assert")

    def __init__(self) -> None:
        self._tokenizer: TokenizerInfo | None = None

    def on_change(self, change: TokenizerChanged) -> None:
        if change.tokenizer.added:
            self._tokenizer = change.tokenizer

    def on_crash(self, crash: Crash) -> RuleOutput:
        call, tokenizer = crash.call, self._tokenizer
        if tokenizer is None or call is None or call.op not in ops.EMBEDDINGS:
            return
        ids, table = call.operand("input"), call.operand("weight")
        if not (ids and table and table.shape and ids.max and ids.max >= table.shape[0]):
            return
        if added := next((each for each in tokenizer.added if int(ids.max) in each.ids), None):
            model = call.callers[-1][0] if call.callers else None
            yield Diagnosis(
                "error",
                added.location,
                message=f"the added token {int(ids.max)} is out of range for the model's embedding",
                label=f"adds {count(len(added.ids), 'token')} to the tokenizer alone",
                evidence=[
                    f"the vocabulary has {count(tokenizer.added[-1].ids.stop, 'token')}, and the"
                    f" embedding {count(table.shape[0], 'row')}"
                ],
                fix="resize the model's embeddings to the new vocabulary",
                related=[(location_of(model), "the model"), (crash.location, "fails here")],
                subjects=[tokenizer, model],
                setting=Setting("vocabulary_size"),
            )

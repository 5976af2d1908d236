"""A batch has to be padded, and the tokenizer or the model knows no padding token.

## What it finds

The crash of a tokenizer that has no padding token, and that of a classifier which can't tell where
its rows end.

## Why it matters

Most models that generate text were trained without padding. The crash comes at the first batch, in
the library, far from the line that loads them.

## Example

```diff
 from tokenizers import Tokenizer, models
 from transformers import PreTrainedTokenizerFast
 letters = Tokenizer(models.BPE({"_": 0, "a": 1}, []))
-tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters)  # found here
+tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="_")
 tokenizer(["a", "aa"], padding=True)
```

## Lookalikes

None: it speaks only after a crash.
"""

from stepdoctor.analysis.wording import location_of
from stepdoctor.facts import Crash, Setting, TokenizerChanged, TokenizerInfo
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput


class NoPaddingToken(Rule):
    _tokenizer: TokenizerInfo | None = None

    def on_change(self, change: TokenizerChanged) -> None:
        self._tokenizer = change.tokenizer

    def on_crash(self, crash: Crash) -> RuleOutput:
        tokenizer = self._tokenizer
        if "tokenizer does not have a padding token" in crash.message:
            yield Diagnosis(
                "error",
                location_of(tokenizer, crash),
                message="the tokenizer has no padding token",
                label="comes without one",
                evidence=["rows of different lengths are put into one batch"],
                fix="give it one of its special tokens to pad with",
                related=[(crash.location, "pads a batch")],
                subjects=[tokenizer],
                setting=Setting("missing_pad_token"),
            )
        elif "batch sizes > 1 if no padding token" in crash.message:
            model = next((v.callers[-1][0] for v in reversed(crash.recent) if v.callers), None)
            yield Diagnosis(
                "error",
                location_of(model, crash),
                message="the model does not know the padding token, so it can't classify a batch",
                label="has no padding token",
                evidence=["it reads each row's class at the last token before the padding"],
                fix="give the model the tokenizer's padding token",
                related=[(crash.location, "fails here")],
                subjects=[tokenizer, model],
                setting=Setting("pad_token_id"),
            )

"""The forms that a batch and a result may take, and what bad input is told."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from split_cases import Capacity, assert_near, gradient, mlp, ragged, rows, whole

from stepdoctor import SplitBackward

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor


FORMS = {
    "tuple": (lambda x, y: (x, y), lambda b: b),
    "list": (lambda x, y: [x, y], lambda b: b),
    "named tuple": (Pair, lambda b: (b.x, b.y)),
    "dataclass": (Record, lambda b: (b.x, b.y)),
    "popped dict": (lambda x, y: {"x": x, "y": y}, lambda b: (b.pop("x"), b.pop("y"))),
    "nested, with constants": (
        lambda x, y: {"in": (x, None), "y": y, "scale": torch.tensor(1.0), "shape": (-1, 6)},
        lambda b: (b["in"][0].reshape(b["shape"]) * b["scale"], b["y"]),
    ),
    "array and strings": (
        lambda x, y: (x.numpy(), tuple(map(str, y.tolist()))),
        lambda b: (torch.from_numpy(b[0]), torch.tensor(list(map(int, b[1])))),
    ),
    "lists alone": (lambda x, y: (x.tolist(), y.tolist()), lambda b: map(torch.tensor, b)),
    "sparse": (lambda x, y: (x.to_sparse(), y), lambda b: (b[0].to_dense(), b[1])),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_batch(form):
    model, (pack, unpack) = mlp(), FORMS[form]
    expected = whole(model, lambda m, x, y: F.cross_entropy(m(x), y), *rows())[1]

    def loss_fn(batch):
        x, y = unpack(batch)
        return F.cross_entropy(model(x), y)

    Capacity(model, 7)
    SplitBackward(model)(loss_fn, pack(*rows()))
    assert_near(gradient(model), expected)


def test_a_llama_on_a_ragged_encoding():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    ids = torch.randint(50, (11, 12))
    mask = torch.arange(12) < torch.randint(2, 13, (11, 1))
    encoding = transformers.BatchEncoding(
        {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    )

    def loss_fn(piece):
        output = model(piece.input_ids, piece.attention_mask, labels=piece.labels)
        return output.loss, output.logits

    expected_loss, expected = whole(model, lambda m, batch: m(**batch).loss, encoding)
    loss, logits = SplitBackward(model, 4)(loss_fn, encoding)
    assert_near(loss, expected_loss)
    assert_near(gradient(model), expected)
    assert_near(logits, model(**encoding).logits.detach())


@pytest.mark.parametrize("max_rows", [None, 1, 5])
def test_what_is_returned_beside_the_loss_is_joined_and_detached(max_rows, caplog):
    model, batch = mlp(), ragged()

    def loss_fn(x, y):
        scores = model(x)
        main, size = F.cross_entropy(scores.transpose(1, 2), y), scores.square().mean()
        right = scores.argmax(-1) == y
        parts = {
            "main": main,
            "size": size.item(),
            "right": right.sum(),
            "total": scores.abs().sum(),
        }
        return main + size, scores, scores.transpose(0, 1), parts, y[:, 0].tolist(), y.numpy(), None

    found = SplitBackward(model, max_rows)(loss_fn, *batch)
    torch.testing.assert_close(found, loss_fn(*batch))
    assert not any(value.requires_grad for value in (*found[:3], found[3]["main"]))
    assert not caplog.records


def test_a_result_that_cannot_be_joined_is_disclosed(caplog):
    model = mlp()
    SplitBackward(model, 8)(lambda x: (model(x).mean(), {"spread": x.std()}), rows()[0])
    assert "result[1]['spread'] is neither a sum nor a mean" in caplog.text


X, Y = rows(4)


@pytest.mark.parametrize("max_rows", [None, 2])
@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((F.mse_loss, X, X[:3]), {}, ValueError, r"batch\[0\] has 4, batch\[1\] has 3"),
        ((len, {"x": X, "y": Y[:1]}), {}, ValueError, r"batch\[0\]\['y'\] has 1"),
        ((F.mse_loss, X[:0], X[:0]), {}, ValueError, "empty: it has 0 rows"),
        ((len,), {}, ValueError, "given: nothing"),
        ((len, {}), {}, ValueError, "given: dict"),
        ((len, torch.nn.utils.rnn.pack_sequence([X])), {}, TypeError, "PackedSequence"),
        ((X.sum(), X), {}, TypeError, "function that computes the loss"),
        ((lambda x: x.sum().item(), X), {}, TypeError, "not float"),
        ((lambda x: x.sum(), X), {}, RuntimeError, "does not require grad"),
        ((lambda x: x, X), {}, ValueError, "must be a scalar"),
        ((len, X), {"count": 4}, TypeError, "count= must be a function"),
        ((len, X), {"count": len, "encode": len}, ValueError, "not both"),
    ],
)
def test_bad_calls(arguments, options, error, message, max_rows):
    with pytest.raises(error, match=message):
        SplitBackward(mlp(), max_rows)(*arguments, **options)


@pytest.mark.parametrize("count", [-1, float("nan"), None, Y])
def test_a_bad_count(count):
    model = mlp()
    with pytest.raises(ValueError, match="count= must return one number"):
        SplitBackward(model, 2)(lambda x: model(x).mean(), X, count=lambda x: count)


@pytest.mark.parametrize(
    "options", [{"max_rows": 0}, {"max_rows": 2.5}, {"scaler": 2.0}, {"model": len}]
)
def test_bad_settings(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
        SplitBackward(**{"model": mlp(), **options})

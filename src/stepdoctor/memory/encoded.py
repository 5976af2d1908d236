"""Splits only the encoder, for a loss that couples rows.

The pieces are encoded, the loss of all the embeddings gives their gradient, and each piece is
encoded again to carry its share of that gradient back to the weights.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepdoctor.memory.batches import Batch, Path, leaves, map_leaves
from stepdoctor.memory.extras import detach_all
from stepdoctor.memory.step import Step, loss_and_extras
from stepdoctor.patching.frames import unwatched


def encode_piece(step: Step, inputs: Batch, span: range) -> Any:
    assert step.encode is not None
    return step.encode(*inputs.take(span))


def _cut(leaf: Any, _: Path) -> Any:
    return leaf.detach().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf


def encode_pieces(step: Step, inputs: Batch, spans: Sequence[range]) -> Any:
    """The joined embeddings, as new leaves."""

    def encode(span: range) -> Any:
        # With gradients on, as in the second pass: kernels, and their dropout, differ without.
        output = map_leaves(_cut, encode_piece(step, inputs, span))
        # A copy, since a view such as `hidden[:, 0]` would keep all of `hidden`.
        return map_leaves(
            lambda leaf, _: _cut(leaf.clone(), ()) if _has_rows(leaf) else leaf, output
        )

    outputs = [encode(span) for span in step.each_piece(spans)]
    columns = [leaves(output) for output in outputs]

    def join(first: Any, path: Path) -> Any:
        if not isinstance(first, Tensor):
            return first
        parts = [column[path] for column in columns]
        if any(p.shape[:1] != (len(span),) for p, span in zip(parts, spans, strict=True)):
            raise ValueError(
                f"encode= must return one row for each row that it is given, but returned shape "
                f"{tuple(first.shape)} for {len(spans[0])} rows."
            )
        return _cut(torch.cat(parts), path)

    return map_leaves(join, outputs[0])


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 0


def backward_through_encoder(
    step: Step, batch: Batch, spans: Sequence[range]
) -> tuple[Tensor, tuple[Any, ...] | None]:
    inputs = Batch(batch.arguments[:1])
    go_to_start = step.bookmark()
    # cuDNN's recurrent dropout reseeds whenever the generator is set, so both passes start so.
    go_to_start()
    # To a watch, these passes would look like a loss that is cut off from the weights.
    with unwatched():
        embeddings = encode_pieces(step, inputs, spans)
        loss, extras = _backward_to_embeddings(step, embeddings, batch)
    go_to_end = step.bookmark()
    go_to_start()
    reached = {
        path: leaf
        for path, leaf in leaves(embeddings).items()
        if isinstance(leaf, Tensor) and leaf.grad is not None
    }

    def carry_back(span: range) -> None:
        again = leaves(encode_piece(step, inputs, span))
        rows = slice(span.start, span.stop)
        if span is spans[0]:
            for path, first in reached.items():
                _require_repeatable(first.detach()[rows], again[path].detach())
        step.backward_from(
            [again[path] for path in reached],
            [first.grad[rows] for first in reached.values() if first.grad is not None],
        )

    for span in step.each_piece(spans) if reached else ():
        carry_back(span)
    go_to_end()
    return loss, extras


def _backward_to_embeddings(
    step: Step, embeddings: Any, batch: Batch
) -> tuple[Tensor, tuple[Any, ...] | None]:
    # Copies, as an encoder's outputs may be changed in place and leaves may not.
    copies = map_leaves(lambda leaf, _: leaf.clone() if _has_rows(leaf) else leaf, embeddings)
    loss, extras = loss_and_extras(step.loss_fn(copies, *batch.whole()[1:]))
    step.backward(loss)
    return loss.detach(), detach_all(extras)


def _require_repeatable(first: Tensor, second: Tensor) -> None:
    if (first - second).float().norm() > 0.02 * first.float().norm():
        raise ValueError(
            "encode= gave other outputs when it was run again on the same rows, so their gradient "
            "can't be carried back. It keeps state outside the model's buffers, or draws from a "
            "generator of its own: draw from torch's global one, or move that part out of encode=."
        )

"""What all of the losses share: refusals, module forms, tracers and the examples."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from loss_definitions import assert_near, value_and_gradients
from torch import nn

from stepdoctor import losses
from stepdoctor.losses import (
    batch_hard_triplet_loss,
    chamfer_loss,
    gradient_penalty,
    jacobian_penalty,
    masked_bce_loss,
    nearest_neighbor_loss,
    r1_penalty,
    rmse_loss,
)

EXAMPLES = Path(__file__).parents[2] / "examples"
X = torch.linspace(-1, 2, 12).view(4, 3).cos()
LEAF = X.clone().requires_grad_()
LABELS = torch.tensor([0, 0, 1, 1])
MASK = X > 0
BATCH = X.expand(2, 4, 3)

WRONG_TYPES = [
    (lambda: batch_hard_triplet_loss(X.long(), LABELS), "embeddings must have a floating"),
    (lambda: batch_hard_triplet_loss(X, LABELS.float()), "labels must have an integer"),
    (lambda: batch_hard_triplet_loss(X, [0, 0, 1, 1]), "labels must be a tensor, not list"),
    (lambda: chamfer_loss(X, X.numpy()), "b must be a tensor, not ndarray"),
    (lambda: chamfer_loss(BATCH, BATCH, a_lengths=[1.0, 2.0]), "a_lengths must have an integer"),
    (lambda: nearest_neighbor_loss(X, X.int()), "reference must have a floating"),
    (lambda: masked_bce_loss(X, X, MASK.float()), "mask must have dtype torch.bool"),
    (lambda: masked_bce_loss(X, X * 1j, MASK), "targets must have a real"),
    (lambda: rmse_loss(X, X.long()), "target must have a floating"),
    (lambda: gradient_penalty(nn.Identity(), X.byte(), X), "real must have a floating"),
    (lambda: gradient_penalty(lambda x: (x, x), X, X), "scores must be a tensor, not tuple"),
]
WRONG_VALUES = [
    (lambda: batch_hard_triplet_loss(X, LABELS[:, None]), r"labels has shape \(4, 1\)"),
    (lambda: batch_hard_triplet_loss(BATCH, LABELS[:2]), r"embeddings has shape \(2, 4, 3\)"),
    (lambda: batch_hard_triplet_loss(X, LABELS, distance="l1"), "distance must be one of"),
    (lambda: batch_hard_triplet_loss(X, LABELS, reduction="avg"), "'mean', 'sum', 'none'"),
    (lambda: chamfer_loss(X, X[:, :1]), r"b has shape \(4, 1\)"),
    (lambda: chamfer_loss(BATCH, BATCH[:1]), r"b has shape \(1, 4, 3\)"),
    (lambda: chamfer_loss(BATCH, X), r"b has shape \(4, 3\)"),
    (lambda: chamfer_loss(BATCH, BATCH, a_lengths=[4, 0]), "a has no points in cloud 1"),
    (lambda: chamfer_loss(BATCH, BATCH, b_lengths=[4, 5]), "between 0 and 4.* not 5"),
    (lambda: chamfer_loss(BATCH, BATCH, b_lengths=[4]), "one length for each of 2"),
    (lambda: nearest_neighbor_loss(X, X[:0]), "reference has no points"),
    (lambda: masked_bce_loss(X, X, MASK[:, :1]), r"mask has shape \(4, 1\)"),
    (lambda: masked_bce_loss(X[:, :1], X[:, :1], MASK[:, :1], pos_weight=X[0]), "pos_weight"),
    (lambda: rmse_loss(X[:, :1], X[:, 0]), r"\(4, 1\), target has shape \(4,\)"),
    (lambda: gradient_penalty(nn.Identity(), X, X[:1]), r"fake has shape \(1, 3\)"),
    (lambda: gradient_penalty(torch.mean, X, X), "one row for each sample"),
    (lambda: gradient_penalty(torch.detach, X, X), "do not depend on its inputs"),
    (lambda: r1_penalty(LEAF * 2, X), r"real.requires_grad_\(\)"),
    (lambda: r1_penalty(LEAF * 2, LEAF * 3), "do not depend on its inputs"),
    (lambda: jacobian_penalty(LEAF * 2, LEAF, projections=0), "positive integer or None"),
]


@pytest.mark.parametrize(
    ("error", "call", "message"),
    [(TypeError, *row) for row in WRONG_TYPES] + [(ValueError, *row) for row in WRONG_VALUES],
)
def test_bad_arguments_are_named(error, call, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("module", "function", "arguments", "options", "lengths"),
    [
        (losses.BatchHardTripletLoss, batch_hard_triplet_loss, (X, LABELS), {"margin": 3}, {}),
        (
            losses.BatchHardTripletLoss,
            batch_hard_triplet_loss,
            (X, LABELS),
            {"soft": True, "distance": "cosine", "reduction": "none"},
            {},
        ),
        (
            losses.NearestNeighborLoss,
            nearest_neighbor_loss,
            (BATCH, -BATCH),
            {"squared": True, "reduction": "sum"},
            {"points_lengths": [2, 4], "reference_lengths": [3, 1]},
        ),
        (
            losses.ChamferLoss,
            chamfer_loss,
            (BATCH, -BATCH),
            {"squared": False, "reduction": "none"},
            {"a_lengths": [2, 4], "b_lengths": [3, 1]},
        ),
        (
            losses.MaskedBCELoss,
            masked_bce_loss,
            (X, MASK, MASK),
            {"pos_weight": 2.0, "reduction": "sum"},
            {},
        ),
        (losses.RMSELoss, rmse_loss, (X, -X), {}, {}),
    ],
)
def test_a_module_passes_on_its_options(module, function, arguments, options, lengths):
    assert torch.equal(module()(*arguments), function(*arguments))
    found = module(**options)(*arguments, **lengths)
    assert torch.equal(found, function(*arguments, **options, **lengths))


def every_loss(x):
    return (
        batch_hard_triplet_loss(x, LABELS, margin=3)
        + chamfer_loss(x, -X)
        + masked_bce_loss(x, MASK, MASK)
        + rmse_loss(x, -X)
    )


def test_torch_func_grad():
    assert_near([torch.func.grad(every_loss)(X)], value_and_gradients(every_loss, X)[1:])


def test_inside_a_compiled_function():
    critic = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def loss(x):
        return batch_hard_triplet_loss(x, LABELS, margin=3) + gradient_penalty(critic, X, X)

    compiled = torch.compile(loss, backend="eager")
    assert_near(value_and_gradients(compiled, X), value_and_gradients(loss, X))


def test_in_inference_mode():
    with torch.inference_mode():
        found = every_loss(X.clone())
    assert found == every_loss(X)


def test_the_package_loads_its_losses_on_first_use():
    script = (
        "import sys, stepdoctor; assert 'torch' not in sys.modules; stepdoctor.losses.rmse_loss; "
        "assert not {'scipy', 'torch._dynamo', 'stepdoctor.watcher'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_embedding_example_learns():
    before, after = runpy.run_path(str(EXAMPLES / "train_embedding.py"))["main"]()
    assert before < 0.5
    assert after > 0.9


def test_the_wgan_example_learns():
    before, after = runpy.run_path(str(EXAMPLES / "train_wgan_gp.py"))["main"]()
    assert after < before / 20

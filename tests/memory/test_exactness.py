"""A split step gives the whole batch's gradient and loss, or refuses."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from split_cases import assert_near, gradient, mlp, ragged, rows, whole
from torch import nn
from torch.utils.checkpoint import checkpoint

from stepdoctor import SplitBackward

CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 5.0, 2.0, 0.3])


def tokens(model, x, y, **options):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten(), **options)


def masked(model, x, y, divide=lambda mask: mask.sum()):
    return (model(x).square().sum(-1) * (y >= 0)).sum() / divide(y >= 0)


def decay(model):
    return sum(p.square().sum() for p in model.parameters())


def added_in_place(model, x, y):
    loss = tokens(model, x, y)
    loss += model(x).abs().mean()
    loss /= 4
    return loss


def penalised(model, x, y):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return tokens(model, x, y) + (slope.flatten(1).norm(dim=1) - 1).square().mean()


def weights_inside(model, x, y):
    return (model(x).square().sum(-1) * (y >= 0) / (y >= 0).sum()).sum()


SPLITTING = {
    "mean": lambda m, x, y: m(x).square().mean(),
    "mse": lambda m, x, y: F.mse_loss(m(x), x[..., :5]),
    "ignore_index": tokens,
    "classes in dimension 1": lambda m, x, y: F.cross_entropy(m(x).transpose(1, 2), y),
    "class weights": partial(tokens, weight=CLASS_WEIGHTS),
    "label smoothing": partial(tokens, weight=CLASS_WEIGHTS, label_smoothing=0.1),
    "sum": partial(tokens, reduction="sum"),
    "sum over a constant": lambda m, x, y: tokens(m, x, y, reduction="sum") / 100,
    "sum over rows": lambda m, x, y: tokens(m, x, y, reduction="sum") / len(x),
    "sum times a reciprocal": lambda m, x, y: m(x).square().sum() * (1 / len(x)),
    "scaled for accumulation": lambda m, x, y: tokens(m, x, y) / 4,
    "masked mean": masked,
    "clamped masked mean": partial(masked, divide=lambda mask: mask.sum().clamp(min=1)),
    "masked mean by a number": partial(masked, divide=lambda mask: max(int(mask.sum()), 1)),
    "selected mean": lambda m, x, y: m(x)[y >= 0].abs().mean(),
    "batchmean": lambda m, x, y: F.kl_div(
        m(x).log_softmax(-1), x[..., :5].softmax(-1), reduction="batchmean"
    ),
    "two counts": lambda m, x, y: tokens(m, x, y) + 0.3 * m(x).square().mean(),
    "mean minus sum": lambda m, x, y: 1 - tokens(m, x, y) - 0.01 * m(x).square().sum(),
    "weight decay": lambda m, x, y: tokens(m, x, y) + 0.01 * decay(m),
    "sum and weight decay": lambda m, x, y: tokens(m, x, y, reduction="sum") + decay(m),
    "stacked": lambda m, x, y: torch.stack([tokens(m, x, y), tokens(m, x[:, :2], y[:, :2])]).mean(),
    "in place": added_in_place,
    "shape (1,)": lambda m, x, y: torch.zeros(1) + tokens(m, x, y),
    "loop over rows": lambda m, x, y: sum(m(row).square().mean() for row in x) / len(x),
    "gradient penalty": penalised,
    "checkpointed": lambda m, x, y: tokens(partial(checkpoint, m, use_reentrant=False), x, y),
}


def info_nce(z, _):
    z = F.normalize(z, dim=1)
    return F.cross_entropy(z[:, :2] @ z[:, 2:4].T / 0.2, torch.arange(len(z)))


def triplet(z, labels):
    distances, same = torch.cdist(z, z), labels[:, None] == labels
    positive = same & ~torch.eye(len(z), dtype=torch.bool)
    valid = positive[:, :, None] & ~same[:, None, :]
    hinge = F.relu(distances[:, :, None] - distances[:, None, :] + 0.2)
    return (hinge * valid).sum() / valid.sum().clamp(min=1)


def dice(z, labels):
    p, target = z.softmax(1), F.one_hot(labels, 5)
    return 1 - (2 * (p * target).sum(0) / (p.sum(0) + target.sum(0))).mean()


COUPLED = {
    "InfoNCE": info_nce,
    "triplet": triplet,
    "Dice": dice,
    "RMSE": lambda z, y: F.mse_loss(z[:, 0], y.float()).sqrt(),
    "maximum": lambda z, y: F.cross_entropy(z, y, reduction="none").max(),
    "slight variance term": lambda z, y: (
        F.cross_entropy(z, y) - 0.01 * z.var(0, correction=0).mean()
    ),
}


def assert_exact(model, loss_of, batch, max_rows, **options):
    expected_loss, expected = whole(model, loss_of, *batch)
    backward = SplitBackward(model, max_rows)
    for _ in range(2):
        model.zero_grad()
        loss = backward(partial(loss_of, model), *batch, **options)
        assert not loss.requires_grad
        assert_near(loss, expected_loss)
        assert_near(gradient(model), expected)


@pytest.mark.parametrize("max_rows", [1, 2, 9])
@pytest.mark.parametrize("name", SPLITTING)
def test_equals_the_whole_batch(name, max_rows):
    assert_exact(mlp(), SPLITTING[name], ragged(11), max_rows)


@pytest.mark.parametrize("empty", [slice(0, 8), slice(4, 8), slice(8, 12)])
@pytest.mark.parametrize(
    "name",
    ["ignore_index", "two counts", "masked mean", "clamped masked mean", "masked mean by a number"],
)
def test_a_piece_with_nothing_to_count(name, empty):
    x, y = ragged(12)
    y[empty] = -100
    assert_exact(mlp(), SPLITTING[name], (x, y), 4)


def test_a_batch_with_nothing_to_count_is_nan_as_it_is_whole():
    model, (x, y) = mlp(), ragged(8)
    loss = SplitBackward(model, 3)(partial(tokens, model), x, torch.full_like(y, -100))
    assert loss.isnan()
    assert not gradient(model).any()


@given(st.integers(2, 20), st.integers(1, 20), st.integers(0, 99))
def test_any_cut_of_a_ragged_batch(count, max_rows, seed):
    assert_exact(mlp(), SPLITTING["class weights"], ragged(count, seed), max_rows)


@pytest.mark.parametrize("name", ["ignore_index", "masked mean", "two counts"])
def test_labels_that_turn_ragged_after_the_check(name):
    model, (x, y) = mlp(), ragged()
    backward, loss_fn = SplitBackward(model, 6), partial(SPLITTING[name], model)
    backward(loss_fn, x, y.clamp(min=0))
    model.zero_grad()
    backward(loss_fn, x, y)
    assert_near(gradient(model), whole(mlp(), SPLITTING[name], x, y)[1])


def test_a_term_that_appears_or_wakes_later():
    model, batch, start = mlp(), ragged(), mlp()

    def loss_of(model, x, y, late):
        drift = (model[0].weight - start[0].weight.detach()).square().sum()
        return tokens(model, x, y) + drift + (model(x).abs().sum() / 50 if late else 0)

    backward = SplitBackward(model, 6)
    backward(partial(loss_of, model, late=False), *batch)
    model[0].weight.data += 0.1
    for late in (False, True):
        model.zero_grad()
        expected = whole(model, partial(loss_of, late=late), *batch)[1]
        backward(partial(loss_of, model, late=late), *batch)
        assert_near(gradient(model), expected)


@pytest.mark.parametrize("max_rows", [None, 5])
def test_adds_to_earlier_gradients_in_their_own_tensors(max_rows):
    model, batch = mlp(), ragged()
    tokens(model, *ragged(seed=2)).backward()
    earlier, tensor = gradient(model), model[0].weight.grad
    SplitBackward(model, max_rows)(partial(tokens, model), *batch)
    assert_near(gradient(model), earlier + whole(mlp(), tokens, *batch)[1])
    assert model[0].weight.grad is tensor


def test_a_batch_that_fits_is_bit_identical_to_plain_backward():
    model, batch = mlp(nn.BatchNorm1d(7), nn.Dropout()), ragged()
    torch.manual_seed(3)
    expected_loss, expected = whole(model, tokens, *batch)
    torch.manual_seed(3)
    assert torch.equal(SplitBackward(model)(partial(tokens, model), *batch), expected_loss)
    assert torch.equal(gradient(model), expected)


def test_leaves_outside_the_model_and_a_batch_with_history():
    def run(backward):
        model, (x, y) = mlp(), ragged()
        stem, temperature = nn.Linear(6, 6), torch.tensor(2.0, requires_grad=True)
        temperature.grad = torch.tensor(0.5)
        backward(model)(lambda x, y: tokens(lambda x: model(x) * temperature, x, y), stem(x), y)
        return torch.cat([gradient(model), gradient(stem), temperature.grad[None]])

    expected = run(lambda model: lambda loss_fn, *batch: loss_fn(*batch).backward())
    assert_near(run(lambda model: SplitBackward(model, 5)), expected)
    assert_near(run(SplitBackward), expected)


def test_sparse_gradients_tied_and_frozen_weights():
    def build():
        model = nn.Sequential(
            nn.Embedding(5, 6, sparse=True), mlp(), nn.Linear(5, 5), nn.Linear(5, 5)
        )
        model[3].weight = model[2].weight
        model[1][0].requires_grad_(False)
        return model

    model, (_, y) = build(), ragged()
    expected = whole(model, tokens, y.clamp(min=0), y)[1]
    backward = SplitBackward(model, 5)
    for _ in range(2):
        backward(partial(tokens, model), y.clamp(min=0), y)
    assert_near(gradient(model), 2 * expected)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_iterates_once(norm):
    split, plain = (mlp() for _ in range(2))
    for model in (split, plain):
        torch.manual_seed(0)
        norm(model[0])
    tokens(plain, *ragged()).backward()
    SplitBackward(split, 5)(partial(tokens, split), *ragged())
    assert_near(gradient(split), gradient(plain))
    torch.testing.assert_close(split.state_dict(), plain.state_dict())


@pytest.mark.parametrize("max_rows", [1, 2, 4, 12])
@pytest.mark.parametrize("name", COUPLED)
def test_refuses_a_loss_that_couples_rows(name, max_rows):
    model, (x, y) = mlp(nn.Dropout(0.3)), rows()
    backward = SplitBackward(model, max_rows)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"does not split by rows.*count=.*encode="):
            backward(lambda x, y: COUPLED[name](model(x), y), x, y)
        assert all(p.grad is None for p in model.parameters())


def test_count_mends_what_the_graph_does_not_show():
    model, (x, y) = mlp(), ragged()
    y[:5] = -100
    with pytest.raises(ValueError, match="count="):
        SplitBackward(model, 5)(partial(weights_inside, model), x, y)
    with pytest.raises(ValueError, match="does not split by the count= given"):
        SplitBackward(model, 5)(partial(weights_inside, model), x, y, count=lambda x, y: len(x))
    assert_exact(model, weights_inside, (x, y), 5, count=lambda x, y: (y >= 0).sum())


def test_the_check_sees_both_ends_of_a_sorted_batch():
    model, (x, y) = mlp(), ragged(16)
    y = y.clamp(min=0)
    y[8:, 2:] = -100
    with pytest.raises(ValueError, match="count="):
        SplitBackward(model, 8)(partial(weights_inside, model), x, y)


def test_equal_losses_do_not_hide_a_wrong_gradient():
    model = mlp()
    nn.init.zeros_(model[-1].weight), nn.init.zeros_(model[-1].bias)

    def loss_fn(x, y):
        return (tokens(model, x, y, reduction="none") / (y >= 0).sum()).sum()

    with pytest.raises(ValueError, match="its gradient"):
        SplitBackward(model, 8)(loss_fn, *ragged())


@pytest.mark.parametrize("max_rows", [None, 1, 5])
@pytest.mark.parametrize("name", COUPLED)
def test_encode_is_exact_for_coupled_rows(name, max_rows):
    model, batch = mlp(), rows()
    expected_loss, expected = whole(model, lambda m, x, y: COUPLED[name](m(x), y), *batch)
    assert_near(SplitBackward(model, max_rows)(COUPLED[name], *batch, encode=model), expected_loss)
    assert_near(gradient(model), expected)


def test_encode_uses_the_same_masks_and_updates_buffers_once():
    model, (x, y) = mlp(nn.BatchNorm1d(16), nn.Dropout()), rows(12)
    twin = copy.deepcopy(model)
    torch.manual_seed(5)
    info_nce(torch.cat([twin(piece) for piece in x.split(4)]), y).backward()
    after = torch.get_rng_state()
    torch.manual_seed(5)
    SplitBackward(model, 4)(info_nce, x, y, encode=model)
    assert_near(gradient(model), gradient(twin))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert torch.equal(torch.get_rng_state(), after)


def test_encode_with_two_towers_and_a_learnt_temperature():
    def run(backward):
        model, (x, _) = nn.ModuleList([mlp(), mlp(nn.ReLU())]), rows()
        scale = torch.tensor(3.0, requires_grad=True)

        def loss_fn(pair):
            scores = scale * pair[0] @ pair[1].T
            return F.cross_entropy(scores, torch.arange(len(scores))), scores

        def encode(inputs):
            return model[0](inputs["a"]), model[1](inputs["b"])

        _, scores = backward(model)(loss_fn, {"a": x, "b": x.flip(1)}, encode=encode)
        return torch.cat([gradient(model), scale.grad[None], scores.flatten()])

    assert_near(run(lambda model: SplitBackward(model, 4)), run(SplitBackward))


def test_refuses_an_encoder_that_mixes_rows_or_does_not_repeat():
    model, generator = mlp(), torch.Generator().manual_seed(0)
    encoders = {
        "mixes rows": lambda x: model(x - x.mean(0)),
        "other outputs": lambda x: model(x + torch.randn(x.shape, generator=generator)),
        "one row for each": lambda x: model(x).T,
    }
    for message, encode in encoders.items():
        with pytest.raises(ValueError, match=message):
            SplitBackward(model, 8)(info_nce, *rows(), encode=encode)


@pytest.mark.parametrize(
    "noise",
    [
        lambda h: F.dropout(h, 0.5, training=True),
        lambda h: F.dropout1d(h, 0.5),
        lambda h: F.alpha_dropout(h, 0.5, training=True),
        lambda h: torch.native_dropout(h, 0.5, True)[0],
        lambda h: F.scaled_dot_product_attention(h, h, h, dropout_p=0.5),
        lambda h: h + torch.randn_like(h),
        lambda h: h + torch.distributions.Normal(h, 1).rsample(),
        lambda h: h * torch.randint(1, 9, (len(h), 1, 1)),
        lambda h: h * torch.empty_like(h).uniform_(1, 2),
        lambda h: F.gumbel_softmax(h),
    ],
)
def test_noise_is_no_reason_to_refuse_or_to_doubt(noise, caplog):
    model = mlp()
    SplitBackward(model, 6)(partial(tokens, lambda x: noise(model(x))), *ragged())
    assert gradient(model).isfinite().all()
    assert not caplog.records


@pytest.mark.parametrize(
    "sample",
    [
        lambda h: h + 0.1 * h[torch.randperm(len(h))],
        lambda h: h * torch.tensor([random.random() for _ in h])[:, None, None],
    ],
)
def test_sampling_that_cannot_be_stilled_is_disclosed(sample, caplog):
    model = mlp()
    SplitBackward(model, 6)(partial(tokens, lambda x: sample(model(x))), *ragged())
    assert ["could not check" in record.message for record in caplog.records] == [True]


def test_dropout_is_equal_in_expectation():
    model, (x, _) = nn.Sequential(nn.Dropout(0.5), nn.Linear(6, 1)), rows(64)
    backward = SplitBackward(model, 32)
    for _ in range(100):
        backward(lambda x: model(x).mean() / 100, x + 3)
    assert_near(model[1].weight.grad[0], (x + 3).mean(0), 0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("encode", [False, True])
def test_autocast_and_loss_scaling(dtype, encode):
    model, (x, y) = mlp(), ragged()
    twin, scaler = copy.deepcopy(model), torch.amp.GradScaler("cpu", init_scale=1024)
    backward = SplitBackward(model, 6, scaler=scaler)
    with torch.autocast("cpu", dtype):
        expected = tokens(twin, x, y)
        if encode:
            loss = backward(partial(tokens, lambda z: z), x, y, encode=model)
        else:
            loss = backward(partial(tokens, model), x, y)
    expected.backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert_near(loss, expected.detach(), torch.finfo(dtype).eps)
    assert_near(gradient(model), gradient(twin), torch.finfo(dtype).eps)


def test_an_overflow_reaches_the_scaler():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**40)
    optimizer = torch.optim.SGD(model.parameters())
    with torch.autocast("cpu", torch.float16):
        SplitBackward(model, 6, scaler=scaler)(partial(tokens, model), *ragged())
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**39
    torch.testing.assert_close(model.state_dict(), mlp().state_dict())


def test_a_model_at_its_optimum_is_not_refused_for_rounding():
    model, (x, _) = mlp(width=300), rows(64)
    target = model.double()(x.double()).detach().float()
    model.float()
    assert SplitBackward(model, 20)(lambda x, y: F.mse_loss(model(x), y), x, target) < 1e-10


@pytest.mark.parametrize("compiled", ["model", "loss"])
def test_compiled_code(compiled):
    model, batch = mlp(), ragged(12)
    compile = partial(torch.compile, backend="aot_eager")
    loss_fn = (
        compile(partial(tokens, model)) if compiled == "loss" else partial(tokens, compile(model))
    )
    SplitBackward(model, 4)(loss_fn, *batch)
    assert_near(gradient(model), whole(mlp(), tokens, *batch)[1])

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loss_definitions import assert_near
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from stepdoctor.losses import gradient_penalty, jacobian_penalty, r1_penalty


def mlp(activation=nn.ReLU, outputs=1, width=16):
    hidden = [nn.Linear(6, width), activation(), nn.Linear(width, width), activation()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def patches(*middle):
    return nn.Sequential(nn.Conv2d(2, 4, 3), *middle, nn.Conv2d(4, 1, 2))


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.embed, self.attend, self.score = nn.Linear(4, 8), attend, nn.Linear(8, 1)

    def forward(self, x):
        return self.score(self.attend(self.embed(x))).mean((1, 2))


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0][:, -1]


def attend(x, key_heads=2, **options):
    return F.scaled_dot_product_attention(x, x[:, :key_heads], x[:, :key_heads], **options)


def attention(**options):
    return lambda: Attention(partial(attend, **options)), (2, 5, 4)


def transformer():
    layers = [nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True) for _ in range(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(40, 1))


CRITICS = {
    "relu": (mlp, (6,)),
    "relu in place": (partial(mlp, partial(nn.ReLU, inplace=True)), (6,)),
    "tanh": (partial(mlp, nn.Tanh), (6,)),
    "relu6": (partial(mlp, nn.ReLU6), (6,)),
    "scalar samples": (lambda: nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 1)), ()),
    "pooled": (lambda: patches(nn.LeakyReLU(), nn.MaxPool2d(2), nn.AvgPool2d(1)), (2, 8, 8)),
    "normalised": (lambda: patches(nn.ReLU(), nn.GroupNorm(2, 4), nn.ReLU()), (2, 6, 6)),
    "volume": (lambda: nn.Sequential(nn.Conv3d(1, 2, 2), nn.ReLU(), nn.MaxPool3d(2)), (1, 3, 3, 3)),
    "lstm": (lambda: Recurrent(3, 4, batch_first=True), (5, 3)),
    "transformer": (transformer, (5, 8)),
    "attention": attention(),
    "causal attention": attention(is_causal=True, scale=0.7),
    "masked attention": attention(attn_mask=torch.arange(5).expand(5, 5) < 3),
    "grouped attention": attention(key_heads=1, enable_gqa=True),
    "checkpointed attention": (
        lambda: Attention(lambda x: checkpoint(attend, x, use_reentrant=False)),
        (2, 5, 4),
    ),
}


def slopes(critic, x):
    x = x.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    return gradient.reshape(len(x), -1).norm(dim=1)


def interpolates(real, fake, generator=None):
    share = torch.rand(len(real), *[1] * (real.ndim - 1), generator=generator)
    return share * real + (1 - share) * fake


def squared_jacobians(critic, x):
    rows = [torch.autograd.functional.jacobian(critic, row[None], create_graph=True) for row in x]
    return torch.stack([row.square().sum() for row in rows])


def on_inputs(penalty, **options):
    def run(critic, x):
        x = x.clone().requires_grad_()
        return penalty(critic(x), x, **options)

    return run


# Each penalty beside its definition, as functions of a critic and a batch.
PENALTIES = {
    "wgan": (
        lambda critic, x: gradient_penalty(critic, x, x.flip(0)),
        lambda critic, x: (slopes(critic, interpolates(x, x.flip(0))) - 1).square().mean(),
    ),
    "r1": (on_inputs(r1_penalty), lambda critic, x: slopes(critic, x).square().mean()),
    "jacobian": (
        on_inputs(jacobian_penalty, projections=None),
        lambda critic, x: squared_jacobians(critic, x).mean(),
    ),
}
EACH_PENALTY = pytest.mark.parametrize("penalty", [p for p, _ in PENALTIES.values()], ids=PENALTIES)


def results(penalty, critic, x):
    """The value, and the critic's whole gradient in one line."""
    torch.manual_seed(1)
    value = penalty(critic, x)
    gradients = torch.autograd.grad(value, list(critic.parameters()), materialize_grads=True)
    return value, torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("name", CRITICS)
@pytest.mark.parametrize("kind", PENALTIES)
def test_agrees_with_the_definition(kind, name):
    (make, shape), (penalty, definition) = CRITICS[name], PENALTIES[kind]
    critic, x = make(), torch.randn(3, *shape)
    with sdpa_kernel(SDPBackend.MATH):
        expected = results(definition, copy.deepcopy(critic).double(), x.double())
    assert_near(results(penalty, critic, x), expected)


def test_fused_attention_defeats_the_hand_written_form():
    with pytest.raises(RuntimeError, match="not implemented"):
        results(PENALTIES["r1"][1], transformer(), torch.randn(3, 5, 8))


@EACH_PENALTY
def test_leaves_grad_alone_and_then_reaches_every_weight(penalty):
    critic = mlp()
    value = penalty(critic, torch.randn(4, 6))
    assert all(weight.grad is None for weight in critic.parameters())
    value.backward()
    assert all(weight.grad is not None for weight in critic.parameters())


@pytest.mark.parametrize("penalty", [r1_penalty, jacobian_penalty])
def test_shares_its_forward_pass_with_the_main_loss(penalty):
    critic, x = transformer(), torch.randn(3, 5, 8, requires_grad=True)

    def ours(critic, x):
        scores = critic(x)
        total = F.softplus(scores).mean() + penalty(scores, x)
        assert x.grad is None
        return total

    with sdpa_kernel(SDPBackend.MATH):
        expected = results(
            lambda critic, x: F.softplus(critic(x)).mean() + slopes(critic, x).square().mean(),
            critic,
            x,
        )
    assert_near(results(ours, critic, x), expected)


def test_pruning_saves_a_quarter_of_the_arithmetic():
    def flops(penalty):
        with FlopCounterMode(display=False) as counter:
            penalty(critic, torch.randn(8, 6)).backward()
        return counter.get_total_flops()

    layers = mlp(width=64)

    def critic(x):  # The counter's module hooks do not support autograd.grad.
        for layer in layers:
            x = layer.forward(x)
        return x

    ours, usual = map(flops, PENALTIES["wgan"])
    assert ours < 0.75 * usual


def test_the_generator_gets_no_gradient():
    fake = torch.randn(4, 6, requires_grad=True)
    gradient_penalty(mlp(nn.Tanh), torch.randn(4, 6), fake * 2).backward()
    assert fake.grad is None


def test_sides_targets_and_reductions():
    slope = torch.tensor([[0.5], [3.0]])
    penalty = partial(gradient_penalty, lambda x: slope * x, torch.ones(2, 1), torch.zeros(2, 1))
    assert penalty(reduction="none").tolist() == [0.25, 4]
    assert penalty(one_sided=True, reduction="none").tolist() == [0, 4]
    assert penalty(target=0, reduction="sum") == 9.25
    with torch.no_grad():
        assert penalty() == 2.125


def test_conditions_reach_the_critic():
    x, two = torch.ones(3, 1), torch.full((3, 1), 2.0)
    assert gradient_penalty(torch.mul, x, x, condition=two) == 1
    assert gradient_penalty(lambda x, a, b: x * a * b, x, x, condition=(two, 2)) == 9


def test_a_sparse_embedding_keeps_a_sparse_gradient():
    table, critic, x = nn.Embedding(5, 6, sparse=True), mlp(nn.Tanh), torch.randn(3, 6)
    gradient_penalty(lambda x, y: critic(x + table(y)), x, -x, condition=torch.arange(3)).backward()
    assert table.weight.grad.is_sparse


def test_a_generator_leaves_the_global_stream_alone():
    critic, x = mlp(nn.Tanh, 4), torch.randn(5, 6, requires_grad=True)
    state = torch.get_rng_state()
    for penalty in (
        partial(gradient_penalty, critic, x, -x),
        partial(jacobian_penalty, critic(x), x),
    ):
        values = [penalty(generator=torch.Generator().manual_seed(seed)) for seed in (1, 1, 2)]
        assert values[0] == values[1] != values[2]
    assert torch.equal(torch.get_rng_state(), state)


@EACH_PENALTY
def test_a_dead_critic_has_finite_gradients(penalty):
    critic = mlp()
    nn.init.constant_(critic[0].bias, -100)
    assert results(penalty, critic, torch.randn(4, 6))[1].isfinite().all()


@pytest.mark.parametrize("projections", [1, 3])
def test_the_jacobian_estimate_is_unbiased(projections):
    model, x = mlp(nn.Tanh, outputs=5), torch.randn(1, 6)
    estimate = on_inputs(jacobian_penalty, projections=projections, reduction="none")
    draws = estimate(model, x.expand(4000, 6)).detach()
    assert 0 < abs(draws.mean() - squared_jacobians(model, x)) < 4 * draws.std() / 4000**0.5


@EACH_PENALTY
def test_gradcheck(penalty):
    x = torch.randn(3, 2, dtype=torch.float64)

    def of_weights(first, bias, last):
        torch.manual_seed(0)
        return penalty(lambda x: F.leaky_relu(x @ first + bias).tanh() @ last, x)

    weights = [x.new_empty(shape).normal_().requires_grad_() for shape in ((2, 4), (4,), (4, 2))]
    assert torch.autograd.gradcheck(of_weights, weights)


@EACH_PENALTY
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["tanh", "attention"])
def test_autocast(penalty, dtype, name):
    make, shape = CRITICS[name]
    critic, x = make(), torch.randn(8, *shape)
    found = results(torch.autocast("cpu", dtype)(penalty), critic, x)
    assert found[0].dtype == torch.float32
    assert_near(found, results(penalty, critic, x), tolerance=8 * torch.finfo(dtype).eps)


def test_autocast_spares_a_critic_that_turned_it_off():
    critic, x = mlp(nn.Tanh), torch.randn(8, 6)
    penalty = on_inputs(r1_penalty)
    with torch.autocast("cpu"):
        found = penalty(torch.autocast("cpu", enabled=False)(critic.forward), x)
    assert found == penalty(critic, x)


def test_a_scaler_rescues_slopes_that_underflow_float16():
    critic, x = mlp(nn.Tanh), torch.randn(8, 6)
    critic[0].weight.data *= 2e-3
    critic[2].weight.data *= 2e-3
    expected = on_inputs(r1_penalty)(critic, x)
    with torch.autocast("cpu", torch.float16):
        bare = on_inputs(r1_penalty)(critic, x)
        scaled = on_inputs(r1_penalty, scaler=torch.amp.GradScaler("cpu"))(critic, x)
    assert abs(scaled / expected - 1) < 2e-3 < abs(bare / expected - 1)


@pytest.mark.parametrize("told", [False, True])
def test_a_step_under_a_scaler_has_the_right_gradient(told):
    critic, x, scaler = mlp(nn.Tanh), torch.randn(32, 6), torch.amp.GradScaler("cpu")
    expected = results(PENALTIES["wgan"][1], critic, x)
    torch.manual_seed(1)
    with torch.autocast("cpu", torch.float16):
        value = gradient_penalty(critic, x, x.flip(0), scaler=scaler if told else None)
    scaler.scale(value).backward()
    scaler.unscale_(torch.optim.SGD(critic.parameters()))
    gradient = torch.cat([weight.grad.flatten() for weight in critic.parameters()])
    assert_near([value, gradient], expected, tolerance=5e-3)


def test_a_compiled_critic():
    critic, x = mlp(), torch.randn(4, 6)
    compiled = torch.compile(critic, backend="aot_eager")
    penalty = PENALTIES["wgan"][0]
    assert_near(results(penalty, compiled, x), results(penalty, critic, x))
    with pytest.raises(RuntimeError, match="force_eager"):
        on_inputs(r1_penalty)(compiled, x)
    with torch.compiler.set_stance("force_eager"):
        assert on_inputs(r1_penalty)(compiled, x) == on_inputs(r1_penalty)(critic, x)


@EACH_PENALTY
def test_distributed_data_parallel_gets_every_gradient(penalty):
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        critic = nn.parallel.DistributedDataParallel(mlp())
        for _ in range(3):  # A missing gradient raises in the next forward pass.
            penalty(critic, torch.randn(4, 6)).backward()
        assert critic.module[0].weight.grad.any()
    finally:
        torch.distributed.destroy_process_group()

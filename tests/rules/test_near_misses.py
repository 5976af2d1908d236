"""Correct code that is one edit away from a fault: the first raises no alarm, the second does."""

import pytest
from watching import assert_quiet, run_watched

CRITIC = """\
critic = nn.Linear(8, 1)
critics = torch.optim.Adam(critic.parameters())
def update_critic():
    critics.zero_grad()
    critic(x).square().mean().backward()
    critics.step()
"""

FINDER = """\
optimizer = torch.optim.SGD(model.parameters())
saved = copy.deepcopy(model.state_dict())
for rate in torch.logspace(-4, 8, 70).tolist():
    optimizer.param_groups[0]["lr"] = rate
    update(F.mse_loss(model(x), x[:, :4]))
model.load_state_dict(saved)
optimizer.param_groups[0]["lr"] = 0.01
---
"""

# name -> (rule, script, text in it, the text that makes it a fault).
# A script is the body of a loop; what comes before a line of dashes runs once.
CASES = {
    "an actor's graphs, kept for an episode": (
        "graph-kept-alive",
        CRITIC
        + """
terms = []
---
update_critic()
terms.append(F.cross_entropy(model(x), y))
if step % 25 == 24:
    update(torch.stack(terms).sum())
    terms = []
""",
        "terms.append(F.cross_entropy(model(x), y))\nif step % 25 == 24:",
        "terms.append(critic(x).sum())\nif False:",
    ),
    "an actor's losses, summed for an episode": (
        "graph-kept-alive",
        CRITIC
        + """
total = 0
---
update_critic()
total = total + model(x).square().mean()
if step == 39:
    update(total)
""",
        "model(x).square().mean()\nif step == 39:",
        "critic(x).square().mean()\nif False:",
    ),
    "a Function that computes in NumPy": (
        "detached-term",
        """
def penalty(scores):
    return torch.tensor((scores.detach().numpy() ** 2).mean())

class Penalty(torch.autograd.Function):
    @staticmethod
    def forward(context, scores):
        context.save_for_backward(scores)
        return penalty(scores)

    @staticmethod
    def backward(context, gradient):
        return gradient * 2 * context.saved_tensors[0] / 128
---
update(F.cross_entropy(model(x), y) + Penalty.apply(model(x)))
""",
        "Penalty.apply",
        "penalty",
    ),
    "a term that does its backward in a hook": (
        "detached-term",
        """
inner = model(x).square().mean()
term = inner.detach().requires_grad_()
term.register_hook(lambda gradient: inner.backward(gradient))
update(F.cross_entropy(model(x), y) + term)
""",
        "term.register_hook",
        "# ",
    ),
    "a gradient cache that is replayed in a hook": (
        "graph-cut",
        """
optimizer.zero_grad()
with torch.no_grad():
    pooled = model(x.view(8, 4, 8)).mean(1)
scores = pooled.requires_grad_() @ pooled.T
inner = -(scores.diagonal() - scores.logsumexp(1)).mean()
inner.backward()
loss = inner.detach().requires_grad_()

@torch.enable_grad()
def replay(gradient):
    model(x.view(8, 4, 8)).mean(1).backward(pooled.grad * gradient)

loss.register_hook(replay)
loss.backward()
optimizer.step()
""",
        "loss.register_hook",
        "# ",
    ),
    "a term on the second half of a split graph": (
        "detached-term",
        """
optimizer.zero_grad()
hidden = model[0](x)
handed = hidden.detach().requires_grad_()
(F.cross_entropy(model[2](handed), y) + handed.square().mean()).backward()
hidden.backward(handed.grad)
optimizer.step()
""",
        "+ handed.square()",
        "+ hidden.detach().square()",
    ),
    "a baseline under no_grad": (
        "detached-term",
        """
with torch.no_grad():
    other = F.cross_entropy(model(x + 1), y)
update(F.cross_entropy(model(x), y) - other)
""",
        "- other",
        "+ other",
    ),
    "a backward pass in two stages": (
        "stray-backward",
        """
optimizer.zero_grad()
hidden = model[0](x)
handed = hidden.detach().requires_grad_()
(model[2](handed).tanh() * x[:, :4]).mean().backward()
(hidden * handed.grad).sum().backward()
optimizer.step()
""",
        "(hidden * handed.grad).sum()",
        "(F.cross_entropy(model(x), y) + handed.grad.norm())",
    ),
    "two optimizers in short phases": (
        "missing-zero-grad",
        """
first, second = (torch.optim.Adam(layer.parameters()) for layer in model[::2])
---
for optimizer in (first, first, second, second, second):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
""",
        "optimizer.zero_grad()",
        "",
    ),
    "a target network that is not detached": (
        "missing-zero-grad",
        """
target = copy.deepcopy(model)
---
update(F.mse_loss(model(x), 0.9 * target(x + 1)))
for mine, theirs in zip(target.parameters(), model.parameters()):
    mine.data -= 0.01 * (mine.data - theirs.data)
""",
        "(mine.data - theirs.data)",
        "mine.grad",
    ),
    "a fixed random target": (
        "graph-cut",
        """
fixed = nn.Linear(8, 4)
optimizer.add_param_group({"params": fixed.parameters()})
---
update(F.mse_loss(model(x), fixed(x).detach()))
""",
        "model(x), fixed(x).detach()",
        "model(x) + fixed(x).detach(), x[:, :4]",
    ),
    "a probe that is updated by hand": (
        "misdirected-term",
        """
probe = nn.Linear(4, 4)
---
probe.zero_grad()
update(F.cross_entropy(model(x), y) + F.cross_entropy(probe(model(x).detach()), y))
for parameter in probe.parameters():
    parameter.data -= 0.1 * parameter.grad
""",
        "parameter.data -= 0.1 * parameter.grad",
        "pass",
    ),
    "a ranking loss": (
        "loss-broadcast",
        """
better, worse = model(x)[:, :1], model(x + 1)[:, 0]
update(F.softplus(worse - better).mean())
""",
        "F.softplus",
        "torch.square",
    ),
    "a ranking loss, and not a policy's ratio": (
        "loss-broadcast",
        """
better, worse = model(x)[:, :1], model(x + 1)[:, 0]
update((worse - better).exp().mean())
""",
        "(worse -",
        "(worse.detach() -",
    ),
    "an energy distance": (
        "loss-broadcast",
        """
drawn = model(x)[:, :1]
across = (drawn - x[:, 0]).abs().mean()
update(2 * across - torch.cdist(drawn, drawn).mean())
""",
        "torch.cdist(drawn, drawn)",
        "drawn",
    ),
    "a broadcast sum that is only averaged": (
        "loss-broadcast",
        """
squares = model(x).square()
update((squares[:, :1] + squares.sum(1)).mean())
""",
        ".mean()",
        ".sum()",
    ),
    "a grid of points": (
        "loss-broadcast",
        """
times, places = torch.linspace(0, 1, 32).view(-1, 1), torch.linspace(0, 1, 32)
---
update((model[2].bias[0] * (times - places).cos() - 1).square().mean())
""",
        "(times -",
        "(model(x)[:, :1] -",
    ),
    "quantiles against quantiles": (
        "loss-broadcast",
        """
gaps = F.huber_loss(model(x)[:, :, None], x[:, None, :4], reduction="none")
update((gaps * torch.linspace(0, 1, 4)).sum(1).mean())
""",
        "(gaps * torch.linspace(0, 1, 4)).sum(1)",
        "gaps",
    ),
    "nll_loss beside a logsumexp": (
        "wrong-loss-input",
        """
scores = model(x)
update(F.nll_loss(scores, y) + scores.logsumexp(1).mean())
""",
        "logsumexp(1)",
        "square()",
    ),
    "a flow that is still finding its scale": (
        "unbounded-loss",
        """
log_scale = nn.Parameter(torch.zeros(100))
optimizer = torch.optim.Adam([log_scale], lr=0.05)
---
code = 0.001 * torch.randn(32, 100) * log_scale.exp()
update((code.square() / 2 - log_scale).sum(1).mean())
""",
        "log_scale.exp()",
        "log_scale",
    ),
    "an input that is a Parameter": (
        "unbounded-loss",
        """
image = nn.Parameter(torch.randn(4, 8))
optimizer = torch.optim.Adam([image], lr=2)
---
update(-20 * model(image)[:, 0].mean())
""",
        "[image], lr=2",
        "model.parameters(), lr=0.05",
    ),
    "a range test, and then training": (
        "learning-rate-zero",
        """
for power in range(-24, 0):
    optimizer.param_groups[0]["lr"] = 1.5**power
    update(F.cross_entropy(model(x), y))
optimizer.param_groups[0]["lr"] = 1e-5
---
update(F.cross_entropy(model(x), y))
""",
        "1.5**power",
        "0.5",
    ),
    "a range test alone": (
        "divergence",
        """
model = nn.Linear(8, 4).double()
optimizer = torch.optim.SGD(model.parameters())
---
optimizer.param_groups[0]["lr"] = 0.1 * 1.2**step
update(F.mse_loss(model(x.double()), x[:, :4].double()))
""",
        "0.1 * 1.2**step",
        "10.0",
    ),
    "a layer frozen by a rate of zero": (
        "learning-rate-zero",
        """
frozen = torch.optim.SGD(model[0].parameters(), lr=0)
optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1)
---
frozen.zero_grad()
update(F.cross_entropy(model(x), y))
frozen.step()
""",
        "lr=0.1",
        "lr=0",
    ),
    "an optimizer whose turn has not come": (
        "missing-step",
        """
late = torch.optim.Adam(model[0].parameters())
optimizer = torch.optim.Adam(model[2].parameters())
---
late.zero_grad()
update(F.cross_entropy(model(x), y))
if step > 1000:
    late.step()
""",
        "late.step()",
        "pass",
    ),
    "saliency maps beside an idle optimizer": (
        "missing-step",
        """
model.zero_grad()
row = x[step % 32].clone().requires_grad_()
model(row).max().backward()
saliency = row.grad.abs()
""",
        "row.grad",
        "row.detach()",
    ),
    "clipping for a network that starts late": (
        "ineffective-clipping",
        """
late = nn.Linear(4, 4)
optimizer.add_param_group({"params": late.parameters()})
---
optimizer.zero_grad()
F.cross_entropy(late(model(x)) if step > 20 else model(x), y).backward()
nn.utils.clip_grad_norm_(late.parameters(), 1.0)
optimizer.step()
""",
        "F.cross_entropy(late(model(x)) if step > 20 else model(x), y).backward()\n"
        "nn.utils.clip_grad_norm_(late.parameters(), 1.0)",
        "nn.utils.clip_grad_norm_(late.parameters(), 1.0)\n"
        "F.cross_entropy(late(model(x)), y).backward()",
    ),
    "a worker that is built for each step": (
        "layer-made-in-forward",
        """
worker = nn.Linear(16, 4)
worker.weight.data, worker.bias.data = model[2].weight.data, model[2].bias.data
optimizer.zero_grad()
F.cross_entropy(worker(model[0](x)), y).backward()
model[2].weight.grad = worker.weight.grad; model[2].bias.grad = worker.bias.grad
optimizer.step()
""",
        "model[2].weight.grad =",
        "# ",
    ),
    "random networks that train an input": (
        "layer-made-in-forward",
        """
made = torch.randn(32, 8, requires_grad=True)
optimizer = torch.optim.SGD([made, *[]], lr=0.1)
---
features = nn.Linear(8, 16)
update((features(made).mean(0) - model[0](x).mean(0)).square().sum())
""",
        "*[]",
        "*model.parameters()",
    ),
    "a hidden layer whose parameters are replaced": (
        "unregistered-layer",
        """
model.hidden = [layer := nn.Linear(4, 4, bias=False)]
---
update(F.cross_entropy(layer(model(x)), y))
layer._parameters["weight"] = (layer.weight - 0.1 * layer.weight.grad).detach().requires_grad_()
""",
        "layer._parameters",
        "# ",
    ),
    "priorities for the batch that was trained on": (
        "evaluated-in-train-mode",
        """
model.insert(2, nn.Dropout(0.1))
---
rows = x[torch.randint(32, (8,))]
update(F.mse_loss(model(rows), rows[:, :4]))
with torch.no_grad():
    errors = (model(rows) - rows[:, :4]).abs()
""",
        "(model(rows) - rows[:, :4])",
        "(model(x) - x[:, :4])",
    ),
    "a sampler's step in training mode": (
        "evaluated-in-train-mode",
        """
model.insert(2, nn.Dropout(0.1))
---
update(F.cross_entropy(model(x), y))
with torch.no_grad():
    drawn = (x[:, :4] - 0.1 * model(x)).tanh()
""",
        "tanh()",
        "square().mean()",
    ),
    "Monte Carlo dropout on a repeated batch": (
        "evaluated-in-train-mode",
        """
model.insert(2, nn.Dropout(0.1))
---
update(F.cross_entropy(model(x), y))
with torch.no_grad():
    right = model(x.repeat(8, 1, 1)).mean(0).argmax(1) == y
""",
        "model(x.repeat(8, 1, 1)).mean(0)",
        "model(x)",
    ),
    "Monte Carlo dropout by default arguments": (
        "dropout-ignores-eval",
        """
class Net(nn.Sequential):
    def forward(self, x):
        return super().forward(F.dropout(x))
net = Net(*model).eval()
spread = torch.stack([net(x) for _ in range(8)])
---
update(F.cross_entropy(model(x), y))
""",
        "range(8)",
        "range(2)",
    ),
    "dropout that a flag keeps on": (
        "dropout-ignores-eval",
        """
class Net(nn.Sequential):
    def forward(self, x, sample=True):
        return super().forward(F.dropout(x, 0.5, self.training or sample))
Net(*model).eval()(x)
---
update(F.cross_entropy(model(x), y))
""",
        ", self.training or sample",
        "",
    ),
    "test-time adaptation in eval mode": (
        "trained-in-eval-mode",
        """
model.insert(2, nn.Dropout(0.1))
update(F.cross_entropy(model(x), y))
model.eval()
optimizer = torch.optim.SGD(model.parameters())
---
with torch.no_grad():
    model(x)
update(model(x + 1).softmax(1).amin(1).mean())
""",
        "optimizer = ",
        "# ",
    ),
    "a policy whose dropout is switched off": (
        "trained-in-eval-mode",
        """
model.insert(2, nn.Dropout(0.1))
def prepare():
    model.eval()
prepare()
---
with torch.no_grad():
    old = model(x).log_softmax(1)
update(((model(x).log_softmax(1) - old).exp() * x[:, :4]).mean())
""",
        " - old",
        "",
    ),
    "a range test that overflows, and restores the model": (
        "divergence",
        FINDER + "update(F.mse_loss(model(x), x[:, :4]))",
        "model.load_state_dict(saved)",
        "",
    ),
    "training after a range test that overflowed": (
        "non-finite",
        FINDER + "update((model(x).square() + 1).log().mean())",
        "+ 1",
        "+ 20 - step",
    ),
    "a range test on a copy of the model": (
        "divergence",
        """
trial = copy.deepcopy(model)
finder = torch.optim.SGD(trial.parameters())
for power in range(70):
    finder.param_groups[0]["lr"] = 1e-4 * 1.5**power
    finder.zero_grad()
    F.mse_loss(trial(x), x[:, :4]).backward()
    finder.step()
optimizer = torch.optim.Adam(model.parameters())
---
update(F.cross_entropy(model(x), y))
""",
        "1e-4 * 1.5**power",
        "10.0",
    ),
    "a penalty whose coefficient grows": (
        "divergence",
        """
update(F.cross_entropy(model(x), y) + 1.6**step * (model(x) - x[:, 4:].flip(0)).square().mean())
""",
        "1.6**step * (model(x)",
        "(1.6**step * model(x)",
    ),
    **{
        f"the only batch of a loader with {options}": (
            "repeated-batches",
            f"""
loader = DataLoader(TensorDataset(x, y), {options})
---
inputs, labels = next(iter(loader))
update(F.cross_entropy(model(inputs), labels))
""",
            options.partition(",")[0],
            "batch_size=16",
        )
        for options in (
            "batch_size=32",
            "batch_size=50",
            "batch_size=30, drop_last=True",
            "batch_size=32, num_workers=1, persistent_workers=True",
        )
    },
    **{
        f"FreeLB and a clean pass, with {ascent}": (
            "stray-backward",
            f"""
optimizer.zero_grad()
delta = torch.zeros_like(x, requires_grad=True)
for _ in range(3):
    (F.cross_entropy(model(x + delta), y) / 3).backward()
    {ascent}
F.cross_entropy(model(x), y).backward()
optimizer.step()
""",
            "model(x)",
            "model(x + delta.detach())",
        )
        for ascent in (
            "delta = (delta + 0.01 * delta.grad).detach().requires_grad_()",
            "delta.data += 0.01 * delta.grad; delta.grad.zero_()",
            "delta.data = delta + 0.01 * delta.grad; delta.grad = None",
        )
    },
    **{
        f"scores of {score} beside an idle optimizer": (
            "missing-step",
            f"""
model.zero_grad()
F.cross_entropy(model(x), y).backward()
scores = [{score} for p in model.parameters()]
""",
            score,
            "nn.utils.clip_grad_norm_(p, 0.1) + p.grad.pow(2).sum()",
        )
        for score in ("(p * p.grad).abs()", "p.grad.data**2")
    },
    "one optimizer held back in a warm-up": (
        "gradients-cleared",
        """
early, late = (torch.optim.Adam(layer.parameters()) for layer in model[::2])
---
model.zero_grad()
F.cross_entropy(model(x), y).backward()
if step < 20: late.zero_grad()
early.step()
late.step()
""",
        "if step < 20: ",
        "",
    ),
    "the load of a mixture of experts": (
        "detached-term",
        """
router = nn.Linear(8, 4)
optimizer.add_param_group({"params": router.parameters()})
---
top, chosen = router(x).softmax(1).topk(2)
gates = torch.zeros(32, 4).scatter(1, chosen, top)
load = (gates > 0).sum(0).float()
update(F.cross_entropy(model(x) * gates, y) + gates.sum(0).var() + load.var())
""",
        "(gates > 0)",
        "gates.detach()",
    ),
    "an L0 gate that is wholly open": (
        "dead-activation",
        """
class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_alpha = nn.Parameter(torch.full((8,), 5.0))
    def forward(self, inputs):
        return inputs * F.hardtanh(self.log_alpha.sigmoid() * 1.2 + -0.1, 0, 1)
model.insert(0, Gate())
optimizer = torch.optim.Adam(model.parameters())
---
update(F.cross_entropy(model(x), y))
""",
        "5.0",
        "-5.0",
    ),
    "the mean absolute error of probabilities": (
        "wrong-loss-input",
        "update(2 * (1 + F.nll_loss(model(x).softmax(1), y)))",
        "1 + ",
        "",
    ),
    "a detached backbone that no optimizer holds": (
        "graph-cut",
        """
optimizer = torch.optim.Adam(model[2].parameters())
---
update(F.cross_entropy(model[2](model[:2](x).detach()), y))
""",
        "model[2].parameters()",
        "model.parameters()",
    ),
    "a column and a vector whose lengths can differ": (
        "loss-broadcast",
        "update((model(x)[:, :1] - x[: 32 - step % 3, 0]).square().mean())",
        " - step % 3",
        "",
    ),
}


def looped(script):
    setup, _, body = script.rpartition("---")
    loop = "".join(f"    {line}\n" for line in body.strip().splitlines())
    return f"{setup}\nfor step in range(40):\n{loop}"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_the_correct_script_raises_no_alarm(name):
    assert_quiet(looped(CASES[name][1]))


def test_a_coefficient_that_grows_between_traced_steps():
    assert_quiet("""
    for step in range(100):
        penalty = (model(x) - x[:, :4]).square().mean()
        update(F.cross_entropy(model(x), y) + 1.2**step * penalty)
    """)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_the_edit_is_found(name):
    rule, script, correct, faulty = CASES[name]
    assert script.count(correct) == 1
    outcome = run_watched(looped(script.replace(correct, faulty)))
    assert outcome.error is None
    assert rule in [finding.rule for finding in outcome.alarms], outcome.report.findings

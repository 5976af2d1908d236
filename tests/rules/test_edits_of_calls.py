"""The first edit repairs the ways to write a fault of a loss, number, shape, mode or device.

Each case has the new code that the edit must write, and the faulty script.
"""

import pytest
from applying import assert_edit_repairs
from watching import run_watched


def steps(body, setup="", count=3):
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    return f"{setup}\nfor step in range({count}):\n{lines}"


def net(layers, forward, use="update(F.cross_entropy(model(x), y))", count=2):
    built, run = ("\n        ".join(text.split("; ")) for text in (layers, forward))
    setup = f"""
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        {built}
    def forward(self, x):
        {run}
model = Net()
optimizer = torch.optim.Adam(model.parameters())"""
    return steps(use, setup, count)


DROPOUT = "model.insert(2, nn.Dropout(0.5))\n"
TRAIN = "update(F.cross_entropy(model(x), y))"
SEQUENCES = "update(F.cross_entropy(model(x.view(32, 4, 2)), y))"
CASES = {
    "a sigmoid layer before the loss with logits": (
        "return self.out(x)",
        net(
            "self.out = nn.Linear(8, 4); self.squash = nn.Sigmoid()",
            "return self.squash(self.out(x))",
            "update(nn.BCEWithLogitsLoss()(model(x), (x[:, :4] > 0).float()))",
        ),
    ),
    "raw scores into a criterion for log-probabilities": (
        "criterion(model(x).log_softmax(1), y)",
        steps("update(criterion(model(x), y))", "criterion = nn.NLLLoss()"),
    ),
    "a softmax layer over the batch": (
        "nn.LogSoftmax(1)",
        steps("update(F.nll_loss(model(x), y))", "model.append(nn.LogSoftmax(0))"),
    ),
    "a column of rewards": (
        "rewards.squeeze(1)",
        steps("update(-(model(x).log_softmax(1)[:, 0] * rewards).mean())", "rewards = x[:, :1]"),
    ),
    "logits into BCELoss": (
        "nn.BCEWithLogitsLoss()",
        steps("update(criterion(model(x), (x[:, :4] > 0).float()))", "criterion = nn.BCELoss()"),
    ),
    "a penalty's root of a sum": (
        "slope.square().flatten(1).sum(1)",
        steps(
            "images = x.view(32, 2, 4).clone().requires_grad_()\n"
            "(slope,) = torch.autograd.grad(model(images.flatten(1))[:, 0].sum(), "
            "images, create_graph=True)\n"
            "update(((slope.square().sum(1) + 1e-8).sqrt() - 1).square().mean())"
        ),
    ),
    "a softmax that is written out": (
        ".softmax(1)",
        steps(
            "powers = torch.exp(500 * model(x))\n"
            "chances = powers / powers.sum(1, keepdim=True)\n"
            "update((chances * x[:, :4]).mean())"
        ),
    ),
    "a logsumexp that is written out": (
        ".logsumexp(dim=1)",
        steps(
            "scores = model(x) / 0.001\n"
            "update((torch.log(torch.sum(torch.exp(scores), dim=1)) - scores[:, 0]).mean())"
        ),
    ),
    "the logarithm of a softmax": (
        ".log_softmax(dim=1)",
        steps(
            "chances = F.softmax(500 * model(x), dim=1)\nupdate(F.nll_loss(torch.log(chances), y))"
        ),
    ),
    "an angle between equal vectors": (
        ".clamp(-1 + 1e-6, 1 - 1e-6)",
        steps("update(torch.acos(F.cosine_similarity(model(x), model(x))).mean())"),
    ),
    "a batch whose labels are all ignored": (
        "(labels != -100).any()",
        steps(
            "scores, labels = model(x), y.masked_fill(y < 9 * (step == 1), -100)\n"
            "update(criterion(scores, labels))",
            "criterion = nn.CrossEntropyLoss()",
        ),
    ),
    "the spread of one element": (
        "correction=0) + 1e-8).sqrt()",
        steps("update(model(x)[:, :1].std(dim=1).mean() + F.cross_entropy(model(x), y))"),
    ),
    "a row that is wholly masked": (
        "-1e9",
        steps(
            "scores = model(x).masked_fill(y[:, None] == 0, float('-inf'))\n"
            "update((torch.softmax(scores, -1) * x[:, :4]).mean())"
        ),
    ),
    "a division that is hidden": (
        "masked_fill(sizes == 0, 1)",
        steps(
            "update(torch.where(sizes > 0, model(x) / sizes, 0).square().mean())",
            "sizes = x[:, :4].relu().round()",
        ),
    ),
    "weights and inputs in float16": (
        "model(x.float())",
        steps("update(F.cross_entropy(model(x.half()).float(), y))", "model.half()"),
    ),
    "unlabelled pixels": (
        "nn.CrossEntropyLoss(ignore_index=255)",
        steps("update(criterion(model(x), y))", "criterion = nn.CrossEntropyLoss()\ny[0] = 255"),
    ),
    "an embedding for the count of distinct ids": (
        "num_embeddings=10",
        net(
            "self.table = nn.Embedding(num_embeddings=4, embedding_dim=4)",
            "return self.table(x)",
            "update(F.cross_entropy(model(3 * y), y))",
        ),
    ),
    "a short table of positions": (
        "torch.zeros(1, 8, 4)",
        net(
            "self.table = nn.Parameter(torch.zeros(1, 6, 4))",
            "return (x[..., None] + self.table[:, : x.size(1)]).mean(1)",
        ),
    ),
    "an evaluation between epochs": (
        "model.train()",
        steps(
            f"{TRAIN}\nwith torch.no_grad():\n    print((model(x + 1).argmax(1) == y).sum())",
            DROPOUT,
        ),
    ),
    "an evaluation every few steps": (
        "    model.train()",
        steps(
            f"{TRAIN}\nif step % 2:\n    evaluate(model)",
            DROPOUT + "@torch.no_grad()\ndef evaluate(net):\n    net.eval()\n    net(x)",
            5,
        ),
    ),
    "an evaluation before the forward pass": (
        "    model.train()",
        steps(
            f"if step % 2:\n    evaluate(model)\n{TRAIN}",
            DROPOUT + "@torch.no_grad()\ndef evaluate(net):\n    net.eval()\n    net(x)",
            5,
        ),
    ),
    "dropout in attention": (
        "0.1 if self.training else 0.0",
        net(
            "self.out = nn.Linear(8, 4)",
            "h = self.out(x)[:, None]; "
            "return F.scaled_dot_product_attention(h, h, h, dropout_p=0.1)[:, 0]",
        )
        + "model.eval()\nmodel(x)\n",
    ),
    "a layer for other features": (
        "nn.Linear(72, 4)",
        net(
            "self.conv = nn.Conv1d(1, 12, 3); self.out = nn.Linear(12 * 8, 4)",
            "return self.out(self.conv(x[:, None]).flatten(1))",
        ),
    ),
    "images into a Sequential without Flatten": (
        "nn.Flatten()",
        net(
            "self.body = nn.Sequential(nn.Conv2d(1, 3, 1), nn.Linear(24, 4))",
            "return self.body(x.view(32, 1, 2, 4))",
        ),
    ),
    "classes that come last": (
        "scores.movedim(-1, 1)",
        steps(
            "scores = model(torch.randn(32, 5, 8))\n"
            "update(F.cross_entropy(scores, y[:, None].expand(32, 5)))"
        ),
    ),
    "a view with the batch's size written in": (
        "view(x.size(0), -1)",
        net(
            "self.out = nn.Linear(8, 4)",
            "return self.out(x.view(16, -1))",
            "rows = slice(16 - 8 * step)\nupdate(F.cross_entropy(model(x[rows]), y[rows]))",
        ),
    ),
    "a state for a fixed batch": (
        "torch.zeros(1, x.size(0), 4)",
        net(
            "self.rnn = nn.GRU(2, 4, batch_first=True)",
            "state = torch.zeros(1, 16, 4); return self.rnn(x, state)[0][:, -1]",
            "rows = slice(16 - 8 * step)\n"
            "update(F.cross_entropy(model(x.view(32, 4, 2)[rows]), y[rows]))",
        ),
    ),
    "states for one direction": (
        "c = torch.zeros(2, x.size(0), 2)",
        net(
            "self.rnn = nn.LSTM(2, 2, batch_first=True, bidirectional=True)",
            "h = torch.zeros(1, x.size(0), 2); "
            "c = torch.zeros(1, x.size(0), 2); "
            "return self.rnn(x, (h, c))[0][:, -1]",
            SEQUENCES,
        ),
    ),
    "a reshape whose result is dropped": (
        "x = x.flatten(1)",
        net(
            "self.out = nn.Linear(8, 4)",
            "x.flatten(1); return self.out(x)",
            SEQUENCES,
        ),
    ),
    "a transformer that takes the positions first": (
        "batch_first=True",
        net(
            "layer = nn.TransformerEncoderLayer(4, 1, 4); "
            "self.body = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)",
            "return self.body(x).mean(1)",
            "update(F.cross_entropy(model(torch.randn(32, 5, 4)), y))",
        ),
    ),
    "a recurrent layer's tuple that is indexed": (
        "self.rnn(x)[0]",
        net(
            "self.rnn = nn.GRU(2, 4, batch_first=True)",
            "out = self.rnn(x); return out[:, -1]",
            SEQUENCES,
        ),
    ),
    "a squeeze of a last state": (
        ".squeeze(0)",
        net(
            "self.rnn = nn.GRU(2, 4, batch_first=True)",
            "return self.rnn(x)[1].squeeze()",
            "rows = slice(8 - 7 * step)\n"
            "update(F.cross_entropy(model(x.view(32, 4, 2)[rows]), y[rows]))",
        ),
    ),
    "one sample into batch norm, to predict": (
        "model.eval()",
        steps(TRAIN, "model.insert(1, nn.BatchNorm1d(16, affine=False))")
        + "with torch.no_grad():\n    model(x[:1])\n",
    ),
    "labels that are cast to float": (
        "y.long()",
        steps("labels = y.float()\nupdate(F.cross_entropy(model(x), labels))"),
    ),
    "a forward without return": (
        "return scores",
        net("self.out = nn.Linear(8, 4)", "scores = self.out(x)"),
    ),
    "a view of a transposed tensor": (
        ".reshape(-1)",
        steps("update(model(x).T.view(-1).square().mean())"),
    ),
}
ON_A_GPU = {
    "labels that stay on the CPU": (
        "labels = labels.to(device)",
        "device = 'cuda'\n"
        "model.to(device)\n"
        "for rows, labels in DataLoader(TensorDataset(x, y), 16):\n"
        "    rows = rows.to(device)\n"
        "    update(F.cross_entropy(model(rows), labels))\n",
    ),
    "a state that is made on the CPU": (
        "device=x.device",
        net(
            "self.out = nn.Linear(8, 4)",
            "state = torch.zeros(32, 4); return self.out(x) + state",
            "update(F.cross_entropy(model.cuda()(x.cuda()), y.cuda()))",
        ),
    ),
    "two dropped moves": ("y = y.cuda()", steps(f"x.cuda()\ny.cuda()\n{TRAIN}", "model.cuda()")),
    "a model that is moved to be saved": (
        "saved = model.state_dict()",
        steps(
            f"{TRAIN}\nsaved = model.cpu().state_dict()", "model.cuda()\nx, y = x.cuda(), y.cuda()"
        ),
    ),
}
NO_EDIT = {
    "an exponent that overflows": steps("update((500 * model(x)).exp().mean())"),
    "the root of a raw score": steps("update(model(x).sqrt().mean())"),
    "labels of -1 and 1": steps("update(F.cross_entropy(model(x)[:, :2], 2 * (y % 2) - 1))"),
    "real numbers for class labels": steps("update(F.cross_entropy(model(x), x[:, 0].abs()))"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*CASES, *ON_A_GPU])
def test_the_first_edit_repairs(name, monkeypatch):
    monkeypatch.setenv("STEPDOCTOR_DEBUG", "1")
    (code, script), gpu = (CASES | ON_A_GPU)[name], "t4" if name in ON_A_GPU else None
    outcome = run_watched(script, gpu=gpu)
    finding = outcome.alarms[0]
    assert finding.edits, (finding.rule, finding.fix)
    assert code in "".join(each.result for each in finding.edits[0].replacements)
    assert_edit_repairs(outcome, gpu=gpu)


@pytest.mark.parametrize("name", NO_EDIT)
def test_no_edit_hides_a_cause_further_up(name, monkeypatch):
    monkeypatch.setenv("STEPDOCTOR_DEBUG", "1")
    assert run_watched(NO_EDIT[name]).alarms[0].edits == []


def test_an_estimated_rate_comes_with_one_above_and_one_below():
    script = steps(TRAIN, "optimizer = torch.optim.Adam(model.parameters(), lr=10)", 60)
    rates = [float(edit.replacements[0].text) for edit in run_watched(script).alarms[0].edits]
    assert rates[1:] == pytest.approx([3 * rates[0], rates[0] / 3], rel=0.4)


def test_a_diverging_rate_stays_tied_to_its_variable():
    script = steps(
        "update(model(x).sub(9).square().sum())",
        "lr = 0.5\nmodel = nn.Linear(8, 4)\noptimizer = torch.optim.SGD(model.parameters(), lr)",
        40,
    )
    [finding] = run_watched(script).alarms
    assert finding.rule == "divergence"
    assert "lr / 10)" in finding.edits[0].replacements[0].result

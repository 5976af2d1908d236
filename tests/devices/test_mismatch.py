"""A device mismatch is told at the line that caused it."""

import sys
import textwrap

import pytest
from watching import assert_finds, assert_quiet

LATE = """
model.cuda()
X, Y = x.cuda(), y.cuda()
"""

# name: (rule, a word of the finding, script)
CASES = {
    "positions made in forward": ("device-mismatch", "device=tokens.device", """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.words, self.places = nn.Embedding(4, 8), nn.Embedding(32, 8)
            def forward(self, tokens):
                positions = torch.arange(len(tokens))  # found here
                positions = positions.flip(0)
                return self.words(tokens) + self.places(positions)
        Net().cuda()(y.cuda())
    """),
    "first hidden state": ("device-mismatch", "made on the CPU", """
        def fresh():
            h = torch.zeros(1, 4)  # found here
            return h, h.clone()
        nn.LSTM(8, 4).cuda()(x.cuda(), fresh())
    """),
    "legacy constructor": ("device-mismatch", "made on the CPU", """
        weights = torch.FloatTensor([1, 2, 1, 1])  # found here
        F.cross_entropy(model.cuda()(x.cuda()), y.cuda(), weight=weights)
    """),
    "class weights in a loss module": ("device-mismatch", "made on the CPU", """
        weights = torch.tensor([1.0, 2, 1, 1])  # found here
        criterion = nn.CrossEntropyLoss(weight=weights)
        criterion(model.cuda()(x.cuda()), y.cuda())
    """),
    "host table with device indices": ("device-mismatch", "made on the CPU", """
        table = torch.linspace(0, 1, 4)  # found here
        table[y.cuda()]
    """),
    "batch never moved": ("device-mismatch", "a = a.to(", """
        model.cuda()
        for a, b in DataLoader(TensorDataset(x, y), batch_size=8):  # found here
            update(F.cross_entropy(model(a), b))
    """),
    "labels forgotten": ("device-mismatch", "b = b.to(device)", """
        device = "cuda"
        model.to(device)
        for a, b in DataLoader(TensorDataset(x, y), batch_size=8):
            a = a.to(device)  # found here
            update(F.cross_entropy(model(a), b))
    """),
    "sliced labels forgotten": ("device-mismatch", "batch", """
        model.cuda()
        for start in (0, 16):
            a = x[start : start + 16].cuda()
            b = y[start : start + 16]  # found here
            update(F.cross_entropy(model(a), b))
    """),
    "copied to the host": ("device-mismatch", "copied to the CPU", """
        guesses = model.cuda()(x.cuda()).argmax(1).cpu()  # found here
        labels = y.cuda()
        right = (guesses == labels).sum()
    """),
    "checkpointed statistics": ("device-mismatch", "map_location", """
        import io
        torch.save({"mean": x.mean(0)}, file := io.BytesIO())
        file.seek(0)
        saved = torch.load(file, map_location="cpu")  # found here
        model.cuda()(x.cuda() - saved["mean"])
    """),
    "late, by name": ("device-mismatch", "--trace-at 20", LATE + textwrap.dedent("""
        for step in range(30):
            noise = torch.zeros_like(X)
            if step >= 20:
                noise = torch.randn(32, 8)  # found here
            update(F.cross_entropy(model(X + noise), Y))
    """)),
    "late, from a helper": ("device-mismatch", "--trace-at 21", LATE + textwrap.dedent("""
        def mask(rows):
            keep = torch.rand(rows, 1) > 0.5  # found here
            return keep.float()
        for step in range(30):
            a = X * mask(32) if step > 20 else X
            update(F.cross_entropy(model(a), Y))
    """)),
    "late, inside a layer": ("device-mismatch", "made on the CPU", LATE + textwrap.dedent("""
        for step in range(30):
            update(F.cross_entropy(model(X), Y))
            if step == 20:
                probe = torch.randn(4, 8)  # found here
                print(model(probe))
    """)),
    "late, made in set-up": ("device-mismatch", "made on the CPU", LATE + textwrap.dedent("""
        prior = torch.ones(4) / 4  # found here
        for step in range(30):
            scores = model(X)
            if step > 20:
                scores = scores + prior.log()
            update(F.cross_entropy(scores, Y))
    """)),
    "dropped in a loop over tensors": ("move-dropped", "t = t.to(", """
        for t in (x, y):
            t.to("cuda")  # found here
        model.cuda()(x[:8] * 2)
    """),
    "dropped in a module": ("move-dropped", "self.mask = ", """
        class Masked(nn.Module):
            def __init__(self):
                super().__init__()
                self.mask = torch.ones(8)
            def forward(self, a):
                self.mask.to(a.device)  # found here
                return a * self.mask
        Masked().cuda()(x.cuda())
    """),
    "dropped on a batch": ("move-dropped", "b = b.cuda()", """
        model.cuda()
        for a, b in DataLoader(TensorDataset(x, y), batch_size=8):
            a = a.cuda()
            b.cuda()  # found here
            update(F.cross_entropy(model(a), b))
    """),
    "dropped late": ("move-dropped", "noise = noise.cuda()", LATE + textwrap.dedent("""
        for step in range(30):
            a = X
            if step > 20:
                noise = torch.randn(32, 8)
                noise.cuda()  # found here
                a = X + 0.1 * noise
            update(F.cross_entropy(model(a), Y))
    """)),
    "layers in a list": ("left-out-of-move", "nn.ModuleList", """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.stem = nn.Linear(8, 8)
                self.blocks = []  # found here
                for _ in range(2):
                    self.blocks.append(nn.Sequential(nn.Linear(8, 8), nn.ReLU()))
            def forward(self, a):
                return self.blocks[0](self.stem(a))
        Net().cuda()(x.cuda())
    """),
    "convolutions in a dict": ("left-out-of-move", "nn.ModuleDict", """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.heads = {name: nn.Conv1d(32, 2, 1) for name in "ab"}  # found here
            def forward(self, a):
                return self.heads["b"](a)
        Net().cuda()(x.cuda())
    """),
    "a table that is no buffer": ("left-out-of-move", 'register_buffer("table"', """
        class Positions(nn.Module):
            def __init__(self):
                super().__init__()
                table = torch.zeros(64, 8)
                table[:, ::2] = 1
                self.table = table.unsqueeze(0)  # found here
            def forward(self, a):
                return a + self.table[0, : len(a)]
        nn.Sequential(Positions(), model).cuda()(x.cuda())
    """),
    "attribute used late": ("left-out-of-move", "register_buffer", LATE + textwrap.dedent("""
        class Shift(nn.Module):
            def __init__(self):
                super().__init__()
                self.offset = torch.ones(8)  # found here
            def forward(self, a, step):
                return a + self.offset.exp() if step > 20 else a
        shift = Shift().cuda()
        for step in range(30):
            update(F.cross_entropy(model(shift(X, step)), Y))
    """)),
    "model never moved": ("model-not-moved", "`critic` is never moved", """
        def build():
            return nn.Sequential(nn.Linear(4, 1))
        critic = build()  # found here
        critic(model.cuda()(x.cuda()))
    """),
    "only the labels moved": ("model-not-moved", "never moved", """
        net = nn.Linear(8, 4)  # found here
        F.cross_entropy(net(x), y.cuda())
    """),
    "left on the host after saving": ("model-not-moved", "move it back", LATE + textwrap.dedent("""
        for step in range(30):
            update(F.cross_entropy(model(X), Y))
            if step == 20:
                saved = model.cpu().state_dict()  # found here
    """)),
    "built in forward": ("model-not-moved", "__init__", """
        class Net(nn.Module):
            def forward(self, a):
                return nn.BatchNorm1d(8)(a)  # found here
        Net().cuda()(x.cuda())
    """),
    "state loaded before the move": ("optimizer-state-left-behind", "momentum_buffer", """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        update(F.cross_entropy(model(x), y))
        saved = optimizer.state_dict()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        optimizer.load_state_dict(saved)  # found here
        model.to("cuda")
        update(F.cross_entropy(model(x.cuda()), y.cuda()))
    """),
    "state made before the move": ("optimizer-state-left-behind", "Adagrad", """
        optimizer = torch.optim.Adagrad(model.parameters())  # found here
        model.cuda()
        update(F.cross_entropy(model(x.cuda()), y.cuda()))
    """),
    "numpy() without cpu()": ("numpy-on-device", ".cpu().numpy()", """
        scores = model.cuda()(x.cuda())
        guesses = scores.argmax(1).numpy()  # found here
    """),
    "a history that reaches NumPy": ("numpy-on-device", ".item()", LATE + textwrap.dedent("""
        import numpy as np
        def train():
            history = {"loss": [], "accuracy": []}
            for step in range(12):
                update(loss := F.cross_entropy(model(X), Y))
                history["loss"].append(loss.item())
                accuracy = (model(X).argmax(1) == Y).float().mean()
                history["accuracy"].append(accuracy)  # found here
            return history
        curves = train()
        np.array(curves["accuracy"])
    """)),
    "data on the card, pinned": ("cuda-in-loader", "pin_memory", """
        data = TensorDataset(x.cuda(), y.cuda())
        loader = DataLoader(data, batch_size=8, pin_memory=True)  # found here
        next(iter(loader))
    """),
    "a generator of the host": ("host-only-argument", "Generator(", """
        generator = torch.Generator().manual_seed(0)  # found here
        torch.randn(4, device="cuda", generator=generator)
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_cause_is_named(name):
    rule, word, script = CASES[name]
    assert_finds(rule, script, word, gpu="t4")


def test_two_cards():
    script = """
        model.to("cuda:1")
        a = x.cuda()  # found here
        model(a * 2)
    """
    assert_finds("device-mismatch", script, "cuda:0 and cuda:1", gpu="2xt4")


def test_halves_of_a_model_on_two_cards():
    script = """
        first, second = nn.Linear(8, 8).to("cuda:0"), nn.Linear(8, 4).to("cuda:1")
        hidden = first(x.cuda()).relu()  # found here
        second(hidden)
    """
    assert_finds("device-mismatch", script, '.to("cuda:1")', gpu="2xt4")


def test_a_harmless_dropped_move_is_not_blamed():
    script = """
        x.cuda()
        model.cuda()
        noise = torch.randn(32, 8)  # found here
        model(x.cuda() + noise)
    """
    assert_finds("device-mismatch", script, gpu="t4")


def test_what_cuda_allows_and_a_handled_mismatch_are_quiet():
    script = """
        model.cuda()
        model.temperature = torch.tensor(2.0)
        for step in range(4):
            try:
                scores = model(x)
            except RuntimeError:
                scores = model(x.cuda())
            update(F.cross_entropy(scores[torch.arange(32)] / model.temperature, y.cuda()))
    """
    assert assert_quiet(script, gpu="t4").report.findings == []


def test_a_clash_of_dtypes_on_one_card_is_no_mismatch():
    script = """
        a = x.double().cuda()  # found here
        nn.Conv1d(32, 2, 1).cuda()(a)
    """
    assert_finds("dtype-mismatch", script, gpu="t4")


@pytest.mark.skipif(sys.platform != "linux", reason="needs forked workers")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_sample_that_is_moved_in_a_worker():
    script = """
        class Rows(TensorDataset):
            def __getitem__(self, index):
                return x[index].cuda()  # found here
        model.cuda()
        next(iter(DataLoader(Rows(x), num_workers=1, multiprocessing_context="fork")))
    """
    assert_finds("cuda-in-loader", script, "num_workers", gpu="t4")

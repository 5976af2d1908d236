"""A bad number that first shows long after the traced steps is located in that same run."""

import pytest
from watching import assert_finds

BAD_STEP = 300

# `pinch` is 1, but 0 for one sample in the bad step. Harmless hazards surround the guilty one.
SCRIPT = """
for step in range({bad_step} + 3):
    pinch = torch.ones(32, 1)
    pinch[5] = step != {bad_step}
    scores = model(x + 0.1 * torch.randn_like(x)).tanh()
    calm = (scores.square() + 1).sqrt().log().mean()
    for turn in range({turns}):
        calm = calm + 0.01 * (scores.sigmoid() + turn).log().abs().mean()
    risky = {guilty}  # found here
    also_calm = (scores.abs() + 2).log().sqrt().mean()
    update(F.cross_entropy(scores, y) + 0.01 * (calm + risky.mean() + also_calm))
"""
GUILTY = {
    "(scores.sigmoid() * pinch).log()": "log gave -inf",
    "(scores.sigmoid() + 2 * pinch - 2).log()": "log gave NaN",
    "(scores * pinch) / pinch": "`pinch` was 0 there",
    "(scores.tanh() + 200 * (1 - pinch)).exp()": "exp gave inf",
    "(scores.square() * pinch).sqrt()": "the derivative of sqrt",
    "(scores.sigmoid() * pinch) ** 0.3": "the derivative of pow",
    "(1 - scores.sigmoid() * pinch).acos()": "the derivative of acos",
    "torch.where(pinch > 0, (scores.sigmoid() * pinch).log(), 0)": "hides that branch",
    "scores.masked_fill(pinch == 0, -torch.inf).softmax(1) * scores": "wholly masked",
    "scores[:, : 1 + int(pinch.min())].std(1)": "degrees of freedom",
    "F.mse_loss(scores[: 32 * int(pinch.min())], x[: 32 * int(pinch.min()), :4])": "empty",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("turns", ["1", "1 + step % 7"], ids=["one graph", "changing graph"])
@pytest.mark.parametrize("guilty", GUILTY)
def test_the_line_and_the_step_are_named(guilty, turns):
    script = SCRIPT.format(bad_step=BAD_STEP, guilty=guilty, turns=turns)
    outcome = assert_finds("non-finite", script, GUILTY[guilty])
    assert outcome.report.findings[0].step == BAD_STEP


@pytest.mark.parametrize("guilty", ["(scores * pinch) / pinch", "(scores.square() * pinch).sqrt()"])
def test_on_a_gpu_too(guilty):
    script = "model, x, y = model.cuda(), x.cuda(), y.cuda()" + SCRIPT.format(
        bad_step=40, guilty=guilty, turns=1
    ).replace("torch.ones(32, 1)", "torch.ones(32, 1).cuda()")
    outcome = assert_finds("non-finite", script, GUILTY[guilty], gpu="t4")
    assert outcome.report.findings[0].step == 40


def test_the_input_value_is_given():
    script = SCRIPT.format(bad_step=40, guilty="torch.log(scores.sigmoid() * pinch)", turns=1)
    assert_finds("non-finite", script, "`scores.sigmoid() * pinch` was 0 there")


def test_a_line_that_first_runs_in_the_bad_step():
    assert_finds(
        "non-finite",
        """
        for step in range(60):
            loss = F.cross_entropy(model(x), y)
            if step == 50:
                loss = loss + model(x).log().mean()  # found here
            update(loss)
        """,
    )


def test_a_masked_row_that_the_loss_ignores():
    assert_finds(
        "non-finite",
        """
        for step in range(60):
            hidden, labels = torch.zeros(32, 16, dtype=torch.bool), y.clone()
            hidden[0], labels[0] = step == 50, -100
            weights = model[0](x).masked_fill(hidden, -torch.inf).softmax(1)  # found here
            update(F.cross_entropy(model[2](weights), labels))
        """,
        "wholly masked",
    )


def test_a_bad_row_in_the_data():
    outcome = assert_finds(
        "bad-sample",
        """
        raw = torch.rand(400, 8) + 0.1
        raw[333, 2] = 0
        features = torch.tensor(raw.log().tolist())  # found here
        for rows in torch.arange(400).split(4):
            update(F.cross_entropy(model(features[rows]), y[:4]))
        """,
        "row 1",
    )
    assert outcome.report.findings[0].step == 83

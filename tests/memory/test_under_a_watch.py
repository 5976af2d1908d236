"""Splitting, and the probes that go with it, are correct code."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from split_cases import mlp, ragged
from torch import nn

import stepdoctor


def tokens(scores, labels):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten()) + scores.square().mean()


def train(encode):
    model = mlp(nn.Dropout(0.1), width=256).cuda()
    optimizer, backward = torch.optim.Adam(model.parameters()), stepdoctor.SplitBackward(model)
    for step in range(12):
        batch = [part.cuda() for part in ragged(100, seed=step)]
        if encode:
            backward(tokens, *batch, encode=model)
        else:
            backward(lambda x, y: tokens(model(x), y), *batch)
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    return [p.detach().cpu() for p in model.parameters()]


@pytest.mark.parametrize("encode", [False, True])
def test_a_watch_raises_no_alarm_and_changes_nothing(encode, caplog):
    with stepdoctor.virtual_gpu("2MiB"):
        expected = train(encode)
    with stepdoctor.virtual_gpu("2MiB"), stepdoctor.watch() as report:
        found = train(encode)
    assert "ran out of memory" in caplog.text
    assert [finding for finding in report.findings if finding.severity != "note"] == []
    assert (report.steps, report.disabled) == (6, [])
    assert all(map(torch.equal, found, expected))


def test_the_example(capsys):
    example = Path(__file__).parents[2] / "examples" / "split_backward.py"
    with stepdoctor.virtual_gpu("16MiB"):
        runpy.run_path(str(example))
    first, *_, last = capsys.readouterr().out.splitlines()
    assert int(first.split()[0]) < 128
    assert float(last.split()[-1]) < 0.5

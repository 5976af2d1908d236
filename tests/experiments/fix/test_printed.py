"""The numbers in a script's output are found, named, and matched between runs."""

import pytest
from trials import trial

from stepdoctor.experiments.fix.printed import read_numbers


def named(text):
    return [(each.name, each.kind, each.last) for each in read_numbers(text).values()]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Epoch [3/10], Step [100/600], Loss: 0.25", [("loss", "loss", 0.25)]),
        ("val_acc=0.9 valLoss=1e-3", [("val acc", "score", 0.9), ("val loss", "loss", 0.001)]),
        ("{'eval_f1': '0.5', 'epoch': 2.0}", [("eval f1", "score", 0.5)]),
        ("dice loss 0.3, dice 0.7", [("dice loss", "loss", 0.3), ("dice", "score", 0.7)]),
        ("mAP 31.5 MAPE 4.5", [("map", "score", 31.5), ("mape", "loss", 4.5)]),
        ("Acc@1 71.2 top-5 90.1", [("acc", "score", 71.2), ("top", "score", 90.1)]),
        ("Test set: Accuracy: 9812/10000 (98%)", [("test set accuracy", "score", 98)]),
        ("│ \x1b[36mtest_acc\x1b[0m │ 0.875 │", [("test acc", "score", 0.875)]),
        ("loss tensor(0.5, grad_fn=<MeanBackward0>)", [("loss", "loss", 0.5)]),
        ("losses [2.0, 1.0, 0.5]", [("losses", "loss", 0.5)]),
        ("mse 1,234.5 took 3.2s", [("mse", "loss", 1234.5)]),
        (
            "reward -12.5 spread inf",
            [("reward", "score", -12.5), ("spread", "other", float("inf"))],
        ),
        ("92.5% accuracy", [("accuracy", "score", 92.5)]),
        ("INFO resnet18 on cuda: financial data", []),
    ],
)
def test_a_number_is_known_by_its_words(line, expected):
    assert named(line) == expected


def test_lines_that_differ_only_in_numbers_are_one_series():
    first = read_numbers("epoch 1 loss  2.0\nepoch 10 loss 0.5\ntest loss 0.7\n")
    second = read_numbers("warming up\nepoch 1 loss nan\ntest loss 12\n")
    assert [each.values for each in first.values()] == [[2.0, 0.5], [0.7]]
    assert [each.is_held_out for each in first.values()] == [False, True]
    assert first.keys() == second.keys()


def test_a_log_on_stderr_counts_and_a_traceback_does_not():
    log = "2026-01-02 10:11:12,345 INFO accuracy 0.8\n"
    log += "[W102 10:11:12.5 socket.cpp:207] [c10d] no hostname. err=-3\n"
    crash = "Traceback (most recent call last):\n    loss = 0.5 * x\nValueError: size 3\n"
    run = trial(error=log + crash)
    assert [(each.name, each.last) for each in run.printed.values()] == [("info accuracy", 0.8)]
    assert run.error == "ValueError: size 3"

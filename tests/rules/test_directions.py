"""Which way a metric should go, for a framework that keeps the best checkpoint."""

import pytest

from stepdoctor.facts import LoopHandedOver, ModuleInfo, RunSummary
from stepdoctor.rules.metric.wrong_direction import WrongDirection


@pytest.mark.parametrize(
    ("metric", "maximises", "better"),
    [
        ("eval_loss", True, [False]),
        ("rougeLsum", False, [True]),
        ("eval_loss", False, []),
        ("f1", True, []),
        ("negative_loss", True, []),
        ("", False, []),
    ],
)
def test_greater_is_better(metric, maximises, better):
    rule, model = WrongDirection(), ModuleInfo((), "Net")
    loop = LoopHandedOver(0, (), model, (), (), (), (), False, False, (), metric, maximises)
    rule.on_handed_over(loop)
    found = rule.on_summary(RunSummary(1, (), True, {}))
    assert [each.setting.better for each in found] == better

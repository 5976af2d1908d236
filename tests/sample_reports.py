"""Reports built by hand, for the tests of whatever presents one."""

import math
from dataclasses import replace

from stepdoctor.findings import Finding, LayerGradient, MemoryLine, Related, Report, Sample


def finding(**changes):
    backward = Related("train.py", 21, "reaches 2 of 5 layers", "    loss.backward()", (4, 19))
    cut = Finding(
        rule="graph-cut",
        family="graph",
        severity="error",
        step=0,
        count=60,
        file="train.py",
        line=19,
        message="the encoder gets no gradient",
        evidence=["encoder.0 and encoder.2 did not change in 60 steps"],
        fix="pass `features` itself; detach only the copy that you log",
        related=[backward],
        label="the graph ends here",
        source="    logits = head(features.detach())",
        span=(18, 35),
    )
    return replace(cut, **changes)


def history(steps):
    return [
        Sample(step, 2 - step / steps + math.sin(step) / 9, 1 + math.cos(step) / 3, 1e-3)
        for step in range(steps)
    ]


def faulty(**changes):
    report = Report(
        exit_code=0,
        steps=60,
        findings=[finding(), finding(rule="lr-spike", severity="warning", step=40, count=1)],
        history=history(60),
        layers=[
            LayerGradient("embedding", 64000, "frozen"),
            LayerGradient("encoder.0", 4160, "none"),
            LayerGradient("encoder.2", 4160, "zero", 0.0),
            LayerGradient("head.0", 2080, "flowing", 0.03),
            LayerGradient("head.2", 330, "flowing", 0.8),
        ],
        memory=[
            MemoryLine("train.py", 18, 96 << 20, "activations", "    features = encoder(x)"),
            MemoryLine(None, None, 5 << 20, "optimizer state"),
        ],
        environment={"torch": "2.13.0", "device": "virtual t4"},
    )
    return replace(report, **changes)


def filled_with(text):
    """A report in which every string is `text`."""
    related = [Related(text + "2", 3, text, text, (1, 4))]
    return faulty(
        findings=[
            Finding(text, text, "error", 0, 2, text, 1, text, [text], text, related, text, text)
        ],
        unwatched=[text],
        disabled=[text],
        layers=[LayerGradient(text, 1, "flowing", 1.0)],
        memory=[MemoryLine(text, 1, 1, text, text)],
        environment={text: text},
    )

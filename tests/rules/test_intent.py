"""Pairs that make the same calls: one does so on purpose, and the other by mistake."""

import pytest
from watching import assert_finds, assert_quiet

BACKBONE = """
y = x[:, :4].argmax(1)
{load}
for step in range({steps}):
    features = model[:2](x)
    {cut}
    update(F.cross_entropy(model[2](features), y))
"""
DETACH = "features = features.detach()  # found here"
FIXED_LAYER = """
y = x[:, :4].argmax(1)
net = nn.ModuleDict(dict(body=model, last=nn.Linear(4, 4)))
optimizer = torch.optim.Adam({held}, lr=0.03)  # found here
for step in range({steps}):
    update(F.cross_entropy(net.last(net.body(x)), y))
"""
ACCUMULATED = """
for step in range(20):
    F.cross_entropy(model(x), y).backward()  # found here
"""
TASKS = """
y = x[:, :4].argmax(1)
for task in range({tasks}):
    optimizer.param_groups[0]["lr"] = 0.03
    schedule = torch.optim.lr_scheduler.{schedule}
    for epoch in range({epochs}):
        for rows, labels in DataLoader(TensorDataset(x, y), 8):
            update(F.cross_entropy(model(rows), labels))
            {each_update}
        {each_epoch}
"""
FAST_DECAY = """
y = x[:, :4].argmax(1)
optimizer = torch.optim.Adam(model.parameters(), lr={rate})
schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [25], {factor})  # found here
loader = DataLoader(TensorDataset(x.repeat(30, 1), y.repeat(30)), 32)
for epoch in range(4):
    for rows, labels in loader:
        update(F.cross_entropy(model(rows), labels))
        schedule.step()
"""


def tasks(schedule, tasks, epochs, each_update="", each_epoch=""):
    return TASKS.format_map(locals())


MEANT = {
    "a loaded backbone that is detached": BACKBONE.format(
        load="model[0].load_state_dict(nn.Linear(8, 16).state_dict())", steps=10, cut=DETACH
    ),
    "a backbone that an option detaches": BACKBONE.format(
        load="probe = True", steps=10, cut=f"if probe: {DETACH}"
    ),
    "random features that are enough": BACKBONE.format(
        load="optimizer.param_groups[0]['lr'] = 0.2", steps=150, cut=DETACH
    ),
    "a layer that a filter leaves out": FIXED_LAYER.format(
        held="[p for name, p in net.named_parameters() if 'last' not in name]", steps=10
    ),
    "a random layer that does no harm": FIXED_LAYER.format(held="model.parameters()", steps=100),
    "scores from accumulated gradients": ACCUMULATED
    + "scores = [(p * p.grad).abs() for p in model.parameters()]",
    "a cosine for each task": tasks("CosineAnnealingLR(optimizer, 4)", 4, 1, "schedule.step()"),
    "tasks that end before their first decay": tasks(
        "StepLR(optimizer, 2)", 6, 1, "", "schedule.step()"
    ),
    "a warm-up for each task": tasks(
        "LinearLR(optimizer, 0.1, total_iters=4)", 4, 2, "schedule.step()"
    ),
    "a low rate once the task is learnt": FAST_DECAY.format(rate=0.1, factor=0.01),
    "next to no rate once the task is learnt": FAST_DECAY.format(rate=0.1, factor=1e-5),
}
MISTAKEN = {
    "a random backbone": ("graph-cut", BACKBONE.format(load="", steps=10, cut=DETACH)),
    "a forgotten layer": (
        "not-in-optimizer",
        FIXED_LAYER.format(held="model.parameters()", steps=10),
    ),
    "gradients that nothing reads": ("missing-step", ACCUMULATED),
    "a decay before the task is learnt": (
        "schedule-mismatch",
        FAST_DECAY.format(rate=0.003, factor=0.01),
    ),
    "a discriminator that is never stepped": (
        "missing-step",
        """
        critic = nn.Linear(4, 1)
        critic_optimizer = torch.optim.Adam(critic.parameters())
        for step in range(10):
            fake = model(x)
            critic_optimizer.zero_grad()
            loss = F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(x[:, :4])).mean()
            loss.backward()  # found here
            update(F.softplus(-critic(fake)).mean())
        """,
    ),
}


@pytest.mark.parametrize("name", MEANT)
def test_what_is_meant_raises_no_alarm(name):
    assert_quiet(MEANT[name])


@pytest.mark.parametrize("name", MISTAKEN)
def test_the_mistake_is_still_found(name):
    assert assert_finds(*MISTAKEN[name]).alarms

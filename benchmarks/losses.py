"""Times each loss, forward and backward, beside its peer, and compares their peak memory.

python benchmarks/losses.py [triplet] [chamfer] [penalty]
"""

import itertools
import statistics
import sys
import time
from functools import partial

import torch
from pytorch_metric_learning import distances, losses, miners, reducers
from torch import nn

from stepdoctor.losses import batch_hard_triplet_loss, chamfer_loss, gradient_penalty


def milliseconds(*calls, seconds=3.0):
    """The median CPU time of each call, from at least five rounds that take them in turn."""
    rounds = []
    deadline = time.process_time() + seconds
    while len(rounds) < 6 or time.process_time() < deadline:
        marks = [time.process_time()]
        for call in calls:
            call()
            marks.append(time.process_time())
        rounds.append([end - start for start, end in itertools.pairwise(marks)])
    return [1e3 * statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def peak_mebibytes(call):
    """The most that torch's allocator holds for the call at any moment."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) / 2**20


def step(loss, *arguments, weights=None):
    """A call that runs the loss forward and backward."""
    weights = weights or [tensor for tensor in arguments if tensor.requires_grad]

    def call():
        loss(*arguments).backward()
        for weight in weights:
            weight.grad = None

    return call


def show(work, ours, peer, unit, target=None):
    verdict = (
        f"target {target:.3g}: {'met' if peer / ours >= target else 'MISSED'}" if target else ""
    )
    print(f"{work:48}{ours:9.2f} {unit:3}{peer:10.2f} {unit:3}{peer / ours:8.2f}x  {verdict}")


def triplet():
    distance = distances.LpDistance(normalize_embeddings=False)
    miner = miners.BatchHardMiner(distance=distance)
    hinge = losses.TripletMarginLoss(0.2, distance=distance, reducer=reducers.MeanReducer())

    def peer(embeddings, labels):
        return hinge(embeddings, labels, miner(embeddings, labels))

    def both(embeddings, classes):
        labels = torch.randperm(len(embeddings)) % classes
        embeddings.requires_grad_()
        return [step(loss, embeddings, labels) for loss in (batch_hard_triplet_loss, peer)]

    for rows, target in ((256, 2.5), (1024, 5), (4096, 9)):
        calls = both(torch.randn(rows, 128), rows // 4)
        show(f"triplet, {rows} x 128", *milliseconds(*calls), "ms", target)
    show("  memory", *map(peak_mebibytes, calls), "MiB", 30)
    # Into memory that is already mapped, so that the product pays for no page fault.
    x = torch.randn(4096, 128)
    product = partial(torch.mm, x, x.T, out=torch.zeros(4096, 4096))
    show("  against one matrix product", *milliseconds(calls[0], product), "ms", 1 / 1.3)
    x = torch.randn(1024, 128)
    for name, calls in {
        "two classes": both(x.clone(), 2),
        "two clusters 2000 apart": both(x + 1000 * torch.randn(1024, 1).sign(), 256),
        "every row twice": both(x[:512].repeat(2, 1), 256),
    }.items():
        show(f"triplet, 1024 x 128, {name}", *milliseconds(*calls, seconds=1), "ms")


def chamfer():
    def peer(a, b):
        apart = torch.cdist(a, b)
        return apart.min(1).values.square().mean() + apart.min(0).values.square().mean()

    def clouds(points, dimensions):
        return [torch.randn(points, dimensions, requires_grad=True) for _ in range(2)]

    for dimensions, target in ((3, 50), (64, 4)):
        pair = clouds(8192, dimensions)
        calls = step(chamfer_loss, *pair), step(peer, *pair)
        show(f"Chamfer, 8192 x {dimensions}", *milliseconds(*calls), "ms", target)
        small, large = map(peak_mebibytes, calls)
        show("  memory", small, large, "MiB")
        tenfold = peak_mebibytes(step(chamfer_loss, *clouds(81920, dimensions)))
        print(f"{'  memory at ten times the points':48}{tenfold:9.2f} MiB, {tenfold / small:.1f}x")
    a, b = clouds(8192, 3)
    pair = (1e-3 * a).detach().requires_grad_(), nn.functional.normalize(b.detach())
    times = milliseconds(step(chamfer_loss, *pair), step(peer, *pair))
    show("Chamfer, 8192 x 3, collapsed inside a sphere", *times, "ms")


def penalty():
    def peer(critic, real, fake):
        share = torch.rand(len(real), *[1] * (real.ndim - 1))
        between = (share * real + (1 - share) * fake).requires_grad_()
        (gradient,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return (gradient.flatten(1).norm(dim=1) - 1).square().mean()

    def relu_stack(layer, widths):
        return [part for pair in itertools.pairwise(widths) for part in (layer(*pair), nn.ReLU())]

    halving = partial(nn.Conv2d, kernel_size=4, stride=2, padding=1)
    mlp = [*relu_stack(nn.Linear, (784, 512, 512, 512)), nn.Linear(512, 1)]
    cnn = [*relu_stack(halving, (3, 32, 64, 128)), nn.Flatten(), nn.Linear(2048, 1)]
    toy = [*relu_stack(nn.Linear, (2, 64, 64)), nn.Linear(64, 1)]
    for name, layers, shape, target in (
        ("MLP", mlp, (256, 784), 1.3),
        ("CNN", cnn, (64, 3, 32, 32), 1.3),
        ("tiny MLP", toy, (64, 2), None),
    ):
        critic = nn.Sequential(*layers)
        arguments = critic, torch.randn(shape), torch.randn(shape)
        weights = list(critic.parameters())
        calls = [step(loss, *arguments, weights=weights) for loss in (gradient_penalty, peer)]
        show(f"gradient penalty, {name}", *milliseconds(*calls), "ms", target)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    groups = {group.__name__: group for group in (triplet, chamfer, penalty)}
    if unknown := set(sys.argv[1:]) - set(groups):
        sys.exit(f"no benchmark is called {unknown.pop()}; choose from {', '.join(groups)}")
    print(f"{'':48}{'stepdoctor':>13}{'peer':>14}{'ratio':>9}")
    for name in sys.argv[1:] or groups:
        groups[name]()

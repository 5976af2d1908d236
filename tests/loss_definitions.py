"""The distance losses as their papers define them, in float64, and the inputs that are hard."""

import torch
import torch.nn.functional as F


def _sides(rows):
    return torch.randint(2, (rows, 1)) * 2.0 - 1


def _with_copies(rows, dimensions):
    return torch.randn(rows // 3 + 1, dimensions)[torch.randint(rows // 3 + 1, (rows,))]


CLOUDS = {
    "plain": torch.randn,
    "duplicates": _with_copies,
    "all equal": lambda n, d: torch.full((n, d), 0.3),
    "two points": lambda n, d: _sides(n) * torch.linspace(0.1, 0.7, d),
    "offset": lambda n, d: torch.randn(n, d) + 1000,
    "far clusters": lambda n, d: torch.randn(n, d) + 1000 * _sides(n),
    "collapsed": lambda n, d: 1 + 1e-5 * torch.randn(n, d),
    "far collapsed clusters": lambda n, d: 1e-3 * torch.randn(n, d) + 1000 * _sides(n),
    "one outlier": lambda n, d: torch.randn(n, d).index_fill(0, torch.tensor([0]), 1e7),
    "huge": lambda n, d: 1e17 * torch.randn(n, d),
    "tiny": lambda n, d: 1e-17 * torch.randn(n, d),
}


def _pick(a, b, squared, excluded=None, farthest=False):
    """The distance from each of a to its nearest or farthest in b; of ties, to the first."""
    apart = torch.cdist(a.detach(), b.detach(), compute_mode="donot_use_mm_for_euclid_dist")
    apart = -apart if farthest else apart
    if excluded is not None:
        apart[excluded] = torch.inf
    difference = a - b[apart.argmin(1)]
    return difference.square().sum(1) if squared else difference.norm(dim=1)


def triplet(x, labels, margin=0.2, soft=False, distance="euclidean"):
    same = labels[:, None] == labels
    positives = same & ~torch.eye(len(x), dtype=torch.bool)
    anchors = positives.any(1) & (~same).any(1)
    x = F.normalize(x, eps=1e-300) * 0.5**0.5 if distance == "cosine" else x
    squared = distance != "euclidean"
    gap = _pick(x, x, squared, ~positives, farthest=True) - _pick(x, x, squared, same)
    return (F.softplus(gap) if soft else F.relu(gap + margin))[anchors].sum() / max(
        anchors.sum(), 1
    )


def nearest(points, reference, squared=False):
    return _pick(points, reference, squared).mean()


def chamfer(a, b, squared=True):
    return nearest(a, b, squared) + nearest(b, a, squared)


def value_and_gradients(loss, *arguments, device="cpu", dtype=None):
    """Runs `loss` on copies of the arguments, and returns the results on the host."""
    copies = [
        tensor.detach().to(device, dtype).requires_grad_()
        if tensor.is_floating_point()
        else tensor.to(device)
        for tensor in arguments
    ]
    value = loss(*copies)
    assert value.device.type == device
    gradients = torch.autograd.grad(value, [copy for copy in copies if copy.requires_grad])
    return [result.detach().cpu() for result in (value, *gradients)]


def assert_near(found, expected, tolerance=1e-4):
    """Each result is within `tolerance` of its counterpart's largest entry."""
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours.double() - theirs).abs().max() <= tolerance * theirs.abs().max()


def assert_agrees(loss, definition, *arguments, device="cpu", tolerance=1e-4):
    assert_near(
        value_and_gradients(loss, *arguments, device=device),
        value_and_gradients(definition, *arguments, dtype=torch.float64),
        tolerance,
    )

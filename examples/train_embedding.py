"""Learns an embedding with the batch-hard triplet loss, from made-up "photos" of people.

Lighting changes a photo more than identity does, so raw photos are poor at telling people apart.
The score is taken on people who are not in the training set.
"""

import torch
from torch import nn

from stepdoctor.losses import batch_hard_triplet_loss

TRAITS, PIXELS = 8, 32


def photograph(faces, camera, each):
    people = torch.arange(len(faces)).repeat_interleave(each)
    traits = faces[people] + 0.2 * torch.randn(len(people), TRAITS)
    lighting = 1.5 * torch.randn(len(people), PIXELS - TRAITS)
    return torch.cat([traits, lighting], dim=1) @ camera, people


@torch.no_grad()
def recall(encoder, photos, people):
    """How often a photo's nearest neighbour shows the same person."""
    codes = encoder(photos)
    nearest = torch.cdist(codes, codes).fill_diagonal_(torch.inf).argmin(dim=1)
    return (people[nearest] == people).float().mean().item()


def main():
    torch.manual_seed(0)
    camera = torch.linalg.qr(torch.randn(PIXELS, PIXELS)).Q
    faces = torch.randn(500, TRAITS)
    strangers = photograph(torch.randn(50, TRAITS), camera, each=4)
    encoder = nn.Sequential(nn.Linear(PIXELS, 64), nn.ReLU(), nn.Linear(64, 16))
    optimizer = torch.optim.Adam(encoder.parameters(), lr=5e-3)

    before = recall(encoder, *strangers)
    for step in range(300):
        # Several photos of each person, so that every row has a positive.
        photos, people = photograph(faces[torch.randperm(len(faces))[:16]], camera, each=4)
        loss = batch_hard_triplet_loss(encoder(photos), people)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}")
    after = recall(encoder, *strangers)
    print(f"nearest photo shows the same person: {before:.0%} before, {after:.0%} after")
    return before, after


if __name__ == "__main__":
    main()

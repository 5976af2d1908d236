"""Trains a WGAN with a gradient penalty to draw points on a ring."""

import torch
from torch import nn

from stepdoctor.losses import chamfer_loss, gradient_penalty

BATCH, NOISE, CRITIC_STEPS = 128, 4, 3


def ring(count):
    directions = nn.functional.normalize(torch.randn(count, 2))
    return 2 * directions + 0.05 * torch.randn(count, 2)


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


@torch.no_grad()
def distance_to_ring(generator):
    """The Chamfer distance is low only if the samples both lie on the ring and cover it."""
    return chamfer_loss(generator(torch.randn(1000, NOISE)), ring(1000)).item()


def main():
    torch.manual_seed(0)
    generator, critic = network(NOISE, 2), network(2, 1)
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.9))
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=3e-3, betas=(0.5, 0.9))

    before = distance_to_ring(generator)
    for step in range(300):
        for _ in range(CRITIC_STEPS):
            real, fake = ring(BATCH), generator(torch.randn(BATCH, NOISE)).detach()
            gap = critic(real).mean() - critic(fake).mean()
            critic_loss = 10 * gradient_penalty(critic, real, fake, one_sided=True) - gap
            critic_optimizer.zero_grad()
            critic_loss.backward()
            critic_optimizer.step()

        generator_loss = -critic(generator(torch.randn(BATCH, NOISE))).mean()
        generator_optimizer.zero_grad()
        generator_loss.backward()
        generator_optimizer.step()
        if step % 50 == 0:
            print(f"step {step:3}  critic's gap {gap.item():.3f}")
    after = distance_to_ring(generator)
    print(f"Chamfer distance to the ring: {before:.3f} before, {after:.3f} after")
    return before, after


if __name__ == "__main__":
    main()

"""Trains on batches that are too large for the GPU, with the whole batch's gradient.

Run it on a virtual GPU of 16 MiB:

    stepdoctor run --gpu 16MiB examples/split_backward.py
"""

import torch
import torch.nn.functional as F
from torch import nn

import stepdoctor

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 50))
model.cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


def make_batch(rows):
    """Each token's label is the next number. Padding is labelled -100, so rows differ in length."""
    tokens = torch.randint(50, (rows, 32))
    padding = torch.arange(32) >= torch.randint(4, 33, (rows, 1))
    return tokens, ((tokens + 1) % 50).masked_fill(padding, -100)


def loss_fn(tokens, labels):
    scores = model(tokens.cuda())
    return F.cross_entropy(scores.flatten(0, 1), labels.cuda().flatten())


most = stepdoctor.find_batch_size(model, loss_fn, *make_batch(2), optimizer=optimizer)
print(f"{most} rows fit at once; training on 128")

backward = stepdoctor.SplitBackward(model)
for step in range(12):
    optimizer.zero_grad()
    loss = backward(loss_fn, *make_batch(128))
    optimizer.step()
    if step % 4 == 3:
        print(f"step {step}: loss {loss.item():.3f}")

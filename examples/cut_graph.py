"""A script with one mistake. It runs without complaint, and learns nothing.

stepdoctor run examples/cut_graph.py
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for step in range(60):
    readings = torch.randn(64, 10)
    wanted = readings[:, :2] * 3
    forecast = model(readings)
    errors = [F.mse_loss(forecast[:, day], wanted[:, day]) for day in range(2)]
    loss = torch.tensor(errors, requires_grad=True).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.2f}")

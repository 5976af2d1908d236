"""A classifier that does not learn. To find out why: stepdoctor examine wrong_temperature.py"""

import torch
import torch.nn.functional as F
from torch import nn

TEMPERATURE = 200.0

torch.manual_seed(0)
centres, labels = torch.randn(4, 10), torch.randint(4, (2000,))
rows = centres[labels] + 0.7 * torch.randn(2000, 10)
model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, weight_decay=1e-4)

for _ in range(150):
    batch = torch.randint(len(rows), (32,))
    loss = F.cross_entropy(model(rows[batch]) / TEMPERATURE, labels[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

"""How much longer a training step takes on the virtual GPU than on the plain CPU.

    OMP_NUM_THREADS=1 python benchmarks/virtual_gpu.py

Rounds of each alternate, and the ratio is the median over the rounds, in process CPU time.
"""

import statistics
import time
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn

import stepdoctor

ROUNDS = 15
STEPS = 10
TARGET = 2.0


def mlp():
    layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*layers), torch.randn(32, 64)


def cnn():
    layers = []
    for inputs, outputs in ((3, 16), (16, 32), (32, 32)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    return nn.Sequential(*layers, *head), torch.randn(16, 3, 16, 16)


def transformer(width=64):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2)
    head = [nn.Flatten(), nn.Linear(32 * width, 10)]
    return nn.Sequential(nn.Embedding(100, width), encoder, *head), torch.randint(100, (8, 32))


def wider_transformer():
    return transformer(width=128)


def seconds_per_step(build, device):
    with stepdoctor.virtual_gpu("t4") if device == "cuda" else nullcontext():
        torch.manual_seed(0)
        model, inputs = build()
        labels = torch.randint(10, inputs.shape[:1])
        optimizer = torch.optim.Adam(model.to(device).parameters())

        def step():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            return loss.item()

        step()
        start = time.process_time()
        for _ in range(STEPS):
            step()
        return (time.process_time() - start) / STEPS


def main():
    print(f"torch {torch.__version__}, {torch.get_num_threads()} thread(s)")
    print(f"{'model':18} {'plain':>9} {'virtual':>9} {'ratio':>6}")
    for build in (mlp, cnn, transformer, wider_transformer):
        rounds = [
            (seconds_per_step(build, "cpu"), seconds_per_step(build, "cuda")) for _ in range(ROUNDS)
        ]
        plain, virtual = (statistics.median(times) * 1000 for times in zip(*rounds, strict=True))
        ratio = statistics.median(on_gpu / on_cpu for on_cpu, on_gpu in rounds)
        verdict = "" if build is mlp else f"  {'meets' if ratio <= TARGET else 'MISSES'} {TARGET}"
        print(f"{build.__name__:18} {plain:6.2f} ms {virtual:6.2f} ms {ratio:6.2f}{verdict}")


if __name__ == "__main__":
    main()

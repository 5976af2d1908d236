"""The cost of what `stepdoctor compare` records in every step, beside torch's DebugMode.

    python benchmarks/compare.py [--rounds N] [--long-steps N]

The first table is CPU time over a plain run's, from step 10 on. The runs take turns on one core.
The second is the memory and disk that a long recording takes.
"""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import psutil
import torch
import turns
from torch import nn
from torch.utils._debug_mode import DebugMode
from workloads import WORKLOADS, trainer

from stepdoctor.experiments.compare.recording.process import start
from stepdoctor.experiments.compare.records import Plan

FIRST_TIMED_STEP, STEPS_IN_TURN = 10, 5


def wide_mlp() -> Callable[[], None]:
    """The worst case for marks: 2 million weights to read, and few rows to compute."""
    model = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 10))
    return trainer(model, lambda: (torch.randn(16, 1024), torch.randint(10, (16,))))


STEPS = {"mlp": 1000, "cnn": 200, "transformer": 150, "wide mlp": 60}


@contextlib.contextmanager
def recorded() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        with start(Plan(folder)):
            yield
        assert any(Path(folder).glob("*.marks")), "nothing was recorded"


@contextlib.contextmanager
def debug_mode() -> Iterator[None]:
    with DebugMode(record_output=False), DebugMode.log_tensor_hashes():
        yield


def train(build: Callable[[], Callable[[], None]], steps: int, after: Callable[[], None]) -> None:
    step = build()
    for _ in range(steps):
        step()
        after()


def times(rounds: int) -> None:
    del turns.CONTENDERS["watched"]
    turns.CONTENDERS.update({"compare": recorded, "DebugMode": debug_mode})
    names = list(turns.CONTENDERS)[1:]
    turns.print_heading("Time, over a plain run's", "model", "plain step", *names)
    for name, build in {**WORKLOADS, "wide mlp": wide_mlp}.items():
        work = partial(train, build, STEPS[name])
        costs = [turns.compare(work, FIRST_TIMED_STEP, STEPS_IN_TURN) for _ in range(rounds)]
        step = turns.mean(costs, "plain").seconds / (STEPS[name] - FIRST_TIMED_STEP)
        turns.print_row([name, f"{step * 1e3:.2f} ms", *(turns.ratio(costs, n, 2) for n in names)])


def growth(steps: int) -> None:
    turns.print_heading("A long recording of the mlp", "steps", "resident memory", "disk")
    with tempfile.TemporaryDirectory() as folder, start(Plan(folder)):
        step = WORKLOADS["mlp"]()
        for done in range(1, steps + 1):
            step()
            if done in (steps // 100, steps // 10, steps):
                disk = sum(file.stat().st_size for file in Path(folder).iterdir())
                sizes = psutil.Process().memory_info().rss, disk
                turns.print_row([f"{done:,}", *(f"{size / 2**20:.1f} MiB" for size in sizes)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long-steps", type=int, default=100_000)
    arguments = parser.parse_args()
    WORKLOADS["mlp"]()()  # The first optimizer imports the compiler, which no fork should repeat.
    times(arguments.rounds)
    growth(arguments.long_steps)

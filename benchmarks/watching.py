"""The cost of watching, beside a plain run and `detect_anomaly`.

    python benchmarks/watching.py [time] [startup] [memory]

time     CPU time from step 50 on. The contenders take turns, round after round, in one process.
startup  CPU time that `stepdoctor run` adds to a script of ten steps.
memory   Peak resident memory, also at ten times the steps and ten times the layers.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import torch
from workloads import WORKLOADS

import stepdoctor

FIRST_TIMED_STEP = 50
SCRIPT = str(Path(__file__).with_name("workloads.py"))
CONTENDERS = {
    "plain": contextlib.nullcontext,
    "plain again": contextlib.nullcontext,
    "stepdoctor": stepdoctor.watch,
    "detect_anomaly": torch.autograd.detect_anomaly,
}


def timed_run(name: str, contender: str, steps: int) -> float:
    with CONTENDERS[contender]() as report:
        step = WORKLOADS[name]()
        for _ in range(FIRST_TIMED_STEP):
            step()
        start = time.process_time()
        for _ in range(steps):
            step()
        seconds = time.process_time() - start
    if contender == "stepdoctor":
        assert not report.findings and not report.disabled and report.steps > steps, report
    return seconds / steps


def measure_time(rounds: int) -> None:
    warnings.filterwarnings("ignore", "Anomaly Detection")
    print("time from step 50 on, as the median of each round's ratio to the plain run")
    for name, steps in (("mlp", 1000), ("cnn", 150), ("transformer", 100)):
        ratios: dict[str, list[float]] = {contender: [] for contender in CONTENDERS}
        plain = []
        for turn in range(rounds):
            order = [c for c in CONTENDERS if c != "detect_anomaly" or turn < 3]
            seconds = {c: timed_run(name, c, steps) for c in order[:: 1 if turn % 2 else -1]}
            plain.append(seconds["plain"])
            for contender in order:
                ratios[contender].append(seconds[contender] / seconds["plain"])
        cells = [f"{c} {statistics.median(r):.3f}" for c, r in ratios.items() if c != "plain"]
        print(f"  {name}, {statistics.median(plain) * 1e3:.2f} ms a step: {', '.join(cells)}")


def in_child(watched: bool, *arguments: object) -> tuple[float, float]:
    """CPU seconds and peak MiB of one run of the script."""
    launcher = ["-m", "stepdoctor", "run"] if watched else []
    command = [sys.executable, *launcher, SCRIPT, *map(str, arguments)]
    child = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def measure_startup(rounds: int) -> None:
    print("seconds added to a run of ten steps, as the median of the rounds")
    for name in WORKLOADS:
        added = [in_child(True, name, 10)[0] - in_child(False, name, 10)[0] for _ in range(rounds)]
        print(f"  {name}: {statistics.median(added):.2f}")


def measure_memory(rounds: int) -> None:
    print("peak MiB of the transformer, plain and watched")
    for steps, depth in ((100, 1), (1000, 1), (100, 10)):
        plain, watched = (in_child(w, "transformer", steps, depth)[1] for w in (False, True))
        print(f"  {steps} steps, {2 * depth} layers: {plain:.0f}, {watched:.0f}")


if __name__ == "__main__":
    parts = {"time": measure_time, "startup": measure_startup, "memory": measure_memory}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options.rounds)

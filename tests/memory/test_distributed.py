import os
import subprocess
import sys
from pathlib import Path


def test_two_ranks_of_which_one_runs_out(tmp_path):
    here = Path(__file__).parent
    path = os.pathsep.join(filter(None, [str(here.parent), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, here / "two_ranks.py", tmp_path / "store"],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("finished") == 2

"""A file is not found, because a launcher has changed the working folder.

## What it finds

A relative path that exists in the folder where the script was started, and not in the folder that
Hydra gave the job.

## Why it matters

The error names a file that is plainly there.

## Example

```diff
 import contextlib, tempfile, hydra
 from unittest.mock import patch
 __name__ = "__main__"  # As in a script of its own.
 @hydra.main(version_base=None)
 def main(config):
-    torch.load("weights.pt")  # found here
+    torch.load(hydra.utils.to_absolute_path("weights.pt"))
 with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
     torch.save(x, "weights.pt")
     with patch("sys.argv", ["train.py", "hydra.job.chdir=True"]):
         with patch.dict("os.environ", HYDRA_FULL_ERROR="1"):
             main()
```

## Lookalikes

A file that is in neither folder gets no finding.
"""

from stepdoctor.editing import Replace, part
from stepdoctor.facts import Crash, PathMissed, Setting
from stepdoctor.rules.base import Diagnosis, Rule, RuleOutput


class WorkingFolder(Rule):
    _path = ""

    def on_missed(self, event: PathMissed) -> None:
        self._path = event.path

    def on_crash(self, crash: Crash) -> RuleOutput:
        if self._path and crash.kind == "FileNotFoundError" and self._path in crash.message:
            yield Diagnosis(
                "error",
                crash.location,
                message=f"`{self._path}` is looked for in the job's own folder",
                label="a relative path",
                evidence=["it exists in the folder where the script was started"],
                fix="make the path absolute before the working folder changes",
                setting=Setting("relative_path", value=self._path),
                edits=[Replace(part(crash.location, 0), "hydra.utils.to_absolute_path($it)")],
            )

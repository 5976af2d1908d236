"""Python imports this at its start, so every process of a compared job records itself."""

import importlib.util
import os
import sys
from importlib.machinery import PathFinder

_HERE = os.path.dirname(__file__)
sys.path[:] = [folder for folder in sys.path if folder != _HERE]

# A checkout that is not installed is found only from here.
_spec = PathFinder.find_spec("stepdoctor", [_HERE.rsplit(os.sep, 5)[0]])
assert _spec and _spec.loader
sys.modules["stepdoctor"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["stepdoctor"])
importlib.import_module("stepdoctor.experiments.compare.recording.process").start_from_environment()

# The file of this name that ours hides.
if (_spec := PathFinder.find_spec("sitecustomize")) and _spec.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["sitecustomize"])

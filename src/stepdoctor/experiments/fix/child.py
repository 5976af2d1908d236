"""`python child.py JOB`, in the sandbox: a watched run that always starts from the same seeds."""

import os
import pickle
import sys
from contextlib import redirect_stderr
from types import ModuleType

SEED = 0


def main() -> None:
    if not sys.flags.safe_path:
        del sys.path[0]
    preloaded = frozenset(sys.modules)
    import random

    from stepdoctor.patching import Patches
    from stepdoctor.workers.worker import start_run

    with open(sys.argv[1], "rb") as job:
        script, options = pickle.load(job)
    # These come before the watch, which would take them for the script's. Its own seeds still hold.
    random.seed(SEED)
    patches = Patches()
    patches.when_imported("torch", lambda torch: torch.manual_seed(SEED))
    patches.when_imported("numpy.random", _seed_numpy)
    # A run prints to the stderr that it starts with. What is left there is the script's own.
    with redirect_stderr(open(os.devnull, "w")):  # Never closed: a logger may keep it.
        run = start_run(options)
    run.execute(script.program, preloaded)


def _seed_numpy(module: ModuleType) -> None:
    import random

    module.seed(SEED)
    # Where `default_rng()` gets its entropy.
    module.bit_generator.randbits = random.Random(SEED).getrandbits


if __name__ == "__main__":
    main()

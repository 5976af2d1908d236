"""`python -m` of this module runs a notebook, as `python` alone runs a script."""

import sys

from stepdoctor.runner.program import find_script

if __name__ == "__main__":
    find_script(*sys.argv[1:]).run(frozenset(sys.modules))

"""`python -m seg_uncertainty` is the `seg-uncertainty` command."""

import sys

from seg_uncertainty.cli import program

if __name__ == "__main__":
    sys.exit(program())

#!/usr/bin/env python
"""`seg-uncertainty train`, as a script."""

import sys

from seg_uncertainty.cli import script

if __name__ == "__main__":
    sys.exit(script("train"))

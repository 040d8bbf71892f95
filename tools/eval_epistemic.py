#!/usr/bin/env python
"""`seg-uncertainty evaluate`, or `predict` when no masks are given."""

import sys

from seg_uncertainty.cli import script

if __name__ == "__main__":
    sys.exit(script("evaluate", masks_optional=True))

#!/usr/bin/env python
"""`seg-uncertainty heatmaps`, as a script."""

import sys

from seg_uncertainty.cli import script

if __name__ == "__main__":
    sys.exit(script("heatmaps"))

#!/usr/bin/env python
"""`seg-uncertainty train`, as a script."""

import sys
from pathlib import Path

try:
    from seg_uncertainty.cli import script
except ModuleNotFoundError as error:
    checkout = Path(__file__).resolve().parents[1]
    sys.exit(
        f"error: this Python has no {error.name}; activate the environment that has seg-uncertainty, "
        f'or install it: "{sys.executable}" -m pip install --editable "{checkout}"'
    )

if __name__ == "__main__":
    sys.exit(script("train"))

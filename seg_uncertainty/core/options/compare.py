"""The settings of `compare`."""

from dataclasses import dataclass
from pathlib import Path

from seg_uncertainty.core.options.option import option


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    a: Path = option("A result folder of predict or evaluate: the baseline.")
    b: Path = option("The result folder that is held against it. Every difference is B less A.")
    out: Path = option("The folder for comparison.json and comparison.html. Its other files are left alone.")
    paired: bool | None = option(
        "Whether one name means one image in both folders. Default: true if they share at least half of the "
        "smaller one's names.",
        None,
    )

"""The command `compare`."""

from typing import Any

from seg_uncertainty.commands.command import command, loading_libraries
from seg_uncertainty.core.options.base import Options, option
from seg_uncertainty.core.options.values import File


class CompareOptions(Options):
    a: File = option("A result folder of predict or evaluate: the baseline.", kw_only=False)
    b: File = option("The result folder to compare with it. Every difference is B minus A.", kw_only=False)
    out: File = option("The folder for comparison.json and comparison.html. Its other files are left alone.")
    paired: bool | None = option(
        "Whether one name means one image in both folders. Default: true if they share at least half of the "
        "smaller one's names.",
        default=None,
    )
    overwrite: bool = option(
        "Replace those two files even if they are yours, or you have changed them.", default=False
    )


@command(CompareOptions, "Say which of two result folders is better, and by how much.")
def compare(options: CompareOptions) -> dict[str, Any]:
    """Say which of two result folders is better, write a page, and return the contents of comparison.json.

    >>> data = {"checkpoint": "run", "images": "images", "masks": "masks", "samples": 2}
    >>> first, second = (su.evaluate(**data, seed=seed, out=f"seed{seed}") for seed in (0, 1))
    >>> su.compare(first, second, out="compared")["basis"]
    'measured'
    """
    with loading_libraries():
        from seg_uncertainty.comparison.compare import compare_folders

    return compare_folders(options.a, options.b, options.out, options.paired, options.overwrite)

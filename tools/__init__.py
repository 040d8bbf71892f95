"""What the benchmarks, the studies and the makers of the manual share: a way to start, and tables."""

import argparse
import importlib
from collections.abc import Iterable, Mapping, Sequence


def launch(package: str, tools: Mapping[str, str], arguments: Sequence[str] | None = None) -> None:
    """Run the tool that the first argument names. `tools` says in a line what each one does.

    A tool is a module of `package` with `add_arguments(parser)` and `run(options)`. No other is imported.
    """
    program, text = f"python -m {package}", argparse.RawDescriptionHelpFormatter
    listing = "\n".join(f"  {name:16}{summary}" for name, summary in tools.items())
    chooser = argparse.ArgumentParser(program, epilog=f"tools:\n{listing}", formatter_class=text)
    chooser.add_argument("tool", choices=tools, metavar="TOOL")
    chooser.add_argument("rest", nargs=argparse.REMAINDER, metavar="...", help="see TOOL --help")
    chosen = chooser.parse_args(arguments)

    tool = importlib.import_module(f"{package}.{chosen.tool.replace('-', '_')}")
    parser = argparse.ArgumentParser(
        f"{program} {chosen.tool}", description=tool.__doc__, formatter_class=text
    )
    tool.add_arguments(parser)
    tool.run(parser.parse_args(chosen.rest))


def row(cells: Iterable[object]) -> None:
    """Print a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles: str) -> None:
    print()
    row(titles)
    row("---" for _ in titles)


def table(titles: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    header(*titles)
    for cells in rows:
        row(cells)

"""The command `ask`."""

from typing import Any, Literal

from seg_uncertainty.commands.command import command, loading_libraries
from seg_uncertainty.core.limits import MAX_QUESTIONS
from seg_uncertainty.core.options.base import Options, option
from seg_uncertainty.core.options.values import File


class AskOptions(Options):
    results: File = option("A result folder.", kw_only=False)
    count: int = option(
        "How many points to ask about, such as 300. A higher count adds questions to the check in --out.",
        ge=1,
        le=MAX_QUESTIONS,
    )
    out: File = option("The folder for the check. Its other files are left alone.")
    seed: int | None = option(
        "Decides the random draw. Default: 0, or that of the check.", default=None, ge=0
    )
    design: Literal["guided", "stratified"] | None = option(
        "guided asks most where errors are likely. stratified asks at random within each predicted class. "
        "Default: guided, unless the folder holds labels alone.",
        default=None,
    )


@command(AskOptions, "Draw points for a spot check, and write a page on which to name their classes.")
def ask(options: AskOptions) -> list[dict[str, Any]]:
    """Draw points for a person to name, write the page that asks, and return the rows of questions.csv.

    Where classes overlap, each has a check in a folder of its own, and the rows gain its `class`.

    >>> results = su.predict(checkpoint="run", images="images", out="results")
    >>> questions = su.ask(results, count=50, out="check")
    >>> len(questions), sorted(questions[0])
    (50, ['chance', 'id', 'name', 'x', 'y'])
    """
    with loading_libraries():
        from seg_uncertainty.spot_check.ask import ask_about

    return ask_about(options.results, options.out, options.count, options.seed, options.design)

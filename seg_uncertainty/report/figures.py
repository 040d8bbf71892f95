"""The one name, meaning and unit of each figure of a folder's quality, for the pages and the terminal."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FigureKind:
    """`title` is spelt as inside a sentence. Shares of pixels are in per cent, and all else is a decimal."""

    title: str
    meaning: str
    in_percent: bool = False

    @property
    def heading(self) -> str:
        return self.title if self.title.startswith("mIoU") else self.title[0].upper() + self.title[1:]

    def written(self, value: float | None, digits: int = 3) -> str:
        if value is None:
            return "–"
        return f"{value:z.{digits - 2}%}" if self.in_percent else f"{value:z.{digits}f}"


_RANGE = "from 0 for none to 1 for a perfect match"

# By their keys in metrics.json and estimate.json.
FIGURES = {
    "miou": FigureKind(
        "mIoU", f"The overlap of each class with the truth (IoU), {_RANGE}, averaged over the classes."
    ),
    "mean_dice": FigureKind(
        "mean Dice", "The mean over the classes of Dice, a measure of overlap that is more lenient than IoU."
    ),
    "foreground_dice": FigureKind(
        "foreground Dice", f"The overlap with the truth of the classes other than the background, {_RANGE}."
    ),
    "pixel_accuracy": FigureKind(
        "pixel accuracy", "The share of the pixels that are right. Large classes decide it.", in_percent=True
    ),
    "class_accuracy": FigureKind(
        "class accuracy", "The share of each class that is found, averaged over the classes.", in_percent=True
    ),
    "ece": FigureKind("ECE", "The mean gap between the network's confidence and its accuracy. 0 is best."),
    "nll": FigureKind("NLL", "The negative logarithm of the probability of the true class. 0 is best."),
    "brier": FigureKind("Brier score", "The squared error of the probabilities. 0 is best."),
}

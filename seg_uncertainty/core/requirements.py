"""What `--require` asks of a run's figures, such as miou>=0.5."""

import math
import operator
import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.values import fold

ESTIMATED = ("miou", "mean_dice", "pixel_accuracy", "foreground_dice")
# The figures at the top of metrics.json, and the highest value of each.
_HIGHEST = dict.fromkeys((*ESTIMATED, "class_accuracy", "ece"), 1.0)
_HIGHEST |= {"brier": 2.0, "nll": math.inf}
_SIGNS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}
_OTHER_SIGNS = str.maketrans({"≥": ">=", "⩾": ">=", "≧": ">=", "≤": "<=", "⩽": "<=", "≦": "<="})
_FORM = re.compile(r"([^<>=]+)([<>]=?)([^<>=]+)")
_NUMBER = re.compile(r"([+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,2})?) ?(%?)", re.IGNORECASE)


@dataclass(frozen=True)
class Requirement:
    """A bound on one of a folder's figures."""

    figure: str
    sign: str
    bound: float

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        def wrong(cause: str) -> InputError:
            return InputError(f"--require {text[:60]!r} {cause}")

        spelt = " ".join(unicodedata.normalize("NFKC", text).translate(_OTHER_SIGNS).split())
        # cmd.exe passes single quotes on.
        if not (form := _FORM.fullmatch(re.sub(r"(?<=[<>]) =", "=", spelt.strip("'\"‘’“”")))):
            raise wrong("must be one figure, then >= or <=, then a number, all in quotes: 'miou>=0.5'")
        name, sign, number = (part.strip() for part in form.groups())
        if (figure := {fold(each): each for each in _HIGHEST}.get(fold(name))) is None:
            raise wrong(f"names no figure that we know; choose from {', '.join(_HIGHEST)}")
        if re.fullmatch(r"\d*,\d+ ?%?", number):
            raise wrong(f"has a decimal comma; write a point, as in {number.replace(',', '.'):.20}")
        if not (found := _NUMBER.fullmatch(number[:60])) or len(number) > 60:
            raise wrong("must end in a number, such as 0.5 or 50%")
        bound = float(Decimal(found[1]) / (100 if found[2] else 1))
        if not 0 <= bound <= _HIGHEST[figure]:
            raise wrong(f"is outside the range of {figure}, 0 to {_HIGHEST[figure]:g}; write 0.5 or 50%")
        return cls(figure, sign, bound)

    def allows(self, value: float) -> bool:
        return _SIGNS[self.sign](value, self.bound)

    def __str__(self) -> str:
        return f"{self.figure} {self.sign} {self.bound:.12g}"

"""Resizing as a Hugging Face processor does it, which takes more to describe than one size."""

from collections.abc import Sequence
from dataclasses import dataclass

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.limits import MAX_RESIZE
from seg_uncertainty.core.normalization import Normalization


@dataclass(frozen=True, kw_only=True)
class ResizeRule:
    """Gives each picture its size. It has either `sides` or a `shortest` side.

    Attributes:
        sides: The height and width of every picture.
        shortest: The length that a picture's shorter side is brought to. Its proportions are kept.
        longest: The most that its longer side may then be.
        multiple: Both sides are then stretched to the next multiple of this.
        cubic: Whether pixels are interpolated cubically, and not linearly.
        rounds_under: Pixels that this normalisation made from 8 bits are resized in 8 bits, and so rounded.
    """

    sides: tuple[int, ...] | None = None
    shortest: int | None = None
    longest: int | None = None
    multiple: int = 1
    cubic: bool = False
    rounds_under: Normalization | None = None

    def __post_init__(self) -> None:
        if self.sides is not None:
            object.__setattr__(self, "sides", tuple(self.sides))
        if self.rounds_under is not None:
            object.__setattr__(self, "rounds_under", Normalization.of(self.rounds_under))
        lengths = [*(self.sides or [self.shortest]), self.longest or 1, self.multiple]
        are_lengths = all(type(length) is int and 1 <= length <= MAX_RESIZE for length in lengths)
        if not are_lengths or (self.sides is not None and len(self.sides) != 2):
            raise InputError(f"a picture's size takes two sides or its shortest, from 1 to {MAX_RESIZE:,}")

    def sides_at(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The height and width for a picture of this shape."""
        sides = self.sides or self._in_proportion(*shape[:2])
        return tuple(side + -side % self.multiple for side in sides)

    def simplified(self) -> "Resize":
        """Its sides, if they say all of it but for rounding."""
        return self.sides_at(self.sides) if self.sides and not self.cubic else self

    def _in_proportion(self, height: int, width: int) -> tuple[int, int]:
        """Rounded as Transformers rounds, since a pixel more can add a row of patches."""
        assert self.shortest is not None
        short, long = sorted((height, width))
        exact: float = self.shortest
        if self.longest and long / short * exact > self.longest:
            exact = self.longest * short / long
        if round(exact) == short:
            return height, width
        short, long = max(1, round(exact)), max(1, int(exact * long / short))
        return (short, long) if height <= width else (long, short)

    def __str__(self) -> str:
        sides = fixed_sides(self)
        parts = ["×".join(map(str, sides)) if sides else f"a shorter side of {self.shortest}"]
        if self.longest:
            parts.append(f"a longer side of at most {self.longest}")
        if self.multiple > 1 and not sides:
            parts.append(f"in multiples of {self.multiple}")
        if self.cubic:
            parts.append("cubically")
        return ", ".join(parts)


# A side for each axis, or a rule.
Resize = tuple[int, ...] | ResizeRule


def sides_at(resize: Resize, shape: Sequence[int]) -> tuple[int, ...]:
    """The sides that an input of this shape is resized to."""
    return resize.sides_at(shape) if isinstance(resize, ResizeRule) else resize


def fixed_sides(resize: Resize | None) -> tuple[int, ...] | None:
    """The sides that every input is resized to, if they are the same for all."""
    if isinstance(resize, ResizeRule):
        return resize.sides and resize.sides_at(resize.sides)
    return resize or None

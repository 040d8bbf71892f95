"""Adding a network's outputs up into the user's classes."""

import hashlib
import json
import shlex
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

# As an output, it stands for all that no other row names.
REST = "*"
# A class that has no output gets a logit this far below the best, as logits must be finite.
_NEVER = 30.0
_MOST_OFFERED = 40


@dataclass(frozen=True)
class ClassMap:
    """Which class each output belongs to.

    Attributes:
        rows: An output, by its index or name, and the id of its class. None drops the output.
        classes: The user's.
        ignore: Their void label.
    """

    rows: tuple[tuple[str, int | None], ...]
    classes: ClassTable
    ignore: int | None = None

    def __post_init__(self) -> None:
        used = {id for _, id in self.rows if id is not None}
        if unknown := used - {*self.classes.ids}:
            raise InputError(f"the class map gives the id {min(unknown)}, which --classes lacks")

    def for_outputs(self, outputs: ClassTable) -> Self:
        """With one row for each of a network's outputs, in their order. Only then can it be applied."""
        if outputs.overlap:
            raise InputError("the outputs of overlapping classes do not add up, so leave out --class-map")
        named = dict(self.rows)
        found: dict[int, int | None] = {}
        for output, id in self.rows:
            if output != REST and found.setdefault(index := _index_of(output, outputs), id) != id:
                raise InputError(f"the class map gives the output {_both(index, outputs)} to two classes")
        missing = [index for index in range(len(outputs)) if index not in found]
        if missing and REST not in named:
            listed = ", ".join(_both(index, outputs) for index in missing[:10])
            raise InputError(
                f"the class map lacks {len(missing)} of the {len(outputs)} outputs ({listed}); give each a "
                f"class, or none to drop it. A row for the output {REST} stands for all the rest"
            )
        found |= dict.fromkeys(missing, named.get(REST))
        if len({*found.values()} - {None}) < 2:
            raise InputError("the class map must give outputs to two classes or more")
        return replace(self, rows=tuple((str(index), found[index]) for index in range(len(outputs))))

    @property
    def groups(self) -> list[list[int]]:
        """The outputs of each class."""
        return [[int(output) for output, id in self.rows if id == own] for own in self.classes.ids]

    @property
    def summary(self) -> str:
        dropped = sum(id is None for _, id in self.rows)
        text = (
            f"the class map uses {len(self.rows) - dropped} of the network's {len(self.rows)} outputs, for "
            f"{len(self.classes)} classes"
        )
        lacking = [name for name, group in zip(self.classes, self.groups, strict=True) if not group]
        return f"{text}; no output gives {', '.join(lacking):.200}" if lacking else text

    def add_up(self, logits: "Tensor") -> "Tensor":
        """`(N, classes, *spatial)` logits, whose softmax is the summed probabilities, scaled to sum to 1."""
        import torch

        if logits.shape[1] != len(self.rows):
            raise InputError(
                f"the network has {logits.shape[1]} outputs, and the class map {len(self.rows)}; use the "
                "network that it was made for"
            )
        groups = self.groups
        sums = {
            channel: logits[:, group].logsumexp(dim=1) if len(group) > 1 else logits[:, group[0]]
            for channel, group in enumerate(groups)
            if group
        }
        if len(sums) < len(groups):
            never = torch.stack(list(sums.values())).amax(dim=0) - _NEVER
            sums = dict.fromkeys(range(len(groups)), never) | sums
        return torch.stack(list(sums.values()), dim=1)

    @property
    def checksum(self) -> str:
        """Of what it does to the probabilities. The classes' names and colours do not count."""
        return hashlib.sha256(json.dumps([self.rows, self.classes.ids]).encode()).hexdigest()[:16]

    def to_json(self) -> dict[str, Any]:
        rows = [list(row) for row in self.rows]
        return {"rows": rows, "classes": self.classes.to_json(), "ignore_index": self.ignore}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        rows = tuple((str(output), None if id is None else int(id)) for output, id in stored["rows"])
        ignore = None if stored["ignore_index"] is None else int(stored["ignore_index"])
        return cls(rows, ClassTable.from_json(stored["classes"]), ignore)


def place_of(name: str, names: Sequence[str]) -> int | None:
    """As it is spelt, or else whatever its case, spaces and punctuation, if only one name is like that."""
    if name in names:
        return names.index(name)
    alike = [
        place for place, other in enumerate(names) if _letters(name) and _letters(other) == _letters(name)
    ]
    return alike[0] if len(alike) == 1 else None


def offered_map(outputs: ClassTable, classes: ClassTable) -> str:
    """A sentence with a class map to start from, in which the names that match are filled in."""
    has_names = _has_names(outputs)
    matched, open_rows = [], []
    for index, name in enumerate(outputs):
        output = name if has_names and _fits_a_pair(name) else index
        place = place_of(name, classes.names) if has_names else None
        if place is None:
            open_rows.append(f"{output}=?")
        else:
            matched.append(
                f"{output}={classes[place] if _fits_a_pair(classes[place]) else classes.ids[place]}"
            )
    rows = [*matched, *(open_rows if len(open_rows) <= _MOST_OFFERED else [f"{REST}=?"])]
    return (
        f"or add its outputs up into your classes, starting from --class-map {shlex.quote(','.join(rows))}. "
        "In place of each ? put a class, or nothing to drop that output. A CSV file with the columns output "
        "and class does the same"
    )


def _index_of(output: str, outputs: ClassTable) -> int:
    is_number = output.isdecimal() and len(output) < 10
    index = int(output) if is_number else place_of(output, outputs.names)
    if index is not None and index < len(outputs):
        return index
    advice = f"give an index from 0 to {len(outputs) - 1}"
    if _has_names(outputs):
        advice += f", or one of its names ({', '.join(outputs):.300})"
    elif not is_number:
        advice = f"its outputs have no names, so {advice}"
    raise InputError(f"the class map names the output {output[:60]!r}, which the network lacks; {advice}")


def _has_names(outputs: ClassTable) -> bool:
    return outputs.names != ClassTable.of(len(outputs)).names


def _both(index: int, outputs: ClassTable) -> str:
    return str(index) if outputs[index] == f"class_{index}" else f"{index} {outputs[index]}"


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))


def _fits_a_pair(name: str) -> bool:
    return not ({*name} & {*",=?*"} or name.isdecimal())

"""How channel indices are written: as the user's class ids, with one more value for no-data."""

import numpy as np

from seg_uncertainty.core.classes import VOID, ClassTable, Color


class LabelCode:
    """Turns labels into class ids. `void` is the user's if files can hold it, else the highest free one."""

    def __init__(self, classes: ClassTable, ignore_index: int | None) -> None:
        self.classes = classes
        taken = set(classes.ids)
        top = 255 if max(taken) <= 255 and len(taken) <= 255 else 65535
        wanted = [] if ignore_index is None or not 0 <= ignore_index <= top else [ignore_index]
        self.void = next(value for value in (*wanted, *range(top, -1, -1)) if value not in taken)
        # VOID is -1, so it picks the last entry.
        self._ids = np.array([*classes.ids, self.void], np.uint8 if top == 255 else np.uint16)
        self.dtype = self._ids.dtype
        self.colors: dict[int, Color] = dict(zip(classes.ids, classes.palette, strict=True))

    def encode(self, labels: np.ndarray) -> np.ndarray:
        return self._ids.take(labels)

    def decode(self, ids: np.ndarray) -> np.ndarray:
        labels = np.full(2**16, VOID, np.int16)
        labels[list(self.classes.ids)] = np.arange(len(self.classes))
        return labels.take(ids)

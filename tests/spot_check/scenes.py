"""Small scenes whose truth is known, and people who answer from it."""

import csv
from pathlib import Path

import numpy as np

CLASSES = {0: "background", 3: "=cat <b>", 7: "dog"}
NAMES = ("007", "a, b", "-c")


def scene(seed):
    """An image, its mask with a void strip, and probabilities whose objects lie two pixels off."""
    channels = np.zeros((40, 56), int)
    channels[5 + seed : 22, 6:24], channels[24:36, 30 + seed : 50] = 1, 2
    mask = np.array(list(CLASSES), np.uint8)[channels]
    mask[:, :4] = 255
    sureness = np.random.default_rng(seed).uniform(0.6, 1, channels.shape)
    is_mapped = np.roll(channels, 2, axis=1) == np.arange(3)[:, None, None]
    probabilities = np.where(is_mapped, sureness, (1 - sureness) / 2).astype(np.float32)
    return np.uint8([[20, 20, 20], [220, 30, 30], [30, 30, 220]])[channels], mask, probabilities


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows, **dialect):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def true_answers(check="check"):
    """The rows of questions.csv, each with the id that its mask holds."""
    masks = {name: scene(seed)[1] for seed, name in enumerate(NAMES)}
    rows = read_rows(Path(check, "questions.csv"))
    return [row | {"answer": masks[row["name"].lstrip("'")][int(row["y"]), int(row["x"])]} for row in rows]

"""Seeded damage to a JSON value, to test parsers. `SEG_UNCERTAINTY_FUZZ=100` runs 100 times as many."""

import copy
import os
import random
from contextlib import contextmanager

from seg_uncertainty import SegUncertaintyError

ODD = (
    *(None, True, False, 0, 1, -1, 2, 255, 2**16, 2**31, 10**30, 10**400),
    *(0.5, -0.5, 1e-320, 1e308, float("inf"), float("nan")),
    *("", " ", "x", "1", "two\nlines", "é\0", "../up", "long" * 300),
    *([], [None], [1], [-1, 0], [[]], ["x", "y"], [0.5, 1, 2], [{}], {}, {"x": 1}, {"": None}),
)


def mutations(value, count, seed=0):
    """`count` copies of `value`, each with a part or two replaced, removed, repeated or nested."""
    for number in range(count * int(os.environ.get("SEG_UNCERTAINTY_FUZZ", "1"))):
        rng, root = random.Random(f"{seed} {number}"), [copy.deepcopy(value)]
        for _ in range(rng.choice((1, 1, 1, 2))):
            _mutate(root, rng)
        yield root[0]


@contextmanager
def result_or_one_line(given):
    """The block may end well or in an error of ours, of one line. Anything else fails, and shows `given`."""
    try:
        yield
    except SegUncertaintyError as error:
        assert len(str(error).splitlines()) == 1, f"{str(error)!r} for {given!r}"
    except Exception as error:
        error.add_note(f"for {given!r}")
        raise


def _mutate(root, rng):
    holder, key = _place(root, rng)
    action = rng.random()
    if action < 0.15 and holder is not root:
        del holder[key]
    elif action < 0.25 and holder is not root:
        if isinstance(holder, list):
            holder.append(copy.deepcopy(holder[key]))
        else:
            holder[rng.choice((key.upper(), f"{key}\n", "x"))] = copy.deepcopy(holder[key])
    elif action < 0.3:
        holder[key] = rng.choice(([holder[key]], {"x": holder[key]}, str(holder[key])))
    else:
        holder[key] = copy.deepcopy(rng.choice(ODD))


def _place(root, rng):
    """A container and a key in it. Going down at random keeps long lists from taking most of the draws."""
    holder, key = root, 0
    while isinstance(inner := holder[key], dict | list) and inner:
        if rng.random() < (0.02 if holder is root else 0.25):
            break
        holder, key = inner, rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
    return holder, key

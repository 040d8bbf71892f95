"""Tables that cannot be read, or could be read in two ways, say so."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.cli import main
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.classes import read_classes
from seg_uncertainty.data.label_map import read_label_map


def nnunet_table(folder, labels):
    description = {"channel_names": {"0": "CT"}, "labels": {"background": 0, **labels}, "numTraining": 2}
    (folder / "dataset.json").write_text(json.dumps(description))
    return str(folder / "dataset.json")


@pytest.mark.parametrize(
    "labels",
    [
        {"organ": [1, 2, 3], "core": [2, 3], "rim": 3},
        {"organ": [1, 2, 3], "rim": 3},  # as long as a colour
        {"rim": 2, "organ": [1, 2]},
    ],
)
def test_nnunet_regions_are_overlapping_classes_in_the_files_order(tmp_path, labels):
    table, _ = read_classes(nnunet_table(tmp_path, labels))
    assert table.overlap and table.names == tuple(labels)
    assert table.regions == tuple(tuple(ids) if isinstance(ids, list) else (ids,) for ids in labels.values())


def test_nnunet_labels_and_colours_under_labels_are_no_regions(tmp_path):
    table, void = read_classes(nnunet_table(tmp_path, {"organ": 1, "ignore": 2}))
    assert (table.names, void) == (("background", "organ"), 2)
    (tmp_path / "colours.json").write_text(json.dumps({"labels": {"a": [0, 0, 0], "b": [1, 2, 3]}}))
    assert read_classes(str(tmp_path / "colours.json"))[0].colors == ((0, 0, 0), (1, 2, 3))


def brightest_channel():
    network = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.Dropout(0.1))
    network[0].weight.data = 9 * torch.eye(3)[..., None, None]
    return network


@pytest.mark.parametrize(
    ("stored_ids", "classes", "ignore", "ids"),
    [
        (None, "3", 0, None),
        (None, "3", 1, None),
        ((0, 1, 2), "3", 0, None),
        ((1, 2, 3), "3", 0, [1, 2, 3]),
        (None, "unlabeled,a,b", 0, [0, 1, 2]),
        (None, "void,a,b,c", 0, [1, 2, 3]),
        (None, "3", 3, [0, 1, 2]),
    ],
)
def test_a_count_that_may_shift_the_ids_is_refused(tmp_path, capsys, stored_ids, classes, ignore, ids):
    weights, images, out = tmp_path / "weights", tmp_path / "images", tmp_path / "out"
    if stored_ids:
        table = dict(zip(stored_ids, "abc", strict=True))
        su.save_checkpoint(brightest_channel(), weights, classes=table, normalization="unit")
    else:
        torch.save(brightest_channel().state_dict(), weights)
    images.mkdir()
    Image.fromarray(255 * np.eye(3, dtype=np.uint8)[None]).save(images / "a.png")
    flags = ["--checkpoint", weights, "--model-factory", f"{__file__}:brightest_channel", "--no-plan"]
    flags += ["--images", images, "--out", out, "--samples", 4, "--classes", classes, "--ignore", ignore]
    status = main(["predict", *flags])
    if ids is None:
        assert status == 1 and f"has an output for {ignore}" in capsys.readouterr().err
        return
    assert status == 0
    with Image.open(out / "labels/a.png") as labels:
        assert np.asarray(labels).tolist() == [ids]


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (read_classes, 'Legend\nid,name,color\n0,sky,#000000\n1,"road 2",#804000\n'),
        (read_classes, "0 0 0 sky\n128 64 0 grade 2\n1 2 3\tland (bare)\n"),
        (read_classes, '{"labels": {"a": 0, "b": {"id": 1, "color": [1, 2, 3]}}}'),
        (read_classes, '{"names": ["a", "b"], "ids": [0, 1], "colors": null}'),
        (read_label_map, "from;to\n7;0\n8-9;1\n*;void\n"),
        (read_label_map, '{"7": 0, "*": "keep"}'),
    ],
)
def test_a_damaged_table_gives_a_result_or_one_line(tmp_path, read, text):
    rng, path, results = random.Random(0), tmp_path / "table", 0
    pieces = [
        b"",
        b"[]",
        b"{}",
        b"null",
        b"1e999",
        b"\xff",
        *(bytes([c]) for c in b' ,;\t\r\n"#:[]{}()-.07a\0'),
    ]
    for _ in range(300):
        content = bytearray(text.encode())
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(content))
            content[start : start + rng.randrange(4)] = rng.choice(pieces)
        path.write_bytes(content)
        try:
            read(str(path))
            results += 1
        except InputError as error:
            assert str(path) in str(error) and "\n" not in str(error), content
    assert 0 < results < 300

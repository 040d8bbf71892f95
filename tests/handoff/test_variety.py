import numpy as np
import pytest
from PIL import Image

import seg_uncertainty as su
from tests.handoff.made_up import blocks, picture, results_of
from tests.second_opinion.encoders import tiny_encoder


def names(results, count, **options):
    rows = su.select(results, count=count, varied=True, out=results.path.parent / "next", **options)
    return [row["name"] for row in rows]


def test_a_varied_choice_has_each_look_and_the_rare_class_whatever_the_doubt(tmp_path):
    plain, rare = np.zeros((2, 32, 48), int)
    rare[:4, :4] = 1
    inputs = [(picture(tmp_path, f"common{n}", blocks(0)), 0.9, plain) for n in range(5)]
    inputs += [(picture(tmp_path, "other", blocks(1)), 0.1, plain)]
    inputs += [(picture(tmp_path, "rare", blocks(0)), 0.1, rare)]
    results = results_of(tmp_path / "results", inputs)
    assert names(results, 2) == ["rare", "other"]
    (tmp_path / "marks.csv").write_text("name,mark\ncommon3,fix\n")
    assert names(results, 1, marks=tmp_path / "marks.csv") == ["common3"]


@pytest.mark.slow
def test_the_encoders_features_tell_apart_what_thumbnails_cannot(tmp_path, capsys):
    # Both colours are equally bright.
    colors = {"a0": (200, 0, 0), "a1": (200, 0, 0), "a2": (200, 0, 0), "b": (0, 102, 0)}
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for name, color in colors.items():
        Image.new("RGB", (56, 56), color).save(tmp_path / f"images/{name}.png")
        Image.fromarray(np.tri(56, dtype=np.uint8)).save(tmp_path / f"labels/{name}.png")
    given = {"images": tmp_path / "images", "labels": tmp_path / "labels", "classes": 2}
    opinion = {"second_opinion": True, "opinion_model": tiny_encoder(tmp_path / "encoder")}
    results = su.predict(**given, **opinion, out=tmp_path / "results")
    assert [name[0] for name in names(results, 2)] == ["a", "b"]
    assert "thumbnails" not in capsys.readouterr().err

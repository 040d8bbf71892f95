from seg_uncertainty.results.fields import FieldCollector
from tests.workflows.runs import Scene


def test_a_folders_lost_positions_are_named_once(tmp_path, capsys):
    scene = Scene.make(tmp_path, 2)
    for name in ("im0", "im1"):
        (tmp_path / "images" / f"{name}.pgw").write_text("2\n0\n0\n-2\n101\n199\n")
    assert scene.run("predict") == 0
    assert capsys.readouterr().err.count("their results have no position") == 1


def test_a_picture_whose_maps_do_not_fit_is_not_told_to_lower_the_tile(tmp_path, monkeypatch):
    def add(*arguments):
        raise MemoryError

    scene = Scene.make(tmp_path, 1)
    monkeypatch.setattr(FieldCollector, "add", add)
    assert scene.run("predict") == 3
    (failure,) = scene.json("out/run.json")["failed"]
    assert "held whole" in failure["error"] and "--tile" not in failure["error"]

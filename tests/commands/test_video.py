"""A video as --images."""

import hashlib
import shutil
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import seg_uncertainty as su
from seg_uncertainty.core import job
from seg_uncertainty.core.errors import FilesFailedError, InputError, SegUncertaintyWarning
from seg_uncertainty.data.formats import open_image, video


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_clip(name="clip.mp4", frames=12, codec="mp4v"):
    """Frame n is blue, with 16 rows of red that are 4 (n + 1) pixels wide."""
    writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*codec), 12, (64, 32))
    for index in range(frames):
        frame = np.full((32, 64, 3), (200, 30, 30), np.uint8)
        frame[:16, : 4 * (index + 1)] = (30, 30, 200)
        writer.write(frame)
    writer.release()


def predict(images="clip.mp4", command=su.predict, **more):
    """Class 0 is red, 1 green and 2 blue."""
    network = torch.nn.Conv2d(3, 3, 1, bias=False)
    network.weight.data = 5 * torch.eye(3)[..., None, None]
    return command(model=network, normalization="unit", one_pass=True, images=images, out="out", **more)


def red_width(results, name):
    return int((results.labels(name)[4] == 0).sum())


def played(path):
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1].astype(int))
    return frames, capture.get(cv2.CAP_PROP_FPS)


def assert_video_shows(names):
    frames, _ = played("out/overlays/clip.mp4")
    overlays = [np.asarray(Image.open(f"out/overlays/{name}.png")) for name in names]
    for frame, overlay in zip(frames, overlays, strict=True):
        assert np.abs(frame[:32, :64] - overlay[:32, :64]).mean() < 8


def test_frames_are_mapped_resumed_and_drawn_again(capsys):
    write_clip()
    results = predict(every=4)
    names = ["clip/000000", "clip/000004", "clip/000008"]
    assert sorted(row["name"] for row in results.images) == names
    assert [red_width(results, name) for name in names] == [4, 20, 36]
    assert played("out/overlays/clip.mp4")[1] == 3
    assert_video_shows(names)

    assert red_width(predict(every=2), "clip/000010") == 44
    assert "3 of 6 images already done" in capsys.readouterr().err
    Path("clip.mp4").rename("moved.mp4")
    su.heatmaps("out", colormap="Greens", opacity=1, map="confidence", limits=(0.99, 1))
    assert_video_shows([f"clip/{index:06}" for index in range(0, 12, 2)])

    Path("out/overlays/clip.mp4").write_bytes(b"the user's own cut")
    with pytest.raises(InputError, match=r"clip\.mp4 has changed"):
        su.heatmaps("out")
    predict("moved.mp4", every=12, overwrite=True)
    assert sorted(path.name for path in Path("out/overlays").iterdir()) == ["moved", "moved.mp4"]


def test_select_exports_a_frame_and_its_mask_is_paired():
    write_clip()
    [row] = su.select(predict(every=6), count=1, to="coco", out="chosen")
    [picture] = Path("chosen").rglob("*.jpg")
    width = 4 * (int(row["name"][-6:]) + 1)
    assert abs((np.asarray(Image.open(picture))[4, :, 0] > 120).sum() - width) <= 1
    Path("masks").mkdir()
    mask = np.full((32, 64), 2, np.uint8)
    mask[:16, :32] = 0
    Image.fromarray(mask).save("masks/000007.png")
    with pytest.warns(SegUncertaintyWarning, match="for want of a mask"):
        assert predict(command=su.evaluate, masks="masks", overwrite=True).metrics["pixel_accuracy"] == 1


def test_a_video_is_decoded_in_order_and_hashed_once(monkeypatch):
    write_clip()
    monkeypatch.setattr(job, "_CLOCK_TICK_SECONDS", -1)
    hashed, opened = [], []
    digest, decoder = hashlib.file_digest, video._Decoder
    monkeypatch.setattr(
        hashlib, "file_digest", lambda file, kind: hashed.append(file.name) or digest(file, kind)
    )
    monkeypatch.setattr(video, "_Decoder", lambda *given: opened.append(given) or decoder(*given))
    predict()
    assert hashed.count("clip.mp4") == 1
    assert len(opened) <= 3  # for the check of the pixels' scale, the trial and the run


def test_a_phone_s_rotation_is_followed():
    write_clip(frames=2)
    content = bytearray(Path("clip.mp4").read_bytes())
    matrix = content.index(b"tkhd") + 44
    content[matrix : matrix + 20] = struct.pack(">5i", 0, 2**16, 0, -(2**16), 0)  # a quarter turn clockwise
    Path("phone.mov").write_bytes(content)
    stored, shown = (open_image(Path(name, "000001")).read()[0] for name in ("clip.mp4", "phone.mov"))
    np.testing.assert_array_equal(shown, np.rot90(stored, -1))


@pytest.mark.parametrize("name", ["clip.avi", "clip.mkv"])
def test_a_video_that_is_cut_short_keeps_its_sound_frames(name, capsys):
    write_clip(name, frames=14)
    capture = cv2.VideoCapture(name, cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1])
    packets = [capture.read()[1].tobytes() for _ in range(14)]
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: content.rindex(packets[12][-60:]) + 20])
    with pytest.raises(FilesFailedError):
        predict(name, every=5)
    assert f"the video {name} is damaged from frame" in capsys.readouterr().err
    results = su.open_results("out")
    assert sorted(red_width(results, row["name"]) for row in results.images) == [4, 24, 44]


def test_a_file_that_is_no_video_is_refused():
    write_clip()
    Path("clip.mp4").write_bytes(Path("clip.mp4").read_bytes()[:400])
    with pytest.raises(InputError, match=r"clip\.mp4 is damaged, or is no video"):
        predict()


def test_a_folder_s_videos_are_mapped_when_asked_for():
    Path("clips").mkdir()
    write_clip("clips/a.mp4", frames=2)
    shutil.copy("clips/a.mp4", "clips/a.mov")
    Image.new("RGB", (8, 8)).save("clips/still.png")
    with pytest.warns(SegUncertaintyWarning, match="--every"):
        assert len(predict("clips").images) == 1
    names = {row["name"] for row in predict("clips", every=2).images}
    assert names == {"still", "a.mp4/000000", "a.mov/000000"}
    with pytest.raises(InputError, match="has none"):
        predict("clips/still.png", every=2)

"""Files whose header, metadata or pixels are large."""

import gzip
import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats import picture
from tests.data.reading import noise, read, write_volume

# Reads each file as an image and as a mask, with 96 MiB to spare.
READ_UNDER_A_CAP = """
import resource, sys, nibabel
from pathlib import Path
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.formats import open_image
cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 96 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sorted(Path(sys.argv[1]).iterdir()):
    for mask in (False, True):
        try:
            open_image(path, mask=mask).read()
        except InputError as error:
            print(path.name, error)
"""


def gif_claiming(screen, frame):
    """One pixel of data, in a transparent frame that is to be cleared away."""
    header = b"GIF89a" + struct.pack("<HHBBB", screen, screen, 0x80, 0, 0) + b"\0\0\0\xff\0\0"
    control = b"\x21\xf9\x04\x09\0\0\0\0"
    return header + control + b"," + struct.pack("<HHHHB", 0, 0, frame, frame, 0) + b"\x02\x02\x44\x01\0;"


@pytest.mark.skipif(sys.platform != "linux", reason="caps the memory by what /proc says")
def test_under_a_memory_cap_each_file_gets_its_own_reason(tmp_path, request):
    for name, sides in {"huge": (65535, 65535), "frame": (1, 65535), "large": (16000, 16000)}.items():
        (tmp_path / f"{name}.gif").write_bytes(gif_claiming(*sides))
    volume = bytearray(write_volume(tmp_path / "a.nii", noise(2, 2, 2, dtype=np.float64)).read_bytes())
    volume[42:48] = struct.pack("<3h", 640, 640, 640)
    (tmp_path / "a.nii").write_bytes(volume)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(volume))
    Image.new("1", (12000, 12000)).save(tmp_path / "sound.png", compress_level=1)

    command = [sys.executable, "-c", READ_UNDER_A_CAP, tmp_path]
    lines = subprocess.check_output(command, cwd=request.config.rootpath, text=True).splitlines()
    reasons = {
        **dict.fromkeys(["huge.gif", "frame.gif"], "65535×65535, above the limit"),
        **dict.fromkeys(["large.gif", "a.nii", "a.nii.gz"], "is damaged or cut short"),
        "sound.png": "does not fit in memory: pictures and scans are held whole",
    }
    assert len(lines) == 2 * len(reasons)
    assert not [line for line in lines if reasons[line.split()[0]] not in line or "--tile" in line]


def test_blank_files_that_compress_very_well_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(picture, "_SMALL", 0)
    monkeypatch.setattr("seg_uncertainty.data.formats.nifti._SMALL", 0)
    for name, mode in (("a.png", "1"), ("a.gif", "L"), ("a.jpg", "L")):
        Image.new(mode, (2048, 2048)).save(tmp_path / name, optimize=True, progressive=True)
        assert read(tmp_path / name)[0].shape[:2] == (2048, 2048)
    volume = write_volume(tmp_path / "a.nii.gz", np.zeros((64, 64, 64), np.int16))
    assert read(volume)[0].shape == (64, 64, 64, 1)


def png_with(path, pixels, kind, size):
    packed = zlib.compress(b"x" * size, 1)
    body = {
        b"tEXt": b"note\0" + b"x" * size,
        b"zTXt": b"note\0\0" + packed,
        b"iTXt": b"XML:com.adobe.xmp\0\1\0\0\0" + packed,
        b"iCCP": b"profile\0\0" + packed,
    }[kind]
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    plain = cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()
    path.write_bytes(plain[:33] + chunk + plain[33:])
    return path


@pytest.mark.parametrize("kind", [b"tEXt", b"zTXt", b"iTXt", b"iCCP"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_large_metadata_does_not_spoil_a_png(tmp_path, monkeypatch, kind, dtype):
    path = png_with(tmp_path / "a.png", stored := noise(8, 12, 3, dtype=dtype), kind, 9 * 2**20)
    np.testing.assert_array_equal(read(path)[0], stored)
    monkeypatch.setattr(picture, "MAX_PNG_TEXT_BYTES", 2**20)
    with pytest.raises(InputError, match="text or a colour profile above the limit of 1 MiB"):
        read(path)


@pytest.mark.parametrize(("name", "words"), [("a.geojson", "go in --masks"), ("a.shp", "GeoPackage")])
def test_shapes_are_not_called_damaged(tmp_path, name, words):
    (tmp_path / name).write_text("[]")
    with pytest.raises(InputError, match=words):
        read(tmp_path / name)

import hashlib
import os
import shutil

import pytest

from seg_uncertainty.core import job
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.job import Fingerprint, check_replaceable, check_same_job, differences, locked


def written(path, content):
    path.write_bytes(content)
    return path


def test_a_second_job_is_kept_out_until_the_first_ends(tmp_path):
    with locked(tmp_path):
        for _ in range(2):
            with pytest.raises(InputError, match="in use"), locked(tmp_path):
                pass
    with locked(tmp_path):
        pass
    assert not list(tmp_path.iterdir())


def test_only_partial_files_are_cleared(tmp_path):
    (tmp_path / ".partial-export").mkdir()
    for name in (".partial-export/a.png", ".partial-1.csv", "mine.csv"):
        written(tmp_path / name, b"x")
    with locked(tmp_path):
        pass
    assert os.listdir(tmp_path) == ["mine.csv"]


def test_a_false_start_leaves_no_folder(tmp_path):
    with pytest.raises(KeyError), locked(tmp_path / "out", ".state/.lock"):
        raise KeyError
    assert not list(tmp_path.iterdir())


def test_a_file_is_no_folder(tmp_path):
    with pytest.raises(InputError, match="is a file"), locked(written(tmp_path / "out", b"x")):
        pass


def test_every_difference_is_named(tmp_path):
    earlier = {"samples": 8, "size": [2, 3], "inner": {"seed": 0}, "data_checksum": 1, "tile": None}
    now = {"samples": 20, "size": (2, 3), "inner": {"seed": 1}, "data_checksum": 2, "flips": True}
    assert differences(earlier, now) == [
        "samples was 8, now 20",
        "seed was 0, now 1",
        "data_checksum changed",
        "flips was null, now true",
    ]
    check_same_job(tmp_path, now, now)
    with pytest.raises(InputError, match=r"samples was 8, now 20.*--overwrite"):
        check_same_job(tmp_path, earlier, now)


def test_a_file_is_known_by_its_content(tmp_path):
    file = written(tmp_path / "a", b"one")
    known = Fingerprint.of(file)
    assert known.sha256 == hashlib.sha256(b"one").hexdigest()
    assert known.matches(written(tmp_path / "copy", b"one"))
    assert not known.matches(tmp_path / "missing")

    twin = written(tmp_path / "twin", b"two")
    shutil.copystat(file, twin)
    assert not known.matches(twin)


def test_an_untouched_file_is_not_read_again(tmp_path, monkeypatch):
    file = written(tmp_path / "a", b"one")
    known = Fingerprint.of(file)
    monkeypatch.setattr(job, "_sha256", lambda files: pytest.fail("read again"))
    assert known.matches(file)
    assert Fingerprint.of(file, known=known) is known


def test_each_of_several_files_counts(tmp_path):
    a, b = written(tmp_path / "a", b"one"), written(tmp_path / "b", b"two")
    known = Fingerprint.of(a, b)
    assert known.matches(a, written(tmp_path / "c", b"two"))
    assert not known.matches(b, a)
    assert not known.matches(a)
    assert not known.matches(written(tmp_path / "d", b"onet"), written(tmp_path / "e", b"wo"))


def test_without_a_hash_size_and_time_decide(tmp_path):
    file = written(tmp_path / "a", b"one")
    known = Fingerprint(3, file.stat().st_mtime_ns)
    assert known.matches(file)
    os.utime(file, (1, 1))
    assert not known.matches(file)


def test_only_what_the_job_wrote_may_be_replaced(tmp_path):
    check_replaceable(tmp_path / "a", None)
    file = written(tmp_path / "a", b"one")
    ours = Fingerprint.of(file)
    check_replaceable(file, ours)
    with pytest.raises(InputError, match="not written by this command"):
        check_replaceable(file, None)
    with pytest.raises(InputError, match="has changed"):
        check_replaceable(written(file, b"corrected"), ours)

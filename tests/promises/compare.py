"""Reading what a run wrote as a user's program would, and comparing it with what a release stored."""

import csv
import json
from contextlib import suppress
from pathlib import Path

import nibabel
import numpy as np
import pytest
import rasterio
from PIL import Image

# Rounding in float32: a share of each value, and a smaller one of its map's largest.
RELATIVE, OF_LARGEST = 1e-4, 5e-6
# Where the samples agree, mutual information is rounding noise, and the error model takes its logarithm.
NOISE = 5e-3
# That noise also orders those pixels, up to a third of an example, in a ranking by variance or by mutual
# information. Both maps are compared pixel by pixel. In the others, rounding can only make or break a tie.
RANKINGS, TIE = {"variance": 0.05, "mutual_information": 0.2, "error_probability": NOISE}, 5e-4
TABLES = ("images.csv", "regions.csv", "label_errors.csv")


def assert_holds(found, promised, where):
    """Everything promised is there, to within rounding. Keys may be added."""
    if isinstance(promised, dict):
        for key, value in promised.items():
            assert key in found, f"{where} has lost {key}"
            assert_holds(found[key], value, f"{where}: {key}")
    elif isinstance(promised, list):
        assert len(found) == len(promised), where
        for pair in zip(found, promised, strict=True):
            assert_holds(*pair, where)
    elif isinstance(promised, float):
        assert found == pytest.approx(promised, **_leeway(where)), where
    else:
        assert found == promised, where


def _leeway(where):
    keys = where.split(": ")
    if keys[-2:] == ["risk_coverage", "risk"]:
        return {"abs": 1}  # one pixel moves a point of so short a curve; `aurc` is its area
    if "error_detection" in keys:
        return {"abs": RANKINGS.get(keys[keys.index("error_detection") + 1], TIE)}
    sums_errors = keys[-1] == "mean_error_probability" or keys[-2:] == ["by error_probability", "score"]
    return {"rel": NOISE / 5 if sums_errors else RELATIVE, "abs": 1e-7}


def assert_identical(found, promised, where):
    """A binding or an identity is exactly the promised one. A setting that came later is None when off."""
    if isinstance(promised, dict):
        for key in {*found, *promised}:
            assert key in found, f"{where} has lost {key}"
            assert_identical(found[key], promised.get(key), f"{where}: {key}")
    else:
        assert found == promised, where


def assert_same_arrays(found, promised):
    assert promised
    for name, values in promised.items():
        assert (found[name].dtype, found[name].shape) == (values.dtype, values.shape), name
        if values.dtype == np.float32:
            least = OF_LARGEST * np.nanmax(np.abs(values))
            if "error_probability" in name:
                assert np.isclose(found[name], values, RELATIVE, least, equal_nan=True).mean() > 0.9, name
                least = NOISE
            np.testing.assert_allclose(found[name], values, rtol=RELATIVE, atol=least, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], values, err_msg=name)


def assert_same_table(new, old, ranked_by=None):
    """The same rows in the same order. Columns may be added at the end."""
    (header, rows), (old_header, old_rows) = read_table(new), read_table(old)
    assert header[: len(old_header)] == old_header, old.name
    assert_holds(rows, old_rows, f"{old.name}: by {ranked_by}")


def assert_same_results(new, old):
    run, old_run = read_json(new / "run.json"), read_json(old / "run.json")
    assert_same_arrays(read_arrays(new), read_arrays(old))
    for table in TABLES:
        if (old / table).exists():
            assert_same_table(new / table, old / table, old_run["ranked_by"])
    if (old / "metrics.json").exists():
        assert_holds(read_json(new / "metrics.json"), read_json(old / "metrics.json"), "metrics.json")
    assert old_run.keys() <= run.keys()
    assert set(old_run["maps"]) <= set(run["maps"])
    lasting = ("format", "status", "classes", "void", "images", "failed", "ranked_by", "style", "scales")
    assert_holds(run, {key: old_run[key] for key in (*lasting, "checkpoint_sha256")}, "run.json")
    assert_identical(run["identity"], old_run["identity"], "identity")


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_table(path):
    """Its header, and its rows with numbers as numbers."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file)
        return rows.fieldnames, [{column: _value(cell) for column, cell in row.items()} for row in rows]


def _value(cell):
    for kind in (int, float):
        with suppress(ValueError):
            return kind(cell)
    return cell


def read_arrays(results):
    """Every label and map, with its palette or its place."""
    arrays = {}
    for path in (*results.glob("labels/*"), *results.glob("maps/*")):
        arrays |= {f"{path.relative_to(results)} {part}": np.asarray(values) for part, values in _parts(path)}
    return arrays


def _parts(path):
    if path.suffix == ".png":
        with Image.open(path) as labels:
            yield from {"values": labels, "palette": labels.getpalette()}.items()
    elif path.suffix == ".npz":
        with np.load(path) as maps:
            yield from maps.items()
    elif path.suffix == ".tif":
        with rasterio.open(path) as raster:
            yield "place", [raster.crs.to_epsg(), raster.nodata, *raster.transform]
            yield from zip(raster.descriptions, raster.read(), strict=True)
    else:
        volume = nibabel.load(path)
        yield from {"values": volume.dataobj, "place": volume.affine}.items()

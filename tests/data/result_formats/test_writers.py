"""What holds for the results of every kind of input."""

import gzip
import os
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from seg_uncertainty.core.classes import ClassTable, LabelCode
from seg_uncertainty.core.windows import whole
from seg_uncertainty.data.formats import open_image
from seg_uncertainty.data.formats.itk import write_nrrd
from seg_uncertainty.data.result_formats import RESULT_FORMATS, ResultFiles
from tests.data.reading import noise, write_raster
from tests.data.scans import AXIAL, write_itk, write_series

resource = pytest.importorskip("resource")
FLAT, VOXELS = noise(40, 48), noise(12, 10, 4, dtype=np.int16)


def write_input(folder, kind):
    """A file of that kind, whose header names a patient who is called Secret."""
    if kind == "picture":
        text = PngImagePlugin.PngInfo()
        text.add_text("Patient", "Secret")
        Image.fromarray(FLAT).save(folder / "a.png", pnginfo=text)
        return folder / "a.png"
    if kind == "raster":
        with pytest.importorskip("rasterio").open(write_raster(folder / "a.tif", FLAT[None]), "r+") as file:
            file.update_tags(TIFFTAG_ARTIST="Secret", owner="Secret")
        return folder / "a.tif"
    if kind == "slide":
        notes = "Aperio Image Library\n|MPP = 0.5|Filename = Secret"
        tifffile.imwrite(folder / "a.svs", FLAT, tile=(16, 16), description=notes, metadata=None)
        return folder / "a.svs"
    if kind == "series":
        return write_series(folder / "a", VOXELS)[0].parent
    if kind == "volume":
        nibabel = pytest.importorskip("nibabel")
        image = nibabel.Nifti1Image(VOXELS, AXIAL)
        image.header["descrip"] = image.header["aux_file"] = image.header["db_name"] = "Secret"
        image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"Secret"))
        image.to_filename(folder / "a.nii")
        return folder / "a.nii"
    return write_itk(folder / ("a.nrrd" if kind == "nrrd" else "a.mha"), VOXELS, PatientName="Secret")


def write(source, out, part="all", **options):
    """Labels, with a map or with probabilities, or with both."""
    format, shape = RESULT_FORMATS[source.kind], source.shape
    maps = {"entropy": noise(*shape, dtype=np.float32)} if part in ("all", "map") else {}
    paths = {name: out / f"map{format.map_suffix.format(map=name)}" for name in maps}
    files = ResultFiles(out / f"a{format.label_suffix}", paths, LabelCode(ClassTable.of(3), None), **options)
    with ExitStack() as stack:
        if format.windowed:
            format.write_windows(source, files, stack)(whole(shape), noise(*shape) % 3, maps)
        else:
            format.write_results(source, files, noise(*shape) % 3, maps)
        if part in ("all", "probabilities"):
            path, probs = out / f"p{format.probability_suffix}", noise(3, *shape, dtype=np.float32)
            format.write_probabilities(source, path, 3, probs.dtype, stack)(whole(shape), probs)
    return sorted(out.iterdir())


@contextmanager
def disk_with_room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def check_full_disk(source, folder, *arguments, **options):
    largest = max(write(source, folder / "roomy", *arguments, **options), key=os.path.getsize)
    size = largest.stat().st_size
    # A SEG's new identifiers differ in length by a few bytes.
    for lacking in (40 if options else 1, 60, size // 2):
        with pytest.raises(OSError), disk_with_room_for(size - lacking):
            write(source, folder / "full", *arguments, **options)
        assert not (folder / "full" / largest.name).exists()


@pytest.mark.parametrize("part", ["labels", "map", "probabilities"])
@pytest.mark.parametrize("kind", RESULT_FORMATS)
def test_a_file_whose_end_does_not_fit_the_disk_is_an_error_and_is_not_kept(tmp_path, kind, part):
    with open_image(write_input(tmp_path, kind)) as source:
        assert source.kind == kind
        check_full_disk(source, tmp_path, part)


def test_so_is_a_seg(tmp_path):
    with open_image(write_input(tmp_path, "series")) as source:
        check_full_disk(source, tmp_path, "labels", dicom_seg=True)


@pytest.mark.parametrize("kind", RESULT_FORMATS)
def test_no_note_in_the_inputs_header_reaches_a_result(tmp_path, kind):
    with open_image(write_input(tmp_path, kind)) as source:
        written = write(source, tmp_path / "out")
    assert len(written) == 3
    for path in written:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert b"secret" not in content.lower() and b"19310204" not in content


def test_the_results_of_an_nrrd_keep_its_unit(tmp_path):
    fields = 'space: RAS\nspace directions: (1,0,0) (0,2,0) (0,0,3)\nspace units: "µm" "µm" "µm"'
    header = f"NRRD0004\ntype: uint8\ndimension: 3\nsizes: 2 3 4\nencoding: raw\n{fields}\n\n"
    (tmp_path / "a.nrrd").write_bytes(header.encode() + bytes(24))
    pytest.importorskip("SimpleITK")
    with open_image(tmp_path / "a.nrrd") as source:
        written = write(source, tmp_path / "out")
    for path in written:
        with open_image(path) as result:
            assert result.spacing == pytest.approx((0.001, 0.002, 0.003))


def test_the_notes_of_an_nrrd_stay_text(tmp_path):
    name = "肝\\n\n\nencoding: raw"
    write_nrrd(tmp_path / "a.nrrd", noise(2, 3, 4), AXIAL, {"Segment0_Name": name})
    assert (
        pytest.importorskip("SimpleITK").ReadImage(tmp_path / "a.nrrd").GetMetaData("Segment0_Name") == name
    )

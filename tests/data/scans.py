"""Writing small scans and their masks, with pydicom and SimpleITK alone. Affines go from voxels to LPS."""

import numpy as np
import pytest

PATIENT = {
    "PatientName": "Secret^Müller",
    "PatientID": "SECRET-7",
    "PatientBirthDate": "19310204",
    "InstitutionName": "Secret clinic",
    "SeriesDescription": "Secret protocol",
    "AccessionNumber": "SECRET-9",
}
UID = "1.2.826.0.1.3680043.8.498.777"
AXIAL = np.array([[0.5, 0, 0, -20], [0, 0.75, 0, 30], [0, 0, 2, 100], [0, 0, 0, 1]])
# Turned about two axes, with the slices against the normal's usual direction.
OBLIQUE = np.array([[0.6, -0.48, 0.64, 5], [0.8, 0.36, -0.48, -7], [0, 0.8, 0.6, 9], [0, 0, 0, 1]]) @ np.diag(
    [0.5, 0.75, 2, 1]
)


def to_ras(affine):
    return np.diag([-1, -1, 1, 1]) @ affine


def dataset(kind, series, instance, **tags):
    pydicom = pytest.importorskip("pydicom")
    pytest.importorskip("SimpleITK"), pytest.importorskip("highdicom")
    file = pydicom.Dataset()
    file.file_meta = pydicom.dataset.FileMetaDataset()
    file.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    uids = {"StudyInstanceUID": UID, "SeriesInstanceUID": f"{UID}.{series}"}
    uids |= {"SOPInstanceUID": f"{UID}.{series}.{instance}", "FrameOfReferenceUID": f"{UID}.{series}.0"}
    file.update({"SpecificCharacterSet": "ISO_IR 100", "SOPClassUID": getattr(pydicom.uid, kind)})
    file.update({key: value for key, value in (PATIENT | uids | tags).items() if value is not None})
    return file


def save(file, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def decimals(values):
    return [f"{value:.6f}" for value in np.ravel(values)]


def write_series(folder, voxels, affine=AXIAL, series=1, name="{}.dcm", each=lambda index: {}, **tags):
    """The files, in order of position. Neither their names nor their numbers are in that order."""
    sides, paths = np.linalg.norm(affine[:3, :2], axis=0), []
    for index, number in enumerate(np.random.default_rng(0).permutation(voxels.shape[2]) + 1):
        usual = {
            "Modality": "CT",
            "SeriesNumber": series,
            "InstanceNumber": int(number),
            "ImagePositionPatient": decimals((affine @ [0, 0, index, 1])[:3]),
            "ImageOrientationPatient": decimals((affine[:3, :2] / sides).T),
            "PixelSpacing": decimals(sides[::-1]),
            "SliceThickness": 5,
        }
        file = dataset("CTImageStorage", series, number, **usual | tags | each(index))
        file.set_pixel_data(voxels[:, :, index].T.copy(), "MONOCHROME2", 16, generate_instance_uid=False)
        paths.append(save(file, folder / name.format(number)))
    return paths


def write_itk(path, voxels, affine=AXIAL, **notes):
    itk = pytest.importorskip("SimpleITK")
    image = itk.GetImageFromArray(voxels.swapaxes(0, 2), isVector=voxels.ndim == 4)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(affine[:3, 3].astype(float).tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    for key, value in notes.items():
        image.SetMetaData(key, str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    itk.WriteImage(image, str(path))
    return path


def read_itk(path):
    itk = pytest.importorskip("SimpleITK")
    image, affine = itk.ReadImage(str(path)), np.eye(4)
    affine[:3] = np.c_[np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()]
    return itk.GetArrayFromImage(image).swapaxes(0, 2), affine


def read_seg(path, slices):
    """The segment numbers on these files' grid, and the segments' names, as highdicom finds them."""
    highdicom, pydicom = pytest.importorskip("highdicom"), pytest.importorskip("pydicom")
    seg, headers = highdicom.seg.segread(path), [pydicom.dcmread(each) for each in slices]
    places = {header.SOPInstanceUID: header.ImagePositionPatient for header in headers}
    for frame in seg.PerFrameFunctionalGroupsSequence:
        source = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        assert np.allclose(frame.PlanePositionSequence[0].ImagePositionPatient, places[source])
    assert seg.ReferencedSeriesSequence[0].SeriesInstanceUID == headers[0].SeriesInstanceUID
    numbers = seg.get_pixels_by_source_instance(
        list(places), combine_segments=True, assert_missing_frames_are_empty=True
    )
    return numbers.T, [segment.SegmentLabel for segment in seg.SegmentSequence]


def write_seg_nrrd(path, layers, segments, affine=AXIAL):
    """`segments` are `(name, layer, label)`."""
    keys = ("Name", "Layer", "LabelValue")
    notes = {f"Segment{n}_{key}": row[at] for n, row in enumerate(segments) for at, key in enumerate(keys)}
    return write_itk(path, layers.astype(np.uint8), affine, **notes)


def write_seg(path, slices, segments, kind="BINARY", affine=None):
    """Through highdicom, from each name's voxels: on the slices, or else on a grid of their own."""
    highdicom, pydicom = pytest.importorskip("highdicom"), pytest.importorskip("pydicom")
    headers, code = (
        [pydicom.dcmread(each) for each in slices],
        pydicom.sr.coding.Code("85756007", "SCT", "Tissue"),
    )
    for tag in ("PatientSex", "StudyID", "StudyDate", "StudyTime"):
        headers[0].setdefault(tag, "")
    pixels = np.stack([voxels.T for voxels in segments.values()], axis=-1)
    pixels = pixels.astype(float if kind == "FRACTIONAL" else np.uint8)
    if affine is not None:
        channels = {"SegmentNumber": list(range(1, len(segments) + 1))}
        frame = headers[0].FrameOfReferenceUID
        pixels = highdicom.Volume(pixels, affine[:, [2, 1, 0, 3]], "PATIENT", frame, channels=channels)
    described = [
        highdicom.seg.SegmentDescription(number, name, code, code, "MANUAL")
        for number, name in enumerate(segments, 1)
    ]
    uids = highdicom.UID(), 9, highdicom.UID(), 1
    return save(highdicom.seg.Segmentation(headers, pixels, kind, described, *uids, *"abcd"), path)


def write_rtstruct(path, regions, affine=AXIAL, series=1):
    """`regions` has each name's contours, as `(N, 3)` voxel indices."""
    pydicom = pytest.importorskip("pydicom")

    def item(**tags):
        (made := pydicom.Dataset()).update(tags)
        return made

    def contour(voxels):
        points = decimals(np.asarray(voxels) @ affine[:3, :3].T + affine[:3, 3])
        return item(ContourGeometricType="CLOSED_PLANAR" if len(voxels) > 1 else "POINT", ContourData=points)

    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=f"{UID}.{series}")])
    frame = item(FrameOfReferenceUID=f"{UID}.{series}.0", RTReferencedStudySequence=[study])
    file = dataset(
        "RTStructureSetStorage", 99, 1, Modality="RTSTRUCT", ReferencedFrameOfReferenceSequence=[frame]
    )
    file.StructureSetROISequence = [item(ROINumber=n, ROIName=name) for n, name in enumerate(regions, 4)]
    file.ROIContourSequence = [
        item(ReferencedROINumber=n, ContourSequence=list(map(contour, contours)))
        for n, contours in enumerate(regions.values(), 4)
    ][::-1]
    return save(file, path)

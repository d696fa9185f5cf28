"""Phantoms as a scanner and a planning system would export them."""

import nibabel as nib
import numpy as np
from pydicom import Dataset, config, dcmread, uid
from pydicom.dataset import FileMetaDataset

PATIENT = {"PatientName": "Phantom^Secret", "PatientBirthDate": "19310203", "PatientSex": "O"}
UID_ROOT = "1.2.826.0.1.3680043.8.498.77."


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def write(dataset, file, syntax=uid.ExplicitVRLittleEndian):
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian if syntax.is_compressed else syntax
    if syntax.is_compressed:
        dataset.compress(syntax, generate_instance_uid=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(file, enforce_file_format=True)
    return file


def write_series(folder, voxels, affine, series=1, syntax=uid.ExplicitVRLittleEndian, **attributes):
    """(column, row, slice) HU on a RAS affine. Returns the files by slice; their names are shuffled."""
    lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps[:3, :2], axis=0)
    files = []
    for index, number in enumerate(np.random.default_rng(series).permutation(voxels.shape[2])):
        image = item(
            **PATIENT,
            PatientID=f"SECRET{series}",
            SOPClassUID=uid.CTImageStorage,
            SOPInstanceUID=f"{UID_ROOT}{series}.4.{index}",
            StudyInstanceUID=f"{UID_ROOT}{series}.1",
            SeriesInstanceUID=f"{UID_ROOT}{series}.2",
            FrameOfReferenceUID=f"{UID_ROOT}{series}.3",
            StudyDate="20200101",
            StudyTime="120000",
            StudyID="1",
            Modality="CT",
            ImageType=["ORIGINAL", "PRIMARY", "AXIAL"],
            SeriesNumber=series,
            InstanceNumber=int(number),
            SliceThickness=2,
            ImageOrientationPatient=(lps[:3, :2] / spacing).T.ravel().round(8).tolist(),
            ImagePositionPatient=nib.affines.apply_affine(lps, (0, 0, index)).round(4).tolist(),
            PixelSpacing=spacing[::-1].round(8).tolist(),
            Rows=voxels.shape[1],
            Columns=voxels.shape[0],
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            BitsAllocated=16,
            BitsStored=16,
            HighBit=15,
            PixelRepresentation=0,
            RescaleIntercept=-2000,
            RescaleSlope=1,
            PixelData=(voxels[:, :, index].T + 2000).astype("<u2").tobytes(),
        )
        image.update(attributes)
        files.append(write(image, folder / f"IM{series}{number:04d}", syntax))
    return files


def write_multi_frame(file, slices, syntax=uid.ExplicitVRLittleEndian):
    """The slice files of `write_series` as one enhanced CT, with its frames in their names' order."""
    frames = [dcmread(each) for each in sorted(slices)]
    image, pixels = frames[0], b"".join(frame.PixelData for frame in frames)
    image.PerFrameFunctionalGroupsSequence = [
        item(PlanePositionSequence=[item(ImagePositionPatient=frame.ImagePositionPatient)])
        for frame in frames
    ]
    shared = {
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
        "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
    }
    groups = {name: [item(**{key: image.pop(key).value for key in keys})] for name, keys in shared.items()}
    del image.ImagePositionPatient
    image.update(
        {"SOPClassUID": uid.EnhancedCTImageStorage, "NumberOfFrames": len(frames), "PixelData": pixels}
    )
    image.SharedFunctionalGroupsSequence = [item(**groups)]
    return write(image, file, syntax)


def change(file, **attributes):
    """None removes an attribute."""
    image = dcmread(file)
    with config.disable_value_validation():
        for key, value in attributes.items():
            image.pop(key, None) if value is None else setattr(image, key, value)
        image.save_as(file)


def square(first, last, z):
    """An outline around these pixels, where DICOM's coordinates are the indices."""
    low, high = first - 0.5, last + 0.5
    return [(low, low, z), (high, low, z), (high, high, z), (low, high, z)]


def write_structure_set(file, regions, series=1):
    """`regions` holds (name, outlines). An outline is points in DICOM's coordinates, or a type and those."""
    frame = f"{UID_ROOT}{series}.3"
    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=f"{UID_ROOT}{series}.2")])
    contours = [
        [
            item(
                ContourGeometricType=kind,
                NumberOfContourPoints=len(points),
                ContourData=np.ravel(points).astype(float).tolist(),
            )
            for kind, points in (
                each if isinstance(each[0], str) else ("CLOSED_PLANAR", each) for each in outlines
            )
        ]
        for _, outlines in regions
    ]
    structure_set = item(
        **PATIENT,
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=f"{UID_ROOT}{series}.5",
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[
            item(FrameOfReferenceUID=frame, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            item(ROINumber=number, ROIName=name) for number, (name, _) in enumerate(regions)
        ],
        ROIContourSequence=[
            item(ReferencedROINumber=n, ContourSequence=own) for n, own in enumerate(contours)
        ][::-1],
    )
    return write(structure_set, file, uid.ImplicitVRLittleEndian)

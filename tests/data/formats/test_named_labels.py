import shutil
import subprocess

import highdicom
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_files import UID_ROOT, change, item, square, write_multi_frame, write_series, write_structure_set
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import points_in_poly
from support import ball, save, stored

from nnseg_ext.data.formats.contours import fill, trace
from nnseg_ext.data.formats.mask_folder import Masks
from nnseg_ext.data.labels import names_in, read_labels, structure_names
from nnseg_ext.data.legend import legend_texts
from nnseg_ext.data.names import Names
from nnseg_ext.data.results import ENDINGS, millilitres, write_result
from nnseg_ext.data.volumes import Volume, read_fields, read_scan
from nnseg_ext.errors import InputError

SHAPE = (21, 19, 6)
# With this, DICOM's coordinates are the stored indices.
LPS = np.diag([-1.0, -1, 1, 1])
NAMES = Names.parse({"liver": 6, "lésion du rein": 300, "spleen": 1})


@given(st.integers(0, 10**6))
def test_fill_is_skimages_and_undoes_trace(seed):
    random = np.random.default_rng(seed)
    outline = random.uniform(-5, 25, (9, 2))
    assert np.array_equal(
        fill([outline], (17, 20)).ravel(), points_in_poly(np.argwhere(np.ones((17, 20))), outline)
    )
    mask = random.random((12, 15)) < 0.5
    assert np.array_equal(fill(trace(mask), mask.shape), mask)


@pytest.fixture
def grid(tmp_path):
    write_series(tmp_path / "ct", np.zeros(SHAPE, np.int16), LPS)
    return read_scan([tmp_path / "ct"]).grid


def test_rtstruct_with_holes_islands_overhang_and_two_spellings(tmp_path, grid):
    regions = [
        ("Liver", [square(2, 10, 1), square(5, 6, 1), square(14, 15, 1), square(2, 3, 40)]),
        ("liver ", [square(16, 30, 2)]),
        ("Couch", [square(0, 9, 0)]),
        ("spleen", []),
    ]
    labels = read_labels(write_structure_set(tmp_path / "rs.dcm", regions), NAMES, grid)
    expected = np.zeros(SHAPE, bool)
    expected[2:11, 2:11, 1] = expected[14:16, 14:16, 1] = expected[16:, 16:, 2] = True
    expected[5:7, 5:7, 1] = False
    assert np.array_equal(NAMES.decode(grid.to_stored(labels.volume.voxels)), 6 * expected)
    assert labels.not_annotated == ["spleen", "lésion du rein"]
    assert labels.notices == [
        "left out, as the names file lacks them: Couch",
        "partly outside the scan, and cut to it: Liver, liver",
    ]


def test_contours_between_slices_are_refused(tmp_path, grid):
    with pytest.raises(InputError, match=r"rs\.dcm: contours of 'liver' lie 0\.4 mm off"):
        read_labels(write_structure_set(tmp_path / "rs.dcm", [("liver", [square(2, 9, 1.4)])]), NAMES, grid)


def write_slicer(file, layers, segments, origin=(0, 0, 0)):
    image = sitk.GetImageFromArray(
        np.stack([layer.T for layer in layers], axis=-1).astype(np.uint8), isVector=True
    )
    image.SetOrigin(origin)
    for index, segment in enumerate(segments):
        for key, value in zip(("Name", "Layer", "LabelValue"), segment, strict=True):
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    sitk.WriteImage(image, file)
    return file


def test_slicer_files_are_matched_by_name_and_the_smaller_structure_wins(tmp_path, grid):
    liver, lesion = ball(SHAPE, (9, 9, 3), 6), ball(SHAPE, (12, 9, 3), 4)
    files = [
        write_slicer(tmp_path / "a.seg.nrrd", [liver, lesion], [("Liver", 0, 1), ("Lésion du rein", 1, 1)]),
        write_slicer(
            tmp_path / "b.seg.nrrd",
            [2 * lesion[2:], 7 * liver[2:]],
            [("lésion_du_rein", 0, 2), ("liver", 1, 7)],
            (2, 0, 0),
        ),
    ]
    for file in files:
        labels = read_labels(file, NAMES, grid)
        assert np.array_equal(
            NAMES.decode(grid.to_stored(labels.volume.voxels)), np.where(lesion, 300, 6 * liver)
        )
        ((label, (_, whole)),) = labels.overlapped.items()
        assert label == NAMES.classes["liver"] and whole.sum() == liver.sum()


def test_an_empty_one_voxel_slicer_file_is_not_annotated(tmp_path, grid):
    file = write_slicer(tmp_path / "a.seg.nrrd", [np.zeros((1, 1, 1))], [("liver", 0, 1)], (0.3, 900, 0))
    assert read_labels(file, NAMES, grid).not_annotated == list(NAMES.structures)


def test_masks_are_merged_dropped_and_found_by_alias(tmp_path, grid):
    centres = {"small_bowel": 3, "Colon": 9, "Leber": 15, "body": 9}
    for name, x in centres.items():
        save(tmp_path / "masks" / f"{name}.nii.gz", 255 * ball(SHAPE, (x, 9, 3), 2).astype(np.uint8), LPS)
    save(tmp_path / "masks/kidney.nii.gz", np.zeros(SHAPE, np.uint8), LPS)
    content = {
        "intestine": ["small bowel", "colon"],
        "liver": [1, "leber"],
        "kidney": None,
        "spleen": 9,
        "background": "body",
    }
    names = Names.parse(content)
    labels = read_labels(Masks(tuple((tmp_path / "masks").iterdir())), names, grid)
    assert names.decode(grid.to_stored(labels.volume.voxels))[[3, 9, 15], 9, 3].tolist() == [2, 2, 1]
    assert (labels.not_annotated, labels.notices) == (["spleen"], [])


def assert_valid(file, series):
    result, first = (
        pydicom.dcmread(file),
        pydicom.dcmread(next(series.glob("*"), series), stop_before_pixels=True),
    )
    assert (result.StudyInstanceUID, result.FrameOfReferenceUID) == (
        first.StudyInstanceUID,
        first.FrameOfReferenceUID,
    )
    assert first.SeriesInstanceUID in {element.value for element in result.iterall() if element.VR == "UI"}
    if not shutil.which("dciodvfy"):
        pytest.skip("dciodvfy is not installed")
    report = subprocess.run(
        ["dciodvfy", file], capture_output=True, text=True, errors="replace"
    ).stderr.splitlines()
    assert {"Segmentation", "RTStructureSet"} & set(report)
    assert [line for line in report if line.startswith("Error")] == []


def assert_round_trip(folder, classes, names, scan, formats):
    for kind in formats:
        file = folder / kind / f"case{ENDINGS[kind]}"
        write_result(file, kind, classes, names, list(names.structures), scan)
        again = read_labels(file, names, classes.grid)
        assert np.array_equal(again.volume.voxels, classes.voxels) and not again.notices
        if ENDINGS[kind] == ".dcm":
            assert_valid(file, scan)


@pytest.mark.parametrize("empty", [False, True])
@pytest.mark.parametrize(
    "axes",
    [
        [[-0.7, 0, 0], [0, -0.9, 0], [0, 0, -3]],
        [[0, 0, 2], [-1, 0, 0], [0, -1, 0]],
        [[-1, 0, 0], [0, -0.96, 0], [0, 0.28, 2]],
    ],
    ids=["axial", "sagittal", "tilted"],
)
def test_every_format_gives_its_masks_back(tmp_path, axes, empty):
    write_series(
        tmp_path / "ct", np.zeros(SHAPE, np.int16), nib.affines.from_matvec(np.array(axes), [5, -7, 90])
    )
    grid = read_scan([tmp_path / "ct"]).grid
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=grid.shape), 0.8)
    classes = np.digitize(field, [0, 0.2]).astype(np.uint8) * (not empty)
    assert_round_trip(tmp_path, Volume(classes, grid), NAMES, tmp_path / "ct", ENDINGS)


def test_results_carry_names_and_colours_and_other_readers_agree(tmp_path, grid):
    liver = ball(SHAPE, (9, 7, 3), 5)
    classes = Volume(grid.from_stored(liver * np.uint8(NAMES.classes["liver"])), grid)
    for kind in ENDINGS:
        write_result(tmp_path / kind / f"a{ENDINGS[kind]}", kind, classes, NAMES, ["liver"], tmp_path / "ct")
    sources = [f"{UID_ROOT}1.4.{index}" for index in range(6)]
    segmentation = highdicom.seg.segread(tmp_path / "dicom-seg/a.dcm")
    frames = segmentation.get_pixels_by_source_instance(sources, assert_missing_frames_are_empty=True)
    assert np.array_equal(frames[..., 0].T, liver)
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "nifti/a.nii.gz")).T, 6 * liver)

    orange = [245, 130, 31]
    cielab = segmentation.SegmentSequence[0].RecommendedDisplayCIELabValue
    assert np.allclose(highdicom.color.CIELabColor.from_dicom_value(cielab).to_rgb(), orange, atol=1)
    assert pydicom.dcmread(tmp_path / "rtstruct/a.dcm").ROIContourSequence[0].ROIDisplayColor == orange
    assert np.allclose(
        np.array(read_fields(tmp_path / "seg.nrrd/a.seg.nrrd")["Segment0_Color"].split(), float) * 255, orange
    )
    for name, text in legend_texts(NAMES).items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    assert "6 liver 245 130 31 255" in (tmp_path / "result_colours.ctbl").read_text()
    assert Names.read(tmp_path / "result_names.json") == NAMES


def blotches(grid):
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=grid.shape), 0.8)
    return Volume(np.digitize(field, [0, 0.2]).astype(np.uint8), grid)


def test_results_of_a_multi_frame_scan_refer_to_its_frames(tmp_path):
    scan = write_multi_frame(
        tmp_path / "ct.dcm", write_series(tmp_path / "ct", np.zeros(SHAPE, np.int16), LPS)
    )
    assert_round_trip(tmp_path, blotches(read_scan([scan]).grid), NAMES, scan, ENDINGS)
    frames = pydicom.dcmread(scan).PerFrameFunctionalGroupsSequence
    for contour in pydicom.dcmread(tmp_path / "rtstruct/case.dcm").ROIContourSequence[0].ContourSequence:
        frame = frames[contour.ContourImageSequence[0].ReferencedFrameNumber - 1]
        assert frame.PlanePositionSequence[0].ImagePositionPatient[2] == contour.ContourData[2]


def test_results_of_uneven_slices_lie_on_those_slices(tmp_path):
    heights = [0, 2.5, 5, 7.5, 12.5, 17.5, 22.5]
    for file, z in zip(
        write_series(tmp_path / "ct", np.zeros((9, 9, 7), np.int16), LPS), heights, strict=True
    ):
        change(file, ImagePositionPatient=[0, 0, z])
    classes = blotches(read_scan([tmp_path / "ct"]).grid)
    assert_round_trip(tmp_path, classes, NAMES, tmp_path / "ct", ENDINGS)
    frames = pydicom.dcmread(tmp_path / "dicom-seg/case.dcm").PerFrameFunctionalGroupsSequence
    assert {frame.PlanePositionSequence[0].ImagePositionPatient[2] for frame in frames} == set(heights)
    classes.voxels[:], classes.voxels[[1, 5]] = 0, 1
    assert millilitres(classes, NAMES)["spleen"] == pytest.approx(81 * (2.5 + 5) / 1000)


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_an_anonymised_scan_gets_valid_results(tmp_path):
    for file in write_series(tmp_path / "ct", np.zeros(SHAPE, np.int16), LPS):
        change(file, SliceThickness=None, PatientSex="U", PatientBirthDate="00000000", StudyTime="12:00:00")
        change(file, PatientAge="ANON", StudyDate="2020-01-31", StudyID="much longer than it may be")
    assert_round_trip(
        tmp_path,
        blotches(read_scan([tmp_path / "ct"]).grid),
        NAMES,
        tmp_path / "ct",
        ["dicom-seg", "rtstruct"],
    )
    result = pydicom.dcmread(tmp_path / "dicom-seg/case.dcm")
    assert (result.StudyDate, result.StudyTime) == ("20200131", "120000")


def test_overlapping_regions_come_back_whole_from_the_formats_with_names(tmp_path, grid):
    regions, classes = Names.parse({"kidney": [1, 2], "tumour": 2}, overlap=True), blotches(grid)
    for kind in ("seg.nrrd", "dicom-seg", "rtstruct"):
        write_result(
            file := tmp_path / f"{kind}{ENDINGS[kind]}",
            kind,
            classes,
            regions,
            ["kidney", "tumour"],
            tmp_path / "ct",
        )
        for name, expected in {"kidney": classes.voxels > 0, "tumour": classes.voxels == 2}.items():
            assert np.array_equal(read_labels(file, Names.parse([name]), grid).volume.voxels, expected)


def liver_areas(tmp_path, grid, outlines):
    labels = read_labels(write_structure_set(tmp_path / "rs.dcm", [("liver", outlines)]), NAMES, grid)
    return np.count_nonzero(labels.volume.voxels, axis=(1, 2)).tolist()


@pytest.mark.filterwarnings("ignore:The value length")
def test_every_outline_that_encloses_something_is_filled_once(tmp_path, grid):
    again = np.roll(square(2, 6, 2), 1, axis=0)[::-1] + np.array([0.001, 0, 0])
    outlines = [
        ("INTERPOLATED_PLANAR", square(2, 6, 0)),
        ("OPEN_PLANAR", [*square(2, 6, 1), square(2, 6, 1)[0]]),
        *(square(2, 6, 2), again),
        *[square(2, 6, 3), square(4, 4, 3)] * 2,
        *(square(2, 6, 4), square(5, 9, 4)),
        *(square(1, 9, 5), square(2, 8, 5), square(5, 5, 5)),
    ]
    assert liver_areas(tmp_path, grid, outlines) == [25, 25, 25, 24, 46, 81 - 49 + 1]
    assert (
        liver_areas(tmp_path, grid, [("CLOSEDPLANAR_XOR", square(*each, 0)) for each in ((2, 6), (5, 9))])[0]
        == 42
    )


@pytest.mark.parametrize("kind", ["OPEN_PLANAR", "OPEN_NONPLANAR", "POINT"])
@pytest.mark.parametrize("others", [[], [square(2, 6, 0)]])
def test_a_contour_that_would_be_left_out_is_an_error(tmp_path, grid, kind, others):
    with pytest.raises(InputError, match=r"rs\.dcm: 'liver' has .* enclose"):
        liver_areas(tmp_path, grid, [*others, (kind, square(2, 6, 1)[: 1 if kind == "POINT" else 4])])


def test_a_marker_is_no_structure(tmp_path, grid):
    file = write_structure_set(
        tmp_path / "rs.dcm", [("liver", [square(2, 6, 0)]), ("iso", [("POINT", [(1, 1, 1)])])]
    )
    assert structure_names(file) == ["liver"]
    assert read_labels(file, NAMES, grid).notices == ["left out, as they are points or lines: iso"]


def test_signs_and_punctuation_tell_two_structures_of_one_file_apart(tmp_path, grid):
    spellings = ["Liver+5mm", "Liver-5mm", "PTV 5.4", "PTV 5,4"]
    file = write_structure_set(
        tmp_path / "rs.dcm", [(name, [square(2, 4, z)]) for z, name in enumerate(spellings)]
    )
    names = names_in([structure_names(file), ["liver-5MM "]], file)
    assert len(names.structures) == len(set(names.slugs.values())) == 4
    assert names.select(list(names.slugs.values())) == list(names.structures)
    for z, name in enumerate(spellings):
        classes = read_labels(file, Names.parse([name]), grid).volume.voxels
        assert np.flatnonzero(classes.any(axis=(1, 2))).tolist() == [z]
    assert read_labels(file, Names.parse({"both": spellings[:2]}), grid).volume.voxels.sum() == 18
    with pytest.raises(InputError, match="differs in punctuation alone"):
        read_labels(file, Names.parse(["ptv_5_4"]), grid)


def test_a_segs_modifiers_tell_left_from_right(tmp_path, grid):
    classes, file = blotches(grid), tmp_path / "seg.dcm"
    write_result(file, "dicom-seg", classes, Names.parse(["a", "b"]), ["a", "b"], tmp_path / "ct")
    segmentation = pydicom.dcmread(file)
    for segment, side in zip(segmentation.SegmentSequence, ("Right", "Left"), strict=True):
        segment.SegmentLabel = "Kidney"
        segment.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [
            item(CodeMeaning=side)
        ]
    segmentation.save_as(file)
    assert structure_names(file) == ["Kidney Right", "Kidney Left"]
    assert np.array_equal(
        read_labels(file, Names.parse(["right_kidney", "kidney_left"]), grid).volume.voxels, classes.voxels
    )

    segmentation.SegmentSequence[1].SegmentLabel = "Lung"
    segmentation.save_as(file)
    assert np.array_equal(
        read_labels(file, Names.parse(["kidney", "lung_left"]), grid).volume.voxels, classes.voxels
    )


def test_a_seg_nrrd_without_segments_is_a_label_map_and_no_value_is_dropped(tmp_path, grid):
    values = 6 * ball(SHAPE, (9, 9, 3), 4)
    sitk.WriteImage(sitk.GetImageFromArray(values.T.astype(np.uint8)), file := tmp_path / "a.seg.nrrd")
    assert np.array_equal(NAMES.decode(grid.to_stored(read_labels(file, NAMES, grid).volume.voxels)), values)
    with pytest.raises(InputError, match="no segment has the value 6"):
        read_labels(write_slicer(file, [values], [("liver", 0, 1)]), NAMES, grid)


def test_a_dicom_result_needs_a_series_with_uids(tmp_path, grid):
    classes = Volume(np.ones(grid.shape, np.uint8), grid)
    write_series(tmp_path / "blank", np.zeros(SHAPE, np.int16), LPS, StudyInstanceUID="")
    for scan, cause in (
        (tmp_path / "blank", "without.*StudyInstanceUID"),
        (tmp_path / "a.nii", "this is none"),
    ):
        with pytest.raises(InputError, match=cause):
            write_result(tmp_path / "out.dcm", "rtstruct", classes, NAMES, ["spleen"], scan)


@pytest.mark.parametrize(
    ("kind", "bowel", "ml"), [("planning", "Bowel_sm_planCT", 416), ("cone_beam", "Bowel_sm_CBCT", 358)]
)
def test_real_contours(tmp_path, real_data, kind, bowel, ml):
    series, source = (
        real_data / "formats/rtstruct" / part for part in (f"{kind}_ct", f"{kind}_structures/1-1.dcm")
    )
    grid, alone, names = (
        read_scan([series]).grid,
        Names.parse([bowel]),
        names_in([structure_names(source)], source),
    )
    assert millilitres(read_labels(source, alone, grid).volume, alone)[bowel] == pytest.approx(ml, rel=0.01)
    assert_round_trip(tmp_path, read_labels(source, names, grid).volume, names, series, ENDINGS)


def test_the_real_dicom_seg_equals_the_nrrd_beside_it(tmp_path, real_data):
    folder, names = real_data / "formats/dicom_seg", Names.parse(["liver"])
    grid = read_scan([folder / "ct-3slice"]).grid
    ours, theirs = (
        read_labels(folder / file, names, grid).volume for file in ("liver.dcm", "liver_seg.nrrd")
    )
    assert ours.voxels.any() and np.array_equal(ours.voxels, theirs.voxels)
    assert_round_trip(tmp_path, ours, names, folder / "ct-3slice", ENDINGS)


@pytest.mark.parametrize("file", ["Segmentation.seg.nrrd", "SegmentationOverlapping.seg.nrrd"])
def test_real_slicer_files(tmp_path, real_data, file):
    source, scan = real_data / "formats/slicer" / file, real_data / "formats/slicer/CTChest4.nrrd"
    grid, layers = (
        read_scan([scan]).grid,
        sitk.GetArrayFromImage(sitk.ReadImage(source)).reshape(34, 128, 128, -1),
    )
    for index, name in enumerate(structure_names(source)):
        mask = read_labels(source, Names.parse([name]), grid).volume.voxels
        assert np.array_equal(grid.to_stored(mask).T, layers[..., index // 7] == index % 7 + 1)
    names = names_in([structure_names(source)], source)
    assert_round_trip(
        tmp_path, read_labels(source, names, grid).volume, names, scan, ["nifti", "nrrd", "seg.nrrd"]
    )


def test_real_masks(tmp_path, real_data):
    source = real_data / "formats/mask_per_organ/s0327/segmentations"
    files = Masks(tuple(source.iterdir()))
    names = names_in([structure_names(files)], source)
    classes = read_labels(files, names, None).volume
    assert_round_trip(tmp_path, classes, names, source, ["nifti", "seg.nrrd"])
    written = stored(tmp_path / "nifti/case.nii.gz")
    masks = {value: stored(source / f"{name}.nii.gz") > 0 for name, (value,) in names.structures.items()}
    # A few of these masks overlap, which one label map cannot show.
    alone = sum(mask.view(np.uint8) for mask in masks.values()) < 2
    assert np.sum(~alone) < 0.001 * np.count_nonzero(written) and written[~alone].all()
    for value, mask in masks.items():
        assert np.array_equal((written == value) & alone, mask & alone)

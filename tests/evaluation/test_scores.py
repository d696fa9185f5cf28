import json
import math

import nibabel as nib
import numpy as np
import pytest
import surface_distance
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from support import ball, execute, save, volume, write_json

from nnseg_ext.data.labels import Labels
from nnseg_ext.data.names import Names
from nnseg_ext.evaluation import surface
from nnseg_ext.evaluation.evaluate import evaluate
from nnseg_ext.evaluation.scores import score_case
from nnseg_ext.evaluation.tolerances import tolerances

pytestmark = pytest.mark.filterwarnings("ignore:Please import:DeprecationWarning")


def deepmind(reference, prediction, spacing, tolerance):
    found = surface_distance.compute_surface_distances(reference, prediction, spacing)
    areas = [found["surfel_areas_gt"].sum(), found["surfel_areas_pred"].sum()]
    return (
        surface_distance.compute_surface_dice_at_tolerance(found, tolerance),
        surface_distance.compute_robust_hausdorff(found, 95),
        np.average(surface_distance.compute_average_surface_distance(found), weights=areas),
    )


@pytest.mark.parametrize("query_cost", [0, 10**9], ids=["tree", "transform"])
@given(
    st.integers(0, 10**6), st.tuples(*[st.sampled_from([0.7, 1.0, 3.0, 5.0])] * 3), st.sampled_from([0, 1, 3])
)
def test_surface_scores_are_deepminds(query_cost, seed, spacing, blur):
    fields = ndimage.gaussian_filter(
        np.random.default_rng(seed).random((2, 9, 30, 17)), (0, blur, blur, blur)
    )
    masks = [field > np.quantile(field, share) for field, share in zip(fields, (0.7, 0.98), strict=True)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(surface, "NEAR_QUERY_VOXELS", query_cost)
        patch.setattr(surface, "FAR_QUERY_VOXELS", query_cost)
        ours = surface.surface_scores(*masks, spacing, 3.0)
    assert (ours.nsd, ours.hd95, ours.assd) == pytest.approx(deepmind(*masks, spacing, 3.0), abs=1e-6)


def _agree_with_both_references(folder, source, names_file):
    image, names = nib.load(source), Names.read(names_file)
    truth = np.asarray(image.dataobj).astype(np.uint8)
    guess = ndimage.affine_transform(truth, np.diag([1.02, 0.99, 1]), (-2, 1.5, 1), order=0)
    for name, voxels in {"truth": truth, "guess": guess}.items():
        save(folder / name / "case.nii.gz", voxels, image.affine)
    scores = evaluate(folder / "truth", [folder / "guess"], folder / "out", names_file).scores.set_index(
        "structure"
    )

    values = {name: group[0] for name, group in names.structures.items()}
    description = write_json(
        folder / "d.json", {"labels": {"background": 0, **values}, "file_ending": ".nii.gz"}
    )
    plans = write_json(folder / "p.json", {"label_manager": "LabelManager"})
    arguments = (folder / "truth", folder / "guess", "-djfile", description, "-pfile", plans, "-np", 1)
    execute("nnUNetv2_evaluate_folder", *arguments)
    theirs = json.loads((folder / "guess/summary.json").read_text())["mean"]

    spacing = [float(mm) for mm in image.header.get_zooms()]
    assert len(set(spacing)) > 1
    for name, tolerance in tolerances(names, {}).items():
        ours, counts, value = scores.loc[name], theirs[str(values[name])], values[name]
        assert ours.dice == pytest.approx(counts["Dice"], abs=1e-12) and 0 < ours.dice < 1
        assert (ours.precision, ours.recall) == pytest.approx(
            (counts["TP"] / counts["n_pred"], counts["TP"] / counts["n_ref"])
        )
        assert ours.volume_error_ml == pytest.approx(
            (counts["n_pred"] - counts["n_ref"]) * math.prod(spacing) / 1000
        )
        expected = deepmind(truth == value, guess == value, spacing, tolerance)
        assert (ours.nsd, ours.hd95, ours.assd) == pytest.approx(expected, abs=1e-6)


def test_phantom_scores_are_nnunets_and_deepminds(tmp_path, labelled_cohort):
    _agree_with_both_references(
        tmp_path, labelled_cohort.test_labels / "phantom05.nii.gz", labelled_cohort.names
    )


def test_real_scores_are_nnunets_and_deepminds(tmp_path, real_data):
    source = real_data / "abdomen_fullres/labels/btcv_0039.nii.gz"
    _agree_with_both_references(tmp_path, source, real_data / "abdomen/labels.json")


def test_empty_masks():
    names = Names.parse({"missed": 1, "invented": 2, "absent": 3})
    organ, allowed = ball((10, 10, 10), (5, 5, 5), 3).astype(np.uint8), tolerances(names, {})
    reference, diagonal = Labels(volume(organ, (2, 3, 6))), 70
    missed, invented, absent = score_case(reference, Labels(volume(2 * organ, (2, 3, 6))), names, allowed)
    for score in (missed, invented, *score_case(reference, None, names, allowed)):
        assert (score.dice, score.precision, score.recall, score.nsd) == (0, 0, 0, 0)
        assert (score.hd95, score.assd) == (diagonal, diagonal)
    assert (missed.status, invented.status, absent.status) == ("missed", "false positive", "both empty")
    assert np.isnan(
        [absent.dice, absent.precision, absent.recall, absent.nsd, absent.hd95, absent.assd]
    ).all()


def test_tolerances_follow_the_organ_however_it_is_spelt():
    expected = {
        "Liver": 5,
        "LeftKidney": 3,
        "kidneys": 3,
        "Duodenum": 7,
        "Oesophagus": 3,
        "liver_tumour": 2,
        "colon": 9,
    }
    names = Names.parse({name: value for value, name in enumerate(expected, start=1)})
    assert tolerances(names, {"COLON": 9}) == expected

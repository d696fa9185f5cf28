import json
import logging
import pickle
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import nnUNetDatasetBlosc2
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from pydantic import ValidationError
from safetensors.torch import save_file
from support import DATASET, ON_CPU, TINY, ModelledHardware, ball, planned, save, write_json

from nnseg_ext.data.names import Names
from nnseg_ext.data.phantoms import write_cohort
from nnseg_ext.data.sources import Sources
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError
from nnseg_ext.pipeline.train import train
from nnseg_ext.planning.fingerprint import take_fingerprint
from nnseg_ext.planning.planner import Planner
from nnseg_ext.planning.plans import Plans
from nnseg_ext.planning.settings import load_settings
from nnseg_ext.training.augment import random_warp

H100, LAPTOP = ModelledHardware(6e7, is_gpu=True), ModelledHardware(6e5)


def intensities(fold):
    return fold.plans.content["foreground_intensity_properties_per_channel"]["0"]


def test_statistics_are_the_same_from_full_and_from_sparse_labels(tmp_path):
    full = write_cohort(tmp_path / "full", full=6, sparse=0, unlabelled=0, test=0, spacing=5)
    sparse = write_cohort(tmp_path / "sparse", full=0, sparse=6, unlabelled=2, test=0, spacing=5, every=10)
    expected, found = (
        intensities(planned(tmp_path / f"work{i}", c.sources)) for i, c in enumerate((full, sparse))
    )
    for figure, tolerance in {
        "mean": 3,
        "median": 3,
        "std": 3,
        "percentile_00_5": 12,
        "percentile_99_5": 12,
    }.items():
        assert found[figure] == pytest.approx(expected[figure], abs=tolerance)


def test_fingerprint_of_full_labels_is_nnunets(tmp_path, labelled_cohort):
    fold = planned(tmp_path, labelled_cohort.sources)
    with fold.workspace.activated():
        extractor = DatasetFingerprintExtractor(501, num_processes=1)
        extractor.num_foreground_voxels_for_intensitystats = 1e6
        ours, theirs = extractor.run(), extractor.run(overwrite_existing=True)
    for key in ("spacings", "shapes_after_crop", "median_relative_size_after_cropping"):
        assert np.allclose(ours[key], theirs[key])
    assert intensities(fold) == pytest.approx(theirs["foreground_intensity_properties_per_channel"][0], abs=1)


def test_lone_slices_of_a_thin_scan_all_reach_teacher_and_student(tmp_path, caplog):
    drawn = {"thin": np.arange(3, 99, 8), "crowded": np.array([10, 12, 50])}
    for case, thickness in {"thin": 1, "crowded": 1, "b": 2.5, "c": 2.5, "d": 2.5}.items():
        shape, affine = (24, 24, int(100 / thickness)), np.diag([2.5, 2.5, thickness, 1])
        labels = np.zeros(shape, np.uint8)
        labels[8:16, 8:16, drawn.get(case, slice(None))] = 1
        noise = np.random.default_rng(len(case) + ord(case[0])).integers(-500, 500, shape, np.int16)
        save(tmp_path / "images" / f"{case}.nii.gz", noise, affine)
        save(tmp_path / "labels" / f"{case}.nii.gz", labels, affine)
    sources = Sources(tmp_path / "images", tmp_path / "labels", Names.parse({"liver": 1}), sparse=True)
    with caplog.at_level(logging.WARNING):
        fold = planned(tmp_path, sources, [*TINY, "spacing=2.5"])

    def slices(configuration, case):
        return np.flatnonzero((fold.store(configuration).load(case).labels[0] == 1).any(axis=(1, 2)))

    assert np.array_equal(slices("2d", "thin"), drawn["thin"])
    assert np.array_equal(np.unique(fold.store("2d").load("thin").annotated[:, 0]), drawn["thin"])
    assert len(slices("3d_iso", "thin")) == 12
    assert caplog.messages == []

    planned(tmp_path, sources, [*TINY, "spacing=5"])
    assert caplog.messages == ["crowded: 1 annotated slices collide with another in 3d_iso."]


@pytest.mark.parametrize("configuration", ["2d", "3d_iso"])
def test_preprocessing_is_nnunets_and_its_loader_reads_it(tiny, configuration):
    manager, case = PlansManager(tiny.plans.to_json()), tiny.dataset.cases["phantom00"]
    settings, store = manager.get_configuration(configuration), tiny.store(configuration)
    image, labels, _ = DefaultPreprocessor(verbose=False).run_case(
        [str(case.images[0])], str(case.label), manager, settings, tiny.dataset.description
    )
    np.testing.assert_allclose(store.load(case.name).image[:], image, atol=1e-5)
    assert np.mean(store.load(case.name).labels[:] == labels.clip(0)) > 0.9999

    patch, label_manager = settings.patch_size, manager.get_label_manager(tiny.dataset.description)
    loader = nnUNetDataLoader(nnUNetDatasetBlosc2(str(store.labelled)), 4, patch, patch, label_manager, 0.5)
    assert tuple(next(loader)["data"].shape) == (4, 1, *patch)


def test_an_existing_nnunet_data_set_of_masked_mri_in_nrrd_works_as_it_is(tmp_path):
    raw = Workspace.under(tmp_path).raw / DATASET
    for folder in ("imagesTr", "labelsTr"):
        (raw / folder).mkdir(parents=True)
    for case in range(3):
        brain, organ = ball((30, 34, 38), (15, 17, 19), 11), ball((30, 34, 38), (15, 17, 19), 5)
        for channel in range(2):
            noise = np.random.default_rng([case, channel]).uniform(1, 50, brain.shape)
            sitk.WriteImage(
                sitk.GetImageFromArray(brain * noise + 99 * organ),
                raw / f"imagesTr/c{case}_000{channel}.nrrd",
            )
        sitk.WriteImage(sitk.GetImageFromArray(organ.astype(np.uint8)), raw / f"labelsTr/c{case}.nrrd")
    description = {"channel_names": {"0": "T1", "1": "T2"}, "labels": {"background": 0, "liver": 1}}
    write_json(raw / "dataset.json", description | {"numTraining": 3, "file_ending": ".nrrd"})

    fold = planned(tmp_path, None, [*TINY, "spacing=1.5", "locator.spacing=2"])
    manager, case = PlansManager(fold.plans.to_json()), fold.dataset.cases["c0"]
    settings = manager.get_configuration("3d_iso")
    assert (settings.normalization_schemes, settings.use_mask_for_norm) == (
        ["ZScoreNormalization"] * 2,
        [True] * 2,
    )
    expected, *_ = DefaultPreprocessor(verbose=False).run_case(
        list(map(str, case.images)), None, manager, settings, fold.dataset.description
    )
    np.testing.assert_allclose(fold.store("3d_iso").load("c0").image[:], expected, atol=1e-4)
    assert list(train(501, tmp_path / "model", engine=ON_CPU, workspace=fold.workspace).table["model"]) == [
        "liver"
    ]


def test_folds_that_split_a_patient_are_refused(tmp_path, cohort):
    fold = planned(tmp_path, cohort.sources)
    split = json.loads((fold.workspace.preprocessed / DATASET / "splits_final.json").read_text())[0]
    table = f"\ufeffCase;Patient\r\n{split['train'][0]};P\r\n;\r\n{split['val'][0]};P\r\n"
    (fold.workspace.raw / DATASET / "cases.csv").write_text(table, encoding="utf-8")
    with pytest.raises(InputError, match="whose patient also validates"):
        planned(tmp_path, cohort.sources)


@pytest.fixture(scope="module")
def decide(tmp_path_factory, cohort):
    """Plans for the phantoms as if they were 1 mm scans, without preprocessing them."""
    folder = tmp_path_factory.mktemp("decide")
    fold = planned(folder, cohort.sources)
    measured = take_fingerprint(fold.dataset, folder / "records")
    fine = [
        replace(
            facts,
            grid=replace(facts.grid, affine=np.eye(4), header=None),
            shape=tuple(facts.extent.astype(int).tolist()),
        )
        for facts in measured.cases
    ]

    def plans(hardware, budget=None, preset=None, overrides=()):
        with fold.workspace.activated():
            settings = load_settings(preset, overrides)
            return Planner(fold.dataset, replace(measured, cases=fine), settings, hardware, budget).plan()

    return plans


def test_a_gpu_gets_a_run_of_nnunets_size(decide, monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    plans = decide(H100)
    student, recipe = plans.configurations["3d_iso"], plans.recipes["3d_iso"]
    assert recipe.steps + plans.recipes["3d_teacher"].steps == 250_000
    assert (recipe.optimizer, recipe.learning_rate, recipe.mirror_axes) == ("muon", 0.001, ())
    assert student.width == 32
    assert student.spacing == (1, 1, 1) and np.prod(student.patch_size) > 0.8 * 128**3
    assert "bowel" not in plans.pipeline.experts + plans.pipeline.largest_component
    assert len(plans.pipeline.experts) == 8


@pytest.mark.parametrize(
    "overrides", [["student.patch=16,128,128"], ["method=nnunet", "student.network=unet2d"]]
)
def test_no_flip_or_turn_brings_a_sided_structure_to_the_other_side(decide, overrides):
    mirrored = [f"{stage}.mirror=true" for stage in ("teacher", "student", "locator")]
    plans, random = decide(H100, overrides=[*overrides, *mirrored]), np.random.default_rng(0)
    for name in plans.configurations:
        recipe, dimensions = plans.recipes[name], len(plans.configurations[name].patch_size)
        assert recipe.mirror_axes == tuple(range(dimensions - 1))
        warps = [random_warp(random, dimensions, 2, recipe.max_rotation) for _ in range(200)]
        assert min(matrix[-1, -1] for matrix in warps if matrix is not None) > 0.5


def test_a_wrong_weights_file_is_refused_before_any_training_and_idle_settings_are_listed(decide, tmp_path):
    save_file({"other": torch.zeros(3)}, file := tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="not the weights of timm/swin"):
        decide(H100, overrides=[f"teacher.weights={file}"])
    plans = decide(
        H100, overrides=["method=supervised", "teacher.epochs=3", "student.handover=1", "student.epochs=3"]
    )
    unused = {row[0]: row[1] for row in plans.pipeline.decision_rows()}["unused settings"]
    assert unused == "teacher.epochs, student.handover"


def test_a_small_gpu_gets_a_smaller_patch(decide):
    small, large = (decide(replace(H100, memory_gb=gb)).configurations["3d_iso"].patch_size for gb in (4, 80))
    assert np.prod(small) < np.prod(large) / 2


def test_a_cpu_gets_an_hour_and_a_budget_sizes_the_run(decide):
    short, hour, day = (decide(LAPTOP, budget) for budget in (600, None, 86400))
    for plans, seconds in ((short, 600), (hour, 3600), (day, 86400)):
        assert 0.85 * seconds < plans.pipeline.expected_seconds <= seconds
    spacings = [plans.configurations["3d_iso"].spacing[0] for plans in (short, hour, day)]
    assert spacings[0] > spacings[1] > spacings[2]
    assert (hour.recipes["3d_iso"].optimizer, hour.recipes["3d_iso"].mirror_axes) == ("muon", ())
    assert not hour.pipeline.validates
    assert any("too few" in decision.reason for decision in hour.pipeline.decisions)


def test_a_student_without_a_3d_teacher_trusts_a_brief_teacher_less_unless_told_otherwise(decide):
    students = (
        decide(
            H100,
            None,
            preset,
            [f"teacher.epochs={epochs}", "teacher.steps_per_epoch=250", "student.supervised_share=0"],
        ).recipes["3d_iso"]
        for preset, epochs in ((None, 1), (None, 2), ("paper-intestine", 1))
    )
    assert [(each.pseudo_weight, each.handover) for each in students] == [(0.3, 1), (1, 0), (1, 0)]


@pytest.mark.parametrize(
    ("overrides", "student", "expert"),
    [
        (["student.epochs=1"], True, True),
        (["student.epochs=90"], "strong", "strong"),
        (["student.epochs=90", "student.distort=true"], True, True),
        (["student.epochs=90", "expert.distort=false"], "strong", False),
        (["student.epochs=1", "student.distort=strong"], "strong", "strong"),
    ],
)
def test_a_run_that_sees_its_labels_often_deforms_them_more(decide, overrides, student, expert):
    plans = decide(H100, overrides=["spacing=2", *overrides])
    assert (plans.recipes["3d_iso"].distort, plans.recipes["expert_liver"].distort) == (student, expert)
    assert plans.recipes["2d"].distort is plans.recipes["3d_locator"].distort is True


def test_intestine_preset_is_the_papers(decide):
    plans = decide(H100, preset="paper-intestine")
    assert list(plans.configurations) == ["2d", "3d_iso"]
    for name, patch in (("2d", (256, 256)), ("3d_iso", (16, 256, 256))):
        recipe, configuration = plans.recipes[name], plans.configurations[name]
        assert (configuration.patch_size, set(configuration.spacing)) == (patch, {1})
        assert (recipe.optimizer, recipe.learning_rate, recipe.schedule) == ("sgd", 0.01, "poly")
        assert (recipe.epochs, recipe.patience, recipe.ce_weight, recipe.augment) == (500, 30, 0.3, False)
        assert recipe.mirror_axes and recipe.cutout == (name == "3d_iso")
    assert (plans.pipeline.tile_step, plans.pipeline.largest_component) == (0.5, ())


def test_japa_preset_is_the_papers(decide):
    plans = decide(H100, preset="paper-japa")
    for name in ("3d_iso", "expert_liver"):
        recipe, configuration = plans.recipes[name], plans.configurations[name]
        assert configuration.architecture.network_class_name.endswith("UnpaddedUNet")
        assert (configuration.patch_size, configuration.batch_size) == ((116, 132, 132), 3)
        assert (recipe.epochs, recipe.learning_rate, recipe.augment, recipe.mirror_axes) == (
            30,
            1e-4,
            False,
            (),
        )
    assert plans.configurations["expert_liver"].expert.start == "new_head"
    assert plans.recipes["expert_liver"].steps > plans.recipes["expert_gallbladder"].steps
    assert not plans.pipeline.taught


def test_real_organs_are_judged_compact_and_full_labels_raise_no_question(tmp_path, real_data):
    data = real_data / "abdomen"
    fold = planned(tmp_path, Sources(data / "images", data / "labels", data / "labels.json"), ["spacing=8"])
    # In some of these scans the ascending aorta is a piece of its own.
    assert set(fold.dataset.names.structures) - set(fold.plans.pipeline.experts) == {"aorta"}
    assert not fold.plans.pipeline.taught


def test_plans_cannot_be_changed_at_any_depth_and_survive_a_worker(tiny):
    plans, student = tiny.plans, tiny.plans.configurations["3d_iso"]
    for mapping in (plans.content, plans.intensities["0"], plans.recipes, student.architecture.arch_kwargs):
        with pytest.raises(TypeError):
            mapping["other"] = 1
    with pytest.raises(ValidationError):
        student.batch_size = 9
    plans.to_json()["configurations"].clear()
    assert pickle.loads(pickle.dumps(plans)) == plans == Plans.read(tiny.preprocessed)


def test_plans_with_a_slip_are_refused_by_their_name(tiny):
    content = tiny.plans.to_json()
    content["configurations"]["3d_iso"]["patch_size"] = "large"
    with pytest.raises(InputError, match=r"mine\.json: the plans are damaged.*patch_size"):
        Plans.parse(content, "mine.json")

import inspect
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from support import DATASET, TINY, planned, save, stored

from nnseg_ext.data.volumes import read_label_values, write_volume
from nnseg_ext.data.workspace import Workspace
from nnseg_ext.errors import InputError
from nnseg_ext.inference.checkpoints import FINAL, read_checkpoint
from nnseg_ext.inference.window import SlidingWindow
from nnseg_ext.networks.build import build_network
from nnseg_ext.training import trainer as loop
from nnseg_ext.training.pseudo_labels import PseudoLabels

CPU = torch.device("cpu")


def make_trainer(fold, configuration, name=None):
    with fold.workspace.activated():
        name = name or fold.stages[configuration]
        return get_trainer_from_args(DATASET, configuration, fold.name, name, "nnsegPlans", device=CPU)


@pytest.fixture
def copy(tiny, tmp_path):
    shutil.copytree(tiny.workspace.raw.parent, tmp_path / "copy")
    return replace(tiny, workspace=Workspace.under(tmp_path / "copy"))


@pytest.mark.parametrize(
    ("ours", "theirs"), [(loop.StageTrainer, nnUNetTrainer), (SlidingWindow, nnUNetPredictor)]
)
def test_each_hook_still_exists_in_nnunet_with_our_parameters(ours, theirs):
    hooks = {
        loop.StageTrainer: [
            *("__init__", "build_network_architecture", "initialize", "configure_optimizers", "_build_loss"),
            *("do_split", "save_checkpoint", "load_checkpoint", "run_training", "perform_actual_validation"),
        ],
        SlidingWindow: ["_internal_maybe_mirror_and_predict"],
    }
    for hook in hooks[ours]:
        own, stock = (inspect.signature(getattr(owner, hook)).parameters for owner in (ours, theirs))
        assert hook in vars(ours)
        assert len(own) == len(stock) if hook == "load_checkpoint" else list(own) == list(stock)


def test_an_expert_starts_with_the_generalists_weights_and_probability(copy):
    trainer, generalist = make_trainer(copy, "expert_liver"), copy.weights("3d_iso")
    trainer.initialize()
    trainer.start_weights()
    torch.testing.assert_close(dict(trainer.network.body.state_dict()), dict(generalist))

    network = build_network(copy.plans.configuration("3d_iso"), 1, 10)
    network.load_state_dict(generalist)
    patch, liver = torch.randn(1, 1, 24, 24, 24), copy.dataset.names.classes["liver"]
    expert = trainer.network(patch)[0]
    assert expert.shape[1] == 2
    torch.testing.assert_close(expert.softmax(dim=1)[:, 1], network(patch).softmax(dim=1)[:, liver])


def test_a_random_head_is_the_only_new_part(tiny):
    configuration = tiny.plans.configuration("expert_liver")
    expert = build_network(configuration | {"expert": {"head": "random"}}, 1, 10)
    generalist = tiny.weights("3d_iso")
    expert.start_from(generalist, with_head=False)
    for key, value in expert.body.state_dict().items():
        assert len(value) == 2 if "seg_layers" in key else torch.equal(value, generalist[key])


def test_an_interrupted_run_ends_as_an_uninterrupted_one(copy, monkeypatch):
    expected = {key: value.clone() for key, value in copy.weights("3d_iso").items()}
    shutil.rmtree(copy.folder("3d_iso"))
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    first, step = make_trainer(copy, "3d_iso"), loop.StageTrainer._step

    def interrupted(method, batch, index):
        if index == 3:
            raise KeyboardInterrupt
        return step(first, method, batch, index)

    first._step, first.quiet = interrupted, True
    with pytest.raises(KeyboardInterrupt):
        first.run_training()
    second = make_trainer(copy, "3d_iso")
    maybe_load_checkpoint(second, continue_training=True, validation_only=False)
    assert second.current_epoch == 1
    second.quiet = True
    second.run_training()
    torch.testing.assert_close(dict(copy.weights("3d_iso")), expected, atol=0, rtol=0)


def test_pretrained_weights_are_not_replaced_by_the_stages_own_start(copy):
    trainer = make_trainer(copy, "3d_iso", "nnUNetTrainerGeneralist")
    maybe_load_checkpoint(trainer, False, False, str(copy.checkpoint("3d_iso")))
    trainer.recipe, trainer.quiet = (
        trainer.recipe.model_copy(update={"learning_rate": 0, "head_learning_rate": 0}),
        True,
    )
    trainer.start_weights = lambda: pytest.fail("the weights were started again")
    trainer.run_training()
    key = "encoder.stages.0.0.convs.0.conv.weight"
    assert torch.equal(trainer.network.state_dict()[key], copy.weights("3d_iso")[key])


def test_early_stopping_keeps_the_best_epoch(tmp_path, labelled_cohort):
    fold = planned(tmp_path, labelled_cohort.sources, [*TINY, "student.epochs=20", "student.patience=2"])
    trainer, dice, weights = make_trainer(fold, "3d_iso"), iter([2, 9, 0, 0]), []

    def scripted(batch):
        weights.append({key: value.clone() for key, value in trainer.network.state_dict().items()})
        return {
            "loss": 0,
            "tp_hard": np.array([next(dice)]),
            "fp_hard": np.array([5]),
            "fn_hard": np.array([5]),
        }

    trainer._validate, trainer.quiet = scripted, True
    trainer.run_training()
    assert len(read_checkpoint(fold.folder("3d_iso") / FINAL)["logging"]["train_losses"]) == 4
    torch.testing.assert_close(dict(fold.weights("3d_iso")), weights[1])


def test_a_loss_that_is_not_finite_names_the_cure(copy):
    trainer = make_trainer(copy, "3d_iso")
    trainer.recipe = trainer.recipe.model_copy(update={"learning_rate": 1e38})
    with pytest.raises(InputError, match="lower learning_rate"):
        trainer.run_training()


def test_a_trainer_on_the_wrong_configuration_is_refused(tiny):
    with pytest.raises(InputError, match="Use 2d"):
        make_trainer(tiny, "3d_iso", "nnUNetTrainerSwinTeacher")


def test_pseudo_labels_complete_true_labels_on_the_scans_grid(tiny, cohort):
    labels = PseudoLabels(tiny, CPU)
    assert tiny.split.partial and tiny.split.unlabelled
    for case in tiny.split.pseudo_labelled:
        scan, truth = tiny.dataset.read(tiny.dataset.cases[case])
        pseudo = tiny.dataset.user_names.read_labels(labels.file(case), on=scan.grid).voxels
        assert labels.load(case, "3d_iso").labels[:].max() < tiny.dataset.names.ignore
        if truth:
            known = truth.voxels != tiny.dataset.names.ignore
            assert np.array_equal(pseudo[known], truth.voxels[known]) and truth.voxels[known].any()


def test_an_edited_pseudo_label_is_used_and_outlives_a_new_teacher(copy):
    labels, (edited, untouched) = PseudoLabels(copy, CPU), copy.split.unlabelled
    grid = read_label_values(labels.file(edited)).grid
    write_volume(labels.file(edited), np.full(grid.shape, 20, np.uint8), grid)
    before = labels.file(untouched).stat().st_mtime_ns
    copy.checkpoint("2d").touch()
    labels.prepare([edited, untouched], "3d_iso")
    assert (stored(labels.file(edited)) == 20).all()
    assert (labels.load(edited, "3d_iso").labels[:] == copy.dataset.names.classes["bowel"]).all()
    assert labels.file(untouched).stat().st_mtime_ns > before


def test_labels_changed_after_planning_are_noticed(copy):
    file = copy.workspace.raw / DATASET / "labelsTr" / "phantom00.nii.gz"
    save(file, stored(file) * 0)
    with pytest.raises(InputError, match="Run `nnseg plan` again"):
        make_trainer(copy, "3d_iso").run_training()

import inspect
import signal

import numpy as np
import pytest
import torch
from nnunetv2.run.run_training import maybe_load_checkpoint
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from scipy import ndimage
from support import CPU, DATASET, TINY, make_trainer, planned, save, stored

from nnseg_ext.data.volumes import read_label_values, write_volume
from nnseg_ext.errors import InputError
from nnseg_ext.inference.checkpoints import FINAL, read_checkpoint
from nnseg_ext.inference.labelling import Labelling
from nnseg_ext.networks.build import build_network
from nnseg_ext.stages.teachers import Teachers
from nnseg_ext.training import trainer as loop
from nnseg_ext.training.planned import PlannedTrainer
from nnseg_ext.training.stock import StockTrainer


def test_each_hook_still_exists_in_nnunet_with_our_parameters():
    hooks = {
        PlannedTrainer: ["__init__", "do_split", "print_to_log_file", "load_checkpoint", "run_training"],
        loop.StageTrainer: [
            "build_network_architecture",
            "initialize",
            "save_checkpoint",
            "perform_actual_validation",
        ],
        StockTrainer: ["initialize", "get_tr_and_val_datasets", "save_checkpoint", "on_epoch_end"],
    }
    for ours, names in hooks.items():
        for hook in names:
            own, stock = (
                inspect.signature(getattr(owner, hook)).parameters for owner in (ours, nnUNetTrainer)
            )
            assert hook in vars(ours)
            assert len(own) == len(stock) if hook == "load_checkpoint" else list(own) == list(stock)


def test_a_checkpoint_has_every_entry_of_nnunets(copy):
    stock = make_trainer(copy, "3d_iso", "nnUNetTrainerStock")
    with copy.workspace.activated():
        stock.initialize()
    stock.save_checkpoint(file := str(copy.workspace.results / "stock.pth"))
    assert (
        torch.load(file, weights_only=False).keys()
        <= read_checkpoint(copy.networks["3d_iso"].checkpoint()).keys()
    )


def test_an_expert_starts_with_the_generalists_weights_and_probability(copy):
    trainer, generalist = make_trainer(copy, "expert_liver"), copy.networks["3d_iso"].weights()
    trainer.initialize()
    trainer.stage.start_weights(trainer.network)
    torch.testing.assert_close(dict(trainer.network.body.state_dict()), dict(generalist))

    network = build_network(copy.plans.configurations["3d_iso"], 1, 10)
    network.load_state_dict(generalist)
    patch, liver = torch.randn(1, 1, 24, 24, 24), copy.dataset.names.classes["liver"]
    expert = trainer.network(patch)[0]
    assert expert.shape[1] == 2
    torch.testing.assert_close(
        expert.softmax(dim=1)[:, 1], network(patch).softmax(dim=1)[:, liver], atol=1e-4, rtol=0
    )


def test_a_random_head_is_the_only_new_part(tiny):
    configuration = tiny.plans.configurations["expert_liver"]
    expert = build_network(
        configuration.updated(expert={"organ": "liver", "label": 5, "start": "new_head"}), 1, 10
    )
    generalist = tiny.networks["3d_iso"].weights()
    expert.start_from(generalist, with_head=False)
    for key, value in expert.body.state_dict().items():
        assert len(value) == 2 if "seg_layers" in key else torch.equal(value, generalist[key])


@pytest.mark.parametrize(
    ("configuration", "name", "number"),
    [
        ("2d", "nnUNetTrainerSwinTeacher", signal.SIGTERM),
        ("3d_iso", "nnUNetTrainerStudent", signal.SIGINT),
        ("3d_iso", "nnUNetTrainerMeanTeacher", signal.SIGTERM),
        ("3d_iso", "nnUNetTrainerCrossPseudo", signal.SIGTERM),
    ],
)
def test_a_signal_saves_within_the_epoch_and_the_run_ends_as_an_unbroken_one(
    copy, configuration, name, number
):
    unbroken, first = (make_trainer(copy, configuration, name) for _ in range(2))
    unbroken.run_training()

    def interrupted(patches, step):
        if step == 2:
            signal.raise_signal(number)
        return loop.StageTrainer.step(first, patches, step)

    first.step = interrupted
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        first.run_training()
    second = make_trainer(copy, configuration, name)
    maybe_load_checkpoint(second, continue_training=True, validation_only=False)
    assert (second.current_epoch, len(second.epoch.losses)) == (1, 1)
    second.run_training()
    torch.testing.assert_close(second.networks.state_dict(), unbroken.networks.state_dict(), atol=0, rtol=0)
    assert second.logger.get_value("train_losses", None) == unbroken.logger.get_value("train_losses", None)


def test_memory_that_runs_out_names_the_cure(copy):
    trainer = make_trainer(copy, "3d_iso")
    trainer.step = lambda patches, step: torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(InputError, match=r"3d_iso: memory ran out.*smaller patch"):
        trainer.run_training()


def test_pretrained_weights_are_not_replaced_by_the_stages_own_start(copy, monkeypatch):
    trainer = make_trainer(copy, "3d_iso", "nnUNetTrainerGeneralist")
    trainer.recipe = trainer.recipe.model_copy(update={"learning_rate": 0, "head_learning_rate": 0})
    maybe_load_checkpoint(trainer, False, False, str(copy.networks["3d_iso"].checkpoint()))
    monkeypatch.setattr(
        type(trainer.stage), "start_weights", lambda *_: pytest.fail("they were started again")
    )
    trainer.run_training()
    key = "encoder.stages.0.0.convs.0.conv.weight"
    assert torch.equal(trainer.network.state_dict()[key], copy.networks["3d_iso"].weights()[key])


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
    assert len(read_checkpoint(fold.networks["3d_iso"].folder / FINAL)["logging"]["train_losses"]) == 4
    torch.testing.assert_close(dict(fold.networks["3d_iso"].weights()), weights[1])


def test_a_loss_that_is_not_finite_names_the_cure(copy):
    trainer = make_trainer(copy, "3d_iso")
    trainer.recipe = trainer.recipe.model_copy(update={"learning_rate": 1e38})
    with pytest.raises(InputError, match="lower learning_rate"):
        trainer.run_training()


def test_a_trainer_on_the_wrong_configuration_is_refused(tiny):
    with pytest.raises(InputError, match="Use 2d"):
        make_trainer(tiny, "3d_iso", "nnUNetTrainerSwinTeacher")


def test_pseudo_labels_complete_true_labels_on_the_scans_grid(tiny, cohort):
    labels = tiny.pseudo_labels
    assert tiny.split.partial and tiny.split.unlabelled
    for case in tiny.split.pseudo_labelled:
        scan, truth = tiny.dataset.read(tiny.dataset.cases[case])
        pseudo = tiny.dataset.user_names.read_labels(labels.files.file(case), on=scan.grid).voxels
        assert labels.read(case, tiny.store("3d_iso")).labels[:].max() < tiny.dataset.names.ignore
        if truth:
            known = truth.voxels != tiny.dataset.names.ignore
            assert np.array_equal(pseudo[known], truth.voxels[known]) and truth.voxels[known].any()


def test_true_slices_tell_the_real_piece_from_a_larger_false_one(copy, monkeypatch):
    labels, case, names = copy.pseudo_labels, copy.split.sparse[0], copy.dataset.names
    truth, kidney = copy.dataset.read_labels(copy.dataset.cases[case]).voxels, names.classes["kidney_left"]
    unannotated = truth == names.ignore
    real = ndimage.binary_dilation(truth == kidney) & unannotated
    false = ~ndimage.binary_dilation(truth == kidney, np.ones((3, 3, 3)), iterations=4) & unannotated
    guess = Labelling((real | false) * np.uint8(kidney), np.ones(truth.shape, np.float32))
    monkeypatch.setattr(Teachers, "label", lambda *_: guess)
    labels.files.file(case).unlink()
    labels.prepare([case], [], CPU)
    found = copy.dataset.user_names.read_labels(labels.files.file(case)).voxels == kidney
    assert real.any() and np.array_equal(found, real | (truth == kidney))


def test_an_edited_pseudo_label_is_used_and_outlives_a_new_teacher(copy):
    labels, (edited, untouched) = copy.pseudo_labels, copy.split.unlabelled
    grid = read_label_values(labels.files.file(edited)).grid
    write_volume(labels.files.file(edited), np.full(grid.shape, 20, np.uint8), grid)
    before = labels.files.file(untouched).stat().st_mtime_ns
    make_trainer(copy, "2d").run_training()
    labels.prepare([edited, untouched], ["3d_iso"], CPU)
    assert (stored(labels.files.file(edited)) == 20).all()
    assert (labels.read(edited, copy.store("3d_iso")).labels[:] == copy.dataset.names.classes["bowel"]).all()
    assert labels.files.file(untouched).stat().st_mtime_ns > before


def test_cases_added_after_planning_are_noticed(copy):
    scans = copy.workspace.raw / DATASET / "imagesUnlabeled"
    save(scans / "new_0000.nii.gz", stored(scans / "phantom04_0000.nii.gz") + 1)
    with pytest.raises(InputError, match="Run `nnseg plan` again"):
        make_trainer(copy, "3d_iso")

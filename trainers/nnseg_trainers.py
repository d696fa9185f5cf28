"""The trainer names that `nnUNetv2_train -tr` finds through the variable nnUNet_extTrainer."""

from nnseg_ext.training import comparator_trainers, stages, stock, trainer


class nnUNetTrainerSwinTeacher(stages.TeacherTrainer):
    """2d: the Swin U-Net, on annotated slices."""


class nnUNetTrainerStudent(stages.StudentTrainer):
    """3d_iso: the 3D U-Net, on labels and the teacher's pseudo-labels."""


class nnUNetTrainerGeneralist(trainer.StageTrainer):
    """3d_iso: the same U-Net, on labels only."""


class nnUNetTrainerLocator(stages.LocatorTrainer):
    """3d_locator: the coarse U-Net that places the atlas."""


class nnUNetTrainerAtlasExpert(stages.ExpertTrainer):
    """expert_ORGAN: the generalist, tuned to one organ."""


class nnUNetTrainerRefiner(stages.RefinerTrainer):
    """3d_refine: the second stage of a coarse-to-fine pair."""


class nnUNetTrainerEntropyMin(comparator_trainers.EntropyMinTrainer):
    """3d_iso: entropy minimisation."""


class nnUNetTrainerMeanTeacher(comparator_trainers.MeanTeacherTrainer):
    """3d_iso: mean teacher."""


class nnUNetTrainerCrossPseudo(comparator_trainers.CrossPseudoTrainer):
    """3d_iso: cross pseudo supervision."""


class nnUNetTrainerBidirectional(comparator_trainers.BidirectionalTrainer):
    """3d_iso: bidirectional teaching."""


class nnUNetTrainerStock(stock.StockTrainer):
    """3d_iso: nnU-Net's own training, for as long as the plans say."""

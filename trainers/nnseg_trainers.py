"""The trainer names that `nnUNetv2_train -tr` finds through the variable nnUNet_extTrainer."""

from nnseg_ext.training import stages


class nnUNetTrainerSwinTeacher(stages.TeacherTrainer):
    """2d: the Swin U-Net, on annotated slices."""


class nnUNetTrainerStudent(stages.StudentTrainer):
    """3d_iso: the 3D U-Net, on labels and the teacher's pseudo-labels."""


class nnUNetTrainerGeneralist(stages.GeneralistTrainer):
    """3d_iso: the same U-Net, on labels only."""


class nnUNetTrainerLocator(stages.LocatorTrainer):
    """3d_locator: the coarse U-Net that places the atlas."""


class nnUNetTrainerAtlasExpert(stages.ExpertTrainer):
    """expert_ORGAN: the generalist, tuned to one organ."""

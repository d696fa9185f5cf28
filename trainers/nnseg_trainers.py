"""The trainer names that `nnUNetv2_train -tr` finds through the variable nnUNet_extTrainer.

Each stage and method declares its own. docs/plans.md lists them.
"""

from nnseg_ext.training.launch import trainer_classes

globals().update(trainer_classes())

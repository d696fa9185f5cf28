"""A method in one file: the supervised loss, and a constant that shows in the training's log."""

from nnseg_ext.training.methods import Method

OFFSET = 100


class ToyMethod(Method):
    def loss(self, forward, batch):
        assert batch.labelled < len(batch.images)
        return super().loss(forward, batch) + OFFSET

"""A stage in one file: it tunes the generalist, and may take its place in the model."""

from nnseg_ext.planning.settings import StageSettings
from nnseg_ext.stages.base import Section
from nnseg_ext.stages.network import NetworkStage


class PolisherSettings(StageSettings):
    share: float = 0.1
    epochs: int = 1


class Polisher(NetworkStage):
    title = section = "polisher"
    configuration, trainer = "3d_polish", "nnUNetTrainerPolisher"
    settings_type, is_base = PolisherSettings, True

    @classmethod
    def plan(cls, planner, given, seconds):
        size, parent = planner.sized[cls.section], planner.recipes["3d_iso"]
        recipe = planner.scheduler.fine_tuning(given, size, seconds, 1, parent, "generalist")
        yield cls.configuration, {"inherits_from": "3d_iso"}, recipe

    @property
    def needs(self):
        return ["3d_iso"]

    def start_weights(self, network):
        network.load_state_dict(self.fold.networks["3d_iso"].weights())

    def report(self, device):
        return Section("Polish", "", ["Steps"], [[self.recipe.steps]])

"""The seconds that a run spends outside its training steps."""

from nnseg_ext.planning.fingerprint import CaseFacts, Fingerprint
from nnseg_ext.planning.plans import ISOTROPIC, TEACHER
from nnseg_ext.planning.settings import Settings
from nnseg_ext.planning.sizing import Sized
from nnseg_ext.planning.splits import Cohort

# Building a network, loading its cases and saving it.
STAGE_SETUP_SECONDS = 2.0


def predict_seconds(size: Sized, scans: list[CaseFacts], settings: Settings) -> float:
    return sum(size.scan_tiles(facts, settings.tile_step) * size.speed.tile for facts in scans)


def pseudo_label_seconds(
    sized: dict[str, Sized], fingerprint: Fingerprint, unlabelled: list[CaseFacts], settings: Settings
) -> float:
    partial = [facts for facts in fingerprint.labelled if not facts.complete]
    return predict_seconds(sized[TEACHER], partial + unlabelled, settings) if TEACHER in sized else 0


def validation_seconds(
    sized: dict[str, Sized], fingerprint: Fingerprint, has_experts: bool, settings: Settings
) -> float:
    # Once to choose and once to score the choice; experts together cost about one generalist.
    networks = [*sized.values(), *([sized[ISOTROPIC]] if has_experts else [])]
    every_case = sum(predict_seconds(size, fingerprint.labelled, settings) for size in networks)
    return 2 * every_case / min(settings.folds, len(Cohort.of(fingerprint).patients))

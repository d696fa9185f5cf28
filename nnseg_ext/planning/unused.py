"""Settings that are sound, but that one data set's plans have no use for."""

from collections.abc import Collection

from nnseg_ext.planning.effects import PSEUDO_LABEL_KEYS
from nnseg_ext.planning.plans import ISOTROPIC, LOCATOR, REFINER, TEACHER
from nnseg_ext.planning.scheduler import SEMI_SUPERVISED
from nnseg_ext.planning.settings import MethodName, Settings, changed_keys

_STAGES = {
    "teacher": TEACHER,
    "student": ISOTROPIC,
    "refiner": REFINER,
    "locator": LOCATOR,
    "expert": "experts",
}


def unused_settings(
    settings: Settings, stages: Collection[str], method: MethodName, validates: bool
) -> list[str]:
    """No error, as one list of settings may serve data that needs a stage and data that does not."""
    idle = {
        **dict.fromkeys(PSEUDO_LABEL_KEYS, method != "teacher_student"),
        "consistency_weight": method not in SEMI_SUPERVISED,
        "patience": not validates,
    }
    return [
        key
        for key in changed_keys(settings)
        for stage, _, name in [key.partition(".")]
        if (name and (_STAGES[stage] not in stages or idle.get(name)))
        or (key == "experts" and key not in stages)
    ]

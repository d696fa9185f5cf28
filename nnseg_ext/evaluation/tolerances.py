"""How far a surface may be off and still count as right, for NSD."""

from collections.abc import Mapping

from nnseg_ext.data.names import Names
from nnseg_ext.data.spelling import SIDES, words

DEFAULT_MM = 2.0
# Those of the FLARE challenges.
_MM = {
    **dict.fromkeys(("liver", "pancreas", "stomach"), 5.0),
    **dict.fromkeys(("kidney", "lk", "rk", "spleen", "esophagus", "oesophagus"), 3.0),
    **dict.fromkeys(("aorta", "ivc", "inferiorvenacava", "postcava", "gallbladder", "adrenal"), 2.0),
    "duodenum": 7.0,
}


def tolerances(names: Names, given: Mapping[str, float]) -> dict[str, float]:
    """By structure. Sides, plurals, letter case and separators in a name do not matter."""
    known = {}
    for name in names.structures:
        organ = "".join(word for word in words(name) if word not in {*SIDES, "gland", "glands"})
        known[name] = _MM.get(organ, _MM.get(organ.removesuffix("s"), DEFAULT_MM))
    return known | dict(zip(names.select(list(given)), given.values(), strict=True))

"""FLARE 2022 (Ma et al.): the 50 labelled scans, and all others that are unpacked below Training.

python flare22.py FLARE22 --id 501 --name FLARE22
"""

from pathlib import Path

from nnseg_ext.cli.script import convert_from
from nnseg_ext.data.names import Names
from nnseg_ext.data.sources import Sources

STRUCTURES = """liver kidney_right spleen pancreas aorta inferior_vena_cava adrenal_right adrenal_left
    gallbladder esophagus stomach duodenum kidney_left"""


def sources(root: Path) -> Sources:
    labelled, names = root / "Training/FLARE22_LabeledCase50", Names.parse(STRUCTURES.split())
    return Sources(labelled / "images", labelled / "labels", names, unlabeled=root / "Training", sparse=False)


if __name__ == "__main__":
    convert_from(__file__)

"""WORD (Luo et al., Medical Image Analysis 2022): the training scans.

python word.py WORD --id 501 --name WORD
"""

from pathlib import Path

from nnseg_ext.cli.script import convert_from
from nnseg_ext.data.names import Names
from nnseg_ext.data.sources import Sources

STRUCTURES = """liver spleen kidney_left kidney_right stomach gallbladder esophagus pancreas duodenum
    colon intestine adrenal rectum bladder femur_head_left femur_head_right"""


def sources(root: Path) -> Sources:
    return Sources(root / "imagesTr", root / "labelsTr", Names.parse(STRUCTURES.split()), sparse=False)


if __name__ == "__main__":
    convert_from(__file__)

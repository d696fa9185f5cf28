"""BTCV abdomen (Landman et al., MICCAI 2015): the 30 training scans.

python btcv.py RawData --id 501 --name BTCV
"""

from pathlib import Path

from nnseg_ext.cli.script import convert_from
from nnseg_ext.data.names import Names
from nnseg_ext.data.sources import Sources

STRUCTURES = """spleen kidney_right kidney_left gallbladder esophagus liver stomach aorta inferior_vena_cava
    portal_and_splenic_vein pancreas adrenal_right adrenal_left"""


def sources(root: Path) -> Sources:
    return Sources(
        root / "Training/img", root / "Training/label", Names.parse(STRUCTURES.split()), sparse=False
    )


if __name__ == "__main__":
    convert_from(__file__)

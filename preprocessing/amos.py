"""AMOS 2022 (Ji et al., NeurIPS 2022): the training CTs, without the MRIs.

python amos.py amos22 --id 501 --name AMOS
"""

from pathlib import Path

from nnseg_ext.cli.script import convert_from
from nnseg_ext.data.sources import Sources

LAST_CT = "amos_0500"


def sources(root: Path) -> Sources:
    names = root / "dataset.json"
    return Sources(
        root / "imagesTr", root / "labelsTr", names, sparse=False, include=lambda case: case <= LAST_CT
    )


if __name__ == "__main__":
    convert_from(__file__)

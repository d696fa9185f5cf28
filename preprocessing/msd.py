"""One task of the Medical Segmentation Decathlon (Antonelli et al., 2022): its training scans.

python msd.py Task09_Spleen --id 501 --name Spleen
"""

from pathlib import Path

from nnseg_ext.cli.script import convert_from
from nnseg_ext.data.files import read_json
from nnseg_ext.data.sources import Sources


def sources(root: Path) -> Sources:
    channels = [name for _, name in sorted(read_json(root / "dataset.json").get("modality", {}).items())]
    return Sources(
        root / "imagesTr", root / "labelsTr", root / "dataset.json", sparse=False, channels=channels
    )


if __name__ == "__main__":
    convert_from(__file__)

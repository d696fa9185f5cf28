"""Convert BTCV (Landman et al., MICCAI 2015): `python btcv.py RawData 501`.

The challenge's test scans have no public labels, so they become the unlabelled pool.
"""

from pathlib import Path

import typer

from nnseg_ext.cli.reporting import reported
from nnseg_ext.data.convert import Sources, convert
from nnseg_ext.data.names import Names

STRUCTURES = (
    *("spleen", "kidney_right", "kidney_left", "gallbladder", "esophagus", "liver", "stomach", "aorta"),
    *("inferior_vena_cava", "portal_and_splenic_vein", "pancreas", "adrenal_right", "adrenal_left"),
)


def main(raw_data: Path, dataset_id: int) -> None:
    names = Names.parse({name: value for value, name in enumerate(STRUCTURES, start=1)})
    training, testing = raw_data / "Training", raw_data / "Testing" / "img"
    sources = Sources(
        training / "img", training / "label", names, testing if testing.is_dir() else None, False
    )
    with reported():
        convert(sources, dataset_id, "BTCV")


if __name__ == "__main__":
    typer.run(main)

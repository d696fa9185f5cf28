"""TotalSegmentator's CTs (Wasserthal et al., 2023), without its test split. --names picks structures.

python totalsegmentator.py Totalsegmentator_dataset --id 501 --name Total
"""

from pathlib import Path

from nnseg_ext.cli.script import convert_from
from nnseg_ext.data.sources import Sources
from nnseg_ext.data.tables import read_table


def sources(root: Path) -> Sources:
    rows = read_table(root / "meta.csv", {"image_id": (), "split": ()}, unused=".*")
    training = {row["image_id"] for row in rows if row["split"] != "test"}
    return Sources(root, root, sparse=False, channels=["CT"], include=training.__contains__)


if __name__ == "__main__":
    convert_from(__file__)

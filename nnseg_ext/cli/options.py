"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Images = Annotated[
    Path, Argument(exists=True, help="Folder of scans: NIfTI, NRRD, MetaImage or DICOM series.")
]
LABELS = Option(
    exists=True,
    help="A round from `suggest`, or a folder of labels in any format; repeatable, and later wins.",
)
NamesFile = Annotated[
    Path | None,
    Option(
        exists=True,
        dir_okay=False,
        help='JSON, CSV or a viewer\'s label file, such as {"liver": 6}. Optional if the labels have names.',
    ),
]
Cases = Annotated[
    Path | None,
    Option(
        exists=True, dir_okay=False, help="CSV with the column case, and patient, not_annotated or absent."
    ),
]
Renumber = Annotated[bool, Option("--renumber", help="Replace case names by numbers, as is done for DICOM.")]
Unlabeled = Annotated[Path | None, Option(exists=True, help="Folder of scans without labels.")]
Sparse = Annotated[
    bool | None,
    Option("--sparse/--dense", help="A slice with nothing drawn was not annotated / is background."),
]
Slices = Annotated[
    Path | None, Option(exists=True, dir_okay=False, help='JSON of annotated slices: {"case1": [10, 30]}.')
]
Channels = Annotated[
    str | None, Option(help="Channel names, such as T1,T2. Default: CT or MR, by the values.")
]
Orientation = Annotated[
    str | None,
    Option(
        metavar="AXES", help="Where the stored axes point, such as LPS, in files whose header does not say."
    ),
]
TrainedOrientation = Annotated[
    str | None,
    Option(metavar="AXES", help="How a plain nnU-Net model's training scans were stored, such as LPS."),
]
PseudoLabels = Annotated[
    Path | None,
    Option(exists=True, help="Folder of another tool's results, in place of or beside the teacher's."),
]
Format = Literal["nifti", "nrrd", "seg.nrrd", "dicom-seg", "rtstruct"]
Dataset = Annotated[str, Argument(help="The data set's id or folder name.")]
Preset = Annotated[str | None, Option(help="paper-intestine, paper-japa, demo, or a TOML file.")]
Budget = Annotated[
    str | None,
    Option(help="Time for everything, such as 45m or 2h. Default: 1h on a CPU, no limit on a GPU."),
]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Fix one setting; repeatable.")
]
Device = Annotated[str | None, Option(help="cuda, mps or cpu. Default: the best one present.")]
ModelIn = Annotated[
    Path, Argument(exists=True, help="A model folder, ours or nnU-Net's, or an exported file.")
]
Workers = Annotated[int | None, Option(min=1, help="Jobs to run at once here. Default: one for each GPU.")]
Slurm = Annotated[
    list[str] | None,
    Option(
        metavar="KEY=VALUE", help="Run on Slurm, with this sbatch option, such as partition=gpu; repeatable."
    ),
]
ModelOut = Annotated[Path, Option(file_okay=False, help="The model folder to write.")]

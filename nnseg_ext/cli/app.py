"""The commands. Each imports its work when it runs, so that `--help` does not wait for torch."""

import atexit
import gc
import os
import re
import shlex
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from nnseg_ext import __version__
from nnseg_ext.cli.options import (
    LABELS,
    Budget,
    Cases,
    Channels,
    Dataset,
    Device,
    Format,
    Images,
    ModelIn,
    ModelOut,
    NamesFile,
    Orientation,
    Overrides,
    Preset,
    PseudoLabels,
    Renumber,
    Slices,
    Slurm,
    Sparse,
    TrainedOrientation,
    Unlabeled,
    Workers,
)
from nnseg_ext.cli.reporting import reported
from nnseg_ext.data.workspace import Workspace

app = typer.Typer(
    help="Segment CT and MRI from few labels, on nnU-Net v2.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _listed(text: str | None) -> list[str] | None:
    return [item.strip() for item in text.split(",") if item.strip()] if text else None


def _sbatch_options(entries: list[str] | None) -> dict[str, str] | None:
    matches = [re.fullmatch(r"-{0,2}(\w[\w-]*)=(.+)", entry) for entry in entries or ()]
    if not all(matches):
        raise typer.BadParameter("write each like partition=gpu.", param_hint="--slurm")
    return {match[1]: match[2] for match in matches if match} or None


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"nnseg {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def demo(
    out: Annotated[Path, Argument(file_okay=False, help="Folder to write to.")] = Path("nnseg-demo"),
    device: Device = None,
) -> None:
    """Run two rounds of labelling and training on built-in phantoms. Downloads nothing."""
    from nnseg_ext.pipeline import demo

    demo.demo(out, device=device)


@app.command()
def suggest(
    images: Images,
    out: Annotated[Path, Option(file_okay=False, help="The new round's folder.")],
    names: NamesFile = None,
    count: Annotated[int, Option(help="How many slices to ask for.")] = 40,
    model: Annotated[
        Path | None, Option(exists=True, help="Chooses the slices, and proposes their labels.")
    ] = None,
    by: Annotated[
        Literal["spread", "doubt"] | None,
        Option(
            case_sensitive=False, help="How to choose. Default: by doubt with a model, else spread evenly."
        ),
    ] = None,
    labels: Annotated[list[Path] | None, LABELS] = None,
    plane: Annotated[
        Literal["axial", "coronal", "sagittal"] | None,
        Option(case_sensitive=False, help="Default: axial, or the plane of a scan's thick slices."),
    ] = None,
    within: Annotated[
        str, Option("--range", help="The part of each scan to choose from, in % from the feet, back or left.")
    ] = "0-100",
    file_format: Annotated[Format, Option("--format", help="Of the proposals.")] = "seg.nrrd",
    sparse: Sparse = None,
    slices: Slices = None,
    cases: Cases = None,
    orientation: Orientation = None,
    trained_orientation: TrainedOrientation = None,
    device: Device = None,
) -> None:
    """Say which slices to draw next. With a model, propose their labels to be corrected."""
    percent = r"\s*(\d+(?:\.\d+)?)\s*%?\s*"
    if not (ends := re.fullmatch(rf"{percent}(?:[-\u2013:,]|to){percent}", within)):
        raise typer.BadParameter("write it in percent, like 20-80.", param_hint="--range")
    low, high = map(float, ends.groups())
    if high <= 1:
        raise typer.BadParameter("write it in percent, like 20-80, and not as shares.", param_hint="--range")
    from nnseg_ext.data.sources import Sources
    from nnseg_ext.labelling import suggest

    if model:
        from nnseg_ext.networks.speed import reuse_freed_memory

        reuse_freed_memory()
    sources = Sources(images, labels or (), names, None, sparse, slices, cases=cases, orientation=orientation)
    suggest.suggest(
        sources,
        out,
        count,
        model,
        plane,
        (low / 100, high / 100),
        file_format,
        device,
        trained_orientation,
        by,
    )


@app.command()
def simulate(
    folder: Annotated[Path, Argument(metavar="ROUND", exists=True, help="A new round from `suggest`.")],
    labels: Annotated[Path, Argument(exists=True, help="Folder of true label maps, named like the cases.")],
    names: NamesFile = None,
) -> None:
    """Play the annotator in a round, to try the loop on scans that are labelled already."""
    from nnseg_ext.labelling import simulation

    simulation.simulate(folder, labels, names)


@app.command()
def run(
    images: Images,
    labels: Annotated[list[Path], LABELS],
    out: ModelOut,
    names: NamesFile = None,
    unlabeled: Unlabeled = None,
    sparse: Sparse = None,
    slices: Slices = None,
    channels: Channels = None,
    cases: Cases = None,
    renumber: Renumber = False,
    orientation: Orientation = None,
    pseudo_labels: PseudoLabels = None,
    budget: Budget = None,
    preset: Preset = None,
    overrides: Overrides = None,
    fresh: Annotated[
        bool, Option("--fresh", help="Plan and train anew, in place of going on from the last round.")
    ] = False,
    start_from: Annotated[
        Path | None, Option(exists=True, help="A model to start from, ours or nnU-Net's.")
    ] = None,
    trained_orientation: TrainedOrientation = None,
    device: Device = None,
) -> None:
    """Convert, plan and train. The same --out goes on: after an interruption, or with more labels."""
    from nnseg_ext.planning.settings import load_settings, parse_budget

    settings, seconds = load_settings(preset, overrides or ()), parse_budget(budget) if budget else None
    from nnseg_ext.data.sources import Sources
    from nnseg_ext.pipeline import run

    sources = Sources(images, labels, names, unlabeled, sparse, slices, _listed(channels), cases, renumber)
    run.run(
        replace(sources, orientation=orientation, pseudo_labels=pseudo_labels),
        out,
        settings,
        seconds,
        device,
        fresh=fresh,
        start_from=start_from,
        trained_orientation=trained_orientation,
    )


@app.command()
def convert(
    images: Images,
    number: Annotated[int, Option("--id", min=1, max=999, help="The new data set's id.")],
    name: Annotated[str, Option(help="The new data set's name.")],
    labels: Annotated[list[Path] | None, LABELS] = None,
    public: Annotated[
        str | None,
        Option("--from", help="IMAGES is the folder of amos, btcv, flare22, msd, totalsegmentator or word."),
    ] = None,
    names: NamesFile = None,
    unlabeled: Unlabeled = None,
    sparse: Sparse = None,
    slices: Slices = None,
    channels: Channels = None,
    cases: Cases = None,
    renumber: Renumber = False,
    orientation: Orientation = None,
    pseudo_labels: PseudoLabels = None,
    keep_cases: Annotated[
        int | None, Option(min=1, help="Hide the labels of all but this many cases.")
    ] = None,
    keep_every: Annotated[
        int | None, Option(min=1, help="Hide all but one axial slice in this many.")
    ] = None,
) -> None:
    """Check scans and labels, and write them as an nnU-Net raw data set."""
    if bool(labels) == bool(public):
        raise typer.BadParameter("give either --labels or --from.")
    from nnseg_ext.data import convert
    from nnseg_ext.data.public import public_sources
    from nnseg_ext.data.sources import Sources

    sources = Sources(images, labels) if labels else public_sources(public or "", images)
    given: dict[str, Any] = {
        "names": names,
        "unlabeled": unlabeled,
        "sparse": sparse,
        "slices": slices,
        "cases": cases,
    }
    given |= {
        "channels": _listed(channels),
        "renumber": renumber,
        "orientation": orientation,
        "pseudo_labels": pseudo_labels,
        "keep_cases": keep_cases,
        "keep_every": keep_every,
    }
    convert.convert(
        replace(sources, **{key: value for key, value in given.items() if value is not None}), number, name
    )


@app.command()
def plan(
    dataset: Dataset,
    budget: Budget = None,
    preset: Preset = None,
    overrides: Overrides = None,
    device: Device = None,
) -> None:
    """Fingerprint, plan and preprocess a data set for this machine."""
    from nnseg_ext.planning.settings import load_settings, parse_budget

    settings, seconds = load_settings(preset, overrides or ()), parse_budget(budget) if budget else None
    name = Workspace.from_environment().dataset_name(dataset)
    from nnseg_ext.planning import plan

    plan.plan(name, settings, seconds, device)


@app.command()
def train(
    dataset: Dataset,
    out: ModelOut,
    fold: Annotated[str, Option(help="A fold's number, several for an ensemble (0,1,2), or all.")] = "0",
    workers: Workers = None,
    slurm: Slurm = None,
    device: Device = None,
) -> None:
    """Train every planned stage and write the model. The same command continues an interrupted run."""
    folds, options = _listed(fold) or [""], _sbatch_options(slurm)
    if folds != ["all"] and not all(name.isdecimal() for name in folds):
        raise typer.BadParameter("give fold numbers, such as 0 or 0,1,2, or all.", param_hint="--fold")
    name = Workspace.from_environment().dataset_name(dataset)
    from nnseg_ext.pipeline import jobs, train

    train.train(
        name, out, [int(n) if n.isdecimal() else n for n in folds], jobs.Engine(device, workers, options)
    )


@app.command()
def study(
    file: Annotated[Path, Argument(exists=True, dir_okay=False, help="The study, as TOML.")],
    out: Annotated[Path, Option(file_okay=False, help="Folder for models, predictions and the report.")],
    dataset: Annotated[str | None, Option(help="The data set's id or folder name.")] = None,
    budget: Annotated[str | None, Option(help="Training time for each run, such as 2h.")] = None,
    seeds: Annotated[str | None, Option(help="Such as 1,2,3.")] = None,
    labels: Annotated[str | None, Option(help="Numbers of labelled patients, such as 6,13,all.")] = None,
    folds: Annotated[
        str | None, Option(help="Cross-validate with this many folds, such as 2 or 2,4.")
    ] = None,
    test_images: Annotated[
        Path | None, Option(exists=True, help="Scans to test on, in place of folds.")
    ] = None,
    test_labels: Annotated[Path | None, Option(exists=True, help="Their labels.")] = None,
    overrides: Overrides = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs and their expected time.")] = False,
    workers: Workers = None,
    slurm: Slurm = None,
    device: Device = None,
) -> None:
    """Run methods x label counts x seeds x folds, and rank them. Options replace the file's entries."""
    from nnseg_ext.study.spec import read_spec

    given: dict[str, Any] = {"dataset": dataset, "budget": budget, "set": overrides}
    given |= {"seeds": _listed(seeds), "labels": _listed(labels), "folds": _listed(folds)}
    given |= {"test_images": test_images, "test_labels": test_labels}
    spec, options = (
        read_spec(file, {key: value for key, value in given.items() if value}),
        _sbatch_options(slurm),
    )
    from nnseg_ext.pipeline.jobs import Engine
    from nnseg_ext.study import study

    study.study(spec, out, Engine(device, workers, options), dry_run)


@app.command()
def export(
    model: Annotated[Path, Argument(exists=True, help="A model from `nnseg train` or `nnseg run`.")],
    out: Annotated[Path, Argument(help="The file to write, such as liver.nnseg; with --stock, a folder.")],
    stock: Annotated[bool, Option("--stock", help="The student alone, for plain nnU-Net.")] = False,
) -> None:
    """Write a model as one file to share. It holds no scan, case name or path."""
    from nnseg_ext.inference import export

    export.export(model, out, stock)


@app.command()
def predict(
    model: ModelIn,
    scans: Annotated[Path, Argument(metavar="INPUT", exists=True, help="A scan, or a folder of scans.")],
    output: Annotated[Path, Argument(file_okay=False, help="Folder for the results.")],
    organs: Annotated[str | None, Option(help="Only these structures, such as liver,spleen.")] = None,
    tta: Annotated[bool, Option(help="Average over the mirrorings that the model trained with.")] = True,
    exact: Annotated[bool, Option("--exact", help="Compute in float32, and skip no tile.")] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace earlier results, unless edited since.")
    ] = False,
    file_format: Annotated[Format, Option("--format", help="Of the results.")] = "nifti",
    probabilities: Annotated[
        bool, Option("--probabilities", help="Also write each structure's, as NIfTI.")
    ] = False,
    review: Annotated[
        bool, Option("--review", help="Also write review.html, with pictures of the most doubtful results.")
    ] = False,
    orientation: Orientation = None,
    trained_orientation: TrainedOrientation = None,
    device: Device = None,
) -> None:
    """Segment scans. Each result is on its scan's grid, with your label values."""
    from nnseg_ext.inference import predict
    from nnseg_ext.networks.speed import reuse_freed_memory

    reuse_freed_memory()
    predict.predict(
        model,
        scans,
        output,
        _listed(organs),
        tta,
        exact,
        device,
        overwrite,
        file_format,
        probabilities,
        orientation=orientation,
        trained_orientation=trained_orientation,
        review=review,
    )


@app.command()
def evaluate(
    reference: Annotated[Path, Argument(exists=True, help="Folder of reference labels.")],
    predictions: Annotated[list[Path], Argument(exists=True, help="One folder of labels for each method.")],
    out: Annotated[Path, Option(file_okay=False, help="Folder for the tables.")],
    names: Annotated[
        Path | None,
        Option(exists=True, dir_okay=False, help="Default: the references' names, or their values."),
    ] = None,
    sparse: Sparse = None,
    slices: Slices = None,
    cases: Cases = None,
    images: Annotated[
        Path | None, Option(exists=True, help="The scans: for pictures, and for DICOM references.")
    ] = None,
    rank_by: Annotated[
        Literal["dice", "precision", "recall", "nsd", "hd95", "assd"], Option(help="The score that ranks.")
    ] = "dice",
    tolerance: Annotated[
        list[str] | None, Option(metavar="NAME=MM", help="A structure's NSD tolerance; repeatable.")
    ] = None,
    orientation: Orientation = None,
) -> None:
    """Score and rank methods against references, and write tables and a report."""
    millimetres = {}
    for entry in tolerance or ():
        if not (match := re.fullmatch(r"(.+)=\s*(\d+\.?\d*|\.\d+)\s*(mm)?", entry)):
            raise typer.BadParameter(f"write '{entry}' like liver=2.5.", param_hint="--tolerance")
        millimetres[match[1]] = float(match[2])
    from nnseg_ext.evaluation import evaluate

    evaluate.evaluate(
        reference,
        predictions,
        out,
        names,
        sparse=sparse,
        slices=slices,
        cases=cases,
        images=images,
        rank_by=rank_by,
        tolerance_mm=millimetres,
        orientation=orientation,
    )


@app.command()
def atlas(
    model: ModelIn,
    output: Annotated[Path, Argument(file_okay=False, help="Folder for one NIfTI file per organ.")],
    scan: Annotated[
        list[Path] | None,
        Option(exists=True, help="Place it on this scan; once per channel."),
    ] = None,
    orientation: Orientation = None,
    device: Device = None,
) -> None:
    """Write a model's atlas as NIfTI, to look at."""
    from nnseg_ext.inference.atlas_files import write_atlas

    for file in write_atlas(model, output, scan, device, orientation):
        typer.echo(file)


@app.command()
def env() -> None:
    """Print the nnUNet_* variables, for: eval "$(nnseg env)"."""
    for name, value in Workspace.from_environment().variables().items():
        typer.echo(f"export {name}={shlex.quote(value)}")


def use_utf8() -> None:
    """An ASCII locale lets no accent be printed or name a file, so start again in UTF-8 mode."""
    if sys.getfilesystemencoding() == "ascii":
        os.execve(
            sys.executable,
            [sys.executable, "-X", "utf8", *sys.orig_argv[1:]],
            os.environ | {"PYTHONUTF8": "1"},
        )


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        use_utf8()
    # Imports make a million lasting objects, which the collector would search again and again, and at exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # A virtual machine hands free huge pages back to its host, and getting one again is slow.
    os.environ.setdefault("NUMPY_MADVISE_HUGEPAGE", "0")
    # timm's import warns about torch's own plans, which users can do nothing about.
    warnings.filterwarnings("ignore", category=FutureWarning, module="torch.jit")
    with reported():
        app(arguments)

"""Each method's prediction files, paired with the references."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnseg_ext.data.discovery import earlier_names, require_labels, skip_series, with_earlier_names
from nnseg_ext.data.inventory import Inventory
from nnseg_ext.data.labels import LabelSource, label_files
from nnseg_ext.data.pairing import Pairing, core, pair
from nnseg_ext.errors import InputError, Problems
from nnseg_ext.evaluation.references import References

log = logging.getLogger(__name__)

_SEED = re.compile(r"(?:(.+?)[_.-])?(seed[_-]?\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Run:
    """One method's predictions from one seed."""

    method: str
    seed: str
    files: dict[str, LabelSource]
    """By the name that the outputs show for the case."""


def find_runs(sources: Sequence[Path], references: References, problems: Problems) -> list[Run]:
    """A method is its folder's name. Its seeds are subfolders, or folders such as `NAME_seed1`."""
    sources = [source.absolute() for source in sources]
    if repeated := [source for source, count in Counter(s.resolve() for s in sources).items() if count > 1]:
        raise InputError(f"{repeated[0]} is given twice.")
    runs = []
    for number, (source, name) in enumerate(zip(sources, _distinct_names(sources), strict=True), start=1):
        if _may_identify(source, name, references):
            name = f"method{number}"
            log.info(f"{name} is {source}")
        with problems.caught():
            match = _SEED.fullmatch(name)
            for seed, files in _by_seed(source, references, problems).items():
                runs.append(
                    Run(match[1], match[2], files)
                    if match and match[1] and not seed
                    else Run(name, seed, files)
                )
    problems.raise_any()
    return runs


def _may_identify(source: Path, name: str, references: References) -> bool:
    """One file of a numbered case is named as its export named it, and so may a folder be."""
    hidden = [reference.name for case, reference in references.cases.items() if case != reference.name]
    own = {core(part) for part in (name, *name.split("/"))} - {()}
    within = (
        len(each) > 3 and len(references.cases) == 1 and each.lower() in name.lower() for each in hidden
    )
    return bool(hidden) and (source.is_file() or any(core(each) in own for each in hidden) or any(within))


def _distinct_names(sources: Sequence[Path]) -> list[str]:
    """Folders of one name, such as nnU-Net's `validation`, get as many parents as tell them apart."""
    paths = [source.resolve().parts if source.name == ".." else source.parts for source in sources]
    names = []
    for path in paths:
        depth = next(
            n for n in range(1, len(path) + 1) if sum(other[-n:] == path[-n:] for other in paths) == 1
        )
        names.append("/".join(path[-depth:]))
    return names


def _by_seed(source: Path, references: References, problems: Problems) -> dict[str, dict[str, LabelSource]]:
    """Subfolders are seeds if they say so, or if each predicts the same cases again."""
    found = Inventory.of(source, problems, for_labels=True)
    files = sorted([*found.images, *found.dicom_labels])
    require_labels(found, files)
    skip_series(found)
    # `nnseg predict` keeps the name that a case had before its folder grew.
    partners = with_earlier_names(references.partners, earlier_names(source))
    own_names = dict(zip(references.partners, partners, strict=True))
    shown = {own_names[reference.name]: case for case, reference in references.cases.items()}

    pairing = pair(files, found, partners)
    if source.is_file() and len(shown) == 1 and not pairing.by_case:
        pairing = pair(files, found, {name: partners[name] for name in shown})
    if not pairing.by_case.keys() & shown.keys():
        raise InputError(
            f"{source}: no file is named like a reference, such as {next(iter(shown))}, or refers to its "
            "series."
        )
    by_folder: dict[str, Pairing] = {}
    for name, own in pairing.by_case.items():
        for each in own:
            *folders, _ = found.parts(label_files(each)[0])
            by_folder.setdefault(folders[0] if folders else "", Pairing()).by_case[name].append(each)
    repeats = sum(len(each.by_case) for each in by_folder.values()) > len(pairing.by_case)
    are_seeds = "" not in by_folder and (repeats or all(map(_SEED.fullmatch, by_folder)))

    if extra := [
        *pairing.unpaired,
        *(each for name, own in pairing.by_case.items() if name not in shown for each in own),
    ]:
        log.warning(
            f"{source}: {len(extra)} files have no reference and are not scored: {list(map(str, extra[:5]))}"
        )
    seeds = {}
    for seed, paired in sorted(by_folder.items()) if are_seeds else [("", pairing)]:
        seeds[seed] = {
            shown[name]: each for name, each in paired.checked(partners, problems).items() if name in shown
        }
        if missing := sorted(name for name, case in shown.items() if case not in seeds[seed]):
            log.warning(
                f"{source / seed}: no prediction for {len(missing)} cases, which get the worst scores: "
                f"{missing[:5]}"
            )
    return seeds

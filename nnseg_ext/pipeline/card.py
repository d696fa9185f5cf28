"""The model card. It names no case and no path."""

from collections.abc import Sequence
from importlib.metadata import version

from nnseg_ext.evaluation.tables import to_markdown
from nnseg_ext.pipeline.selection import Selection
from nnseg_ext.planning.plans import FINAL_PREFIX
from nnseg_ext.planning.splits import read_cohort
from nnseg_ext.reports.page import Table
from nnseg_ext.training.fold import Fold

INTRODUCTION = """# Model card

**For research use only.** This is no medical device. Check its results on your own scans before you rely
on them: it knows only the scanners, protocols and patients that it was trained on.

Made with nnseg_ext {version}. To use it: `nnseg predict MODEL SCANS OUTPUT`.
"""


def model_card(folds: Sequence[Fold], selection: Selection) -> str:
    fold, parts = folds[0], selection.composition
    cohort, content = read_cohort(fold.preprocessed), fold.plans.content
    data = {
        "Labelled scans": len(cohort.labelled),
        "Of them, partly labelled": len(cohort.partial),
        "Labelled patients": len(cohort.patients),
        "Unlabelled scans used": fold.plans.pipeline.unlabelled_limit,
        "Channels": ", ".join(fold.dataset.description["channel_names"].values()),
        "Median spacing (mm)": " x ".join(
            f"{mm:.2f}" for mm in content["original_median_spacing_after_transp"][::-1]
        ),
        "Method": fold.plans.pipeline.method,
        "Folds": ", ".join(str(each.name) for each in folds),
    }
    structures = [
        (name, values[0], "its expert" if name in parts.experts else fold.stages[parts.base].role)
        for name, values in fold.dataset.user_names.structures.items()
    ]
    sections = [
        INTRODUCTION.format(version=version("nnseg_ext")),
        "## Data\n",
        to_markdown(Table.of(["Fact", "Value"], data.items(), 2), ""),
        "## Structures\n",
        to_markdown(Table.of(["Structure", "Value in results", "Labelled by"], structures, 3), ""),
        "## Validation\n",
    ]
    if not selection.table:
        return "\n".join([*sections, "None: no patient was held out, so the accuracy is not known.\n"])
    cases = sum(len(each.split.validation) for each in folds)
    caption = f"Mean Dice in % on {cases} validation cases. They also chose the stages, so it is optimistic."
    if any(set(each.split.validation) & set(cohort.sparse) for each in folds):
        caption += " It counts their annotated slices only."
    if any(name.startswith(FINAL_PREFIX) for name in fold.networks):
        caption += " After this was measured, the model trained on them too."
    return "\n".join(
        [*sections, to_markdown(Table.of(["Structure", *selection.table], selection.rows()), caption)]
    )

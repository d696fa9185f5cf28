import csv

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from support import ball, restore_as, save, write_json

from nnseg_ext.errors import InputError
from nnseg_ext.evaluation import examples
from nnseg_ext.evaluation.evaluate import evaluate

SHAPE = (24, 26, 28)
TRUTH = (6 * ball(SHAPE, (8, 12, 14), 6) + ball(SHAPE, (19, 12, 14), 3)).astype(np.uint8)
SHIFTED = np.roll(TRUTH, 2, axis=1)


@pytest.fixture
def score(tmp_path):
    """Writes references and each method's predictions, and evaluates them."""

    def run(references, methods, names=None, **options):
        for folder, cases in {"reference": references, **methods}.items():
            for case, voxels in cases.items():
                save(tmp_path / folder / f"{case}.nii.gz", voxels)
        names = write_json(tmp_path / "names.json", names or {"liver": 6, "spleen": 1})
        return evaluate(
            tmp_path / "reference",
            [tmp_path / method for method in methods],
            tmp_path / "out",
            names,
            **options,
        )

    return run


def test_no_failure_improves_a_mean_and_each_is_counted(score, tmp_path):
    no_spleen = TRUTH * (TRUTH == 6)
    right = {"a": SHIFTED, "b": SHIFTED * (SHIFTED == 6)}
    methods = {
        "right": right,
        "misses": right | {"a": right["b"]},
        "invents": right | {"b": SHIFTED},
        "lazy": {"a": SHIFTED},
    }
    score({"a": TRUTH, "b": no_spleen}, methods)
    table = pd.read_csv(tmp_path / "out/leaderboard.csv", index_col="method")
    assert table.index[0] == "right"
    for worse in ("misses", "invents", "lazy"):
        assert all(
            table.loc[worse, f"{metric}_mean"] < table.loc["right", f"{metric}_mean"]
            for metric in ("dice", "nsd")
        )
        assert all(
            table.loc[worse, f"{metric}_mean"] > table.loc["right", f"{metric}_mean"]
            for metric in ("hd95", "assd")
        )
    counts = table.loc[list(methods), ["missed", "false_positives", "no_file", "both_empty"]]
    assert counts.to_numpy().tolist() == [[0, 0, 0, 1], [1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 2, 0]]
    header = (tmp_path / "out/cases.csv").read_text().splitlines()[0]
    assert header.startswith("method,case,structure,dice,precision,recall,nsd,hd95,assd,volume_error_ml,")


@pytest.mark.parametrize("how", ["ignore label", "--sparse", "--slices"])
def test_a_sparse_reference_is_scored_on_its_slices(score, tmp_path, how):
    drawn = np.isin(np.arange(28), (12, 15))
    guess = np.where(drawn, TRUTH, np.random.default_rng(0).choice([0, 1, 6], SHAPE)).astype(np.uint8)
    reference = np.where(drawn, TRUTH, 9 if how == "ignore label" else 0).astype(np.uint8)
    options = {
        "--sparse": {"sparse": True},
        "--slices": {"slices": write_json(tmp_path / "s.json", {"a": [12, 15]})},
    }
    board = score(
        {"a": reference}, {"m": {"a": guess}}, {"liver": 6, "spleen": 1, "ignore": 9}, **options.get(how, {})
    )
    assert (board.scores[["dice", "precision", "recall"]] == 1).all(axis=None)
    assert board.scores[["nsd", "hd95", "assd", "volume_error_ml"]].isna().all(axis=None)
    assert board.metrics == ["dice", "precision", "recall"]


def test_an_undeclared_sparse_reference_gets_a_question(score):
    with pytest.raises(InputError, match="pass --sparse"):
        score({"a": TRUTH * (np.arange(28) == 14)}, {"m": {"a": TRUTH}})


def test_a_structure_that_was_not_annotated_is_not_scored(score, tmp_path):
    (tmp_path / "notes.csv").write_text("\ufeffCase;Not annotated\r\na;Spleen\r\n;\r\n", encoding="utf-8")
    references, guesses = {"a": TRUTH * (TRUTH == 6), "b": TRUTH}, {"m": {"a": TRUTH, "b": TRUTH}}
    scores = score(references, guesses, cases=tmp_path / "notes.csv").scores
    assert list(zip(scores["case"], scores["structure"], strict=True)) == [
        ("a", "liver"),
        ("b", "spleen"),
        ("b", "liver"),
    ]
    assert (scores["dice"] == 1).all()


def test_another_orientation_is_aligned_and_another_grid_refused(tmp_path):
    reference = save(tmp_path / "reference/a.nii.gz", TRUTH)
    restore_as(reference, tmp_path / "turned/a.nii.gz", "PIL")
    scores = evaluate(reference.parent, [tmp_path / "turned"], tmp_path / "out").scores
    assert scores[["structure", "dice", "hd95"]].to_numpy().tolist() == [["label 1", 1, 0], ["label 6", 1, 0]]

    save(tmp_path / "cropped/a.nii.gz", TRUTH[1:])
    save(tmp_path / "moved/a.nii.gz", TRUTH, nib.affines.from_matvec(np.eye(3), [0, 0, 4]))
    with pytest.raises(InputError, match=r"(?s)cropped.*23 x 26 x 28 voxels.*moved.*4\.0 mm away"):
        evaluate(reference.parent, [tmp_path / "cropped", tmp_path / "moved"], tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_seeds_are_averaged_for_each_case_first(score, tmp_path):
    empty, references = np.zeros_like(TRUTH), {"a": TRUTH, "b": TRUTH}
    seeds = {"m_seed1": {"a": TRUTH, "b": empty}, "m_seed2": {"a": empty, "b": TRUTH}}
    by_suffix = score(references, seeds).table
    (tmp_path / "m").mkdir()
    for seed in seeds:
        (tmp_path / seed).rename(tmp_path / "m" / seed)
    by_folder = evaluate(tmp_path / "reference", [tmp_path / "m"], tmp_path / "out").table
    for table in (by_suffix, by_folder):
        assert table.loc["m", ["seeds", "cases", "dice_mean", "dice_sd"]].tolist() == [2, 2, 0.5, 0]


def test_folders_of_one_name_stay_apart_and_few_cases_are_flagged(score):
    board = score({"a": TRUTH}, {"x/validation": {"a": SHIFTED}, "y/validation": {"a": TRUTH}})
    assert board.methods == ["y/validation", "x/validation"]
    assert "fewer than 6" in board.cautions()[0]


def test_a_data_sets_own_table_of_cases_is_not_overwritten(score, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/cases.csv").write_text("case,patient\n")
    with pytest.raises(InputError, match="not from an earlier `nnseg evaluate`"):
        score({"a": TRUTH}, {"m": {"a": TRUTH}})


def test_outcomes():
    truth, guess = np.array([[[0, 1, 0, 1, 1, 3, 3, 0]]]), np.array([[[0, 1, 1, 0, 2, 0, 1, 2]]])
    names = [None, *examples.OUTCOMES]
    assert [names[outcome] for outcome in examples.outcomes(truth, guess, 3, unscored=[2]).ravel()] == [
        *(None, "True positive", "False positive", "False negative", "Wrong structure"),
        *["Not annotated"] * 3,
    ]


def test_report_works_offline_and_names_stay_text(score, tmp_path, open_page):
    cases = ["<script>alert(1)<", "=1+1", *(f"c{index}" for index in range(5))]
    organ, method = "</script><img src=x onerror=alert(1)>", r"@a_b|$\x$ & <b>"
    for case in cases:
        save(tmp_path / "scans" / f"{case}.nii.gz", 50 * TRUTH.astype(np.int16) - 100)
    worse = {case: np.roll(TRUTH, 1 + index % 3, axis=1) for index, case in enumerate(cases)}
    worse[cases[0]], worse[cases[1]] = TRUTH * (TRUTH == 1), TRUTH * (TRUTH == 6)
    references = dict.fromkeys(cases, TRUTH)
    score(
        references, {"good": references, method: worse}, {organ: 6, "-spleen": 1}, images=tmp_path / "scans"
    )

    page = open_page(tmp_path / "out/report.html")
    rank, name, dice, *_ = page.locator("#leaderboard tr").nth(2).locator("td").all_inner_texts()
    assert (rank, name, dice[-1]) == ("2", method, "*")
    assert all(text in page.text_content("body") for text in (cases[0], cases[1], organ))
    assert page.locator("script").count() == 1 and page.locator("b").count() == 0
    assert page.locator(".views").count() == 4 and page.locator(".chart").count() == 3
    turntable = page.locator(".turntable").last
    front = turntable.locator("img:visible").get_attribute("src")
    turntable.locator("input").fill("3")
    assert turntable.locator("img:visible").get_attribute("src") != front

    for file in (tmp_path / "out").glob("*.csv"):
        with file.open(newline="") as table:
            texts = {cell for row in csv.reader(table) for cell in row}
        assert f"'{method}" in texts and not texts & {method, "=1+1", "-spleen"}
    assert r"| @a\_b\|\$\\x\$ \& \<b\> |" in (tmp_path / "out/leaderboard.md").read_text()
    latex = r"@a\_b\textbar{}\$\textbackslash{}x\$ \& \textless{}b\textgreater{}"
    assert latex in (tmp_path / "out/leaderboard.tex").read_text()

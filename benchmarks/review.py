"""How well `review.csv` finds the poor results, in folders that `accuracy.py` wrote.

python benchmarks/review.py OUT/neck-all OUT/heart-few
"""

from pathlib import Path

import pandas as pd
import typer

POOR_DICE, CHECKED_SHARE = 0.5, 0.15


def main(splits: list[Path], method: str = "default") -> None:
    print(f"| Split | Rank correlation within a structure | Results under Dice {POOR_DICE} that are found |")
    for split in splits:
        scores = pd.read_csv(split / "scores/cases.csv").query("method == @method").dropna(subset="dice")
        both = scores.merge(pd.read_csv(split / method / "review.csv"), on=["case", "structure"])
        ranks = pd.Series(
            [-own["doubt"].corr(own["dice"], "spearman") for _, own in both.groupby("structure")]
        )
        poor = both["dice"] < POOR_DICE
        found = poor & (both["doubt"].rank(ascending=False) <= round(CHECKED_SHARE * len(both)))
        correlation = f"{ranks.mean():.2f} ({ranks.min():.2f} to {ranks.max():.2f})"
        print(f"| {split.name} | {correlation} | {found.sum()} of {poor.sum()} |")


if __name__ == "__main__":
    typer.run(main)

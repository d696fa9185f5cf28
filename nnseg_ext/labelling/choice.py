"""Which slices to ask for."""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

# Steps of this share of a circle never come back, and leave the most even gaps.
GOLDEN = (5**0.5 - 1) / 2
# What a slice without any proposal is worth, beside one with a structure's usual doubt.
EMPTY_WORTH = 0.1


@dataclass(frozen=True)
class Candidate:
    """One scan, across the plane that it is drawn in."""

    patient: str
    allowed: range
    asked: frozenset[int]
    drawn: int
    """Its slices that were asked for before, in any plane."""

    @property
    def open(self) -> list[int]:
        return [index for index in self.allowed if index not in self.asked]


def quotas(candidates: Mapping[str, Candidate], count: int) -> list[str]:
    """A case for each slice to ask for: always of the patient, and then the scan, with the fewest so far."""
    room = {case: len(own.open) for case, own in candidates.items()}
    scans: dict[str, list[tuple[int, float, str]]] = {}
    totals = Counter[str]()
    for number, (case, own) in enumerate(candidates.items()):
        totals[own.patient] += own.drawn
        if room[case]:
            # Neighbours in a folder are often alike, so ties go to scans that lie far apart.
            heapq.heappush(scans.setdefault(own.patient, []), (own.drawn, number * GOLDEN % 1, case))
    patients = sorted((totals[patient], own[0][1], patient) for patient, own in scans.items())
    order: list[str] = []
    while patients and len(order) < count:
        total, rank, patient = heapq.heappop(patients)
        drawn, tie, case = heapq.heappop(scans[patient])
        order.append(case)
        room[case] -= 1
        if room[case]:
            heapq.heappush(scans[patient], (drawn + 1, tie, case))
        if scans[patient]:
            heapq.heappush(patients, (total + 1, rank, patient))
    return order


def spread(candidate: Candidate, body: range, count: int, phase: float) -> list[int]:
    """Evenly over the `body`, between earlier slices. Scans with other phases, from 0 to 1, fill the gaps."""
    free = candidate.open
    if len(inside := [index for index in free if index in body]) >= count:
        free = inside
    earlier = [index for index in candidate.asked if free[0] <= index <= free[-1]]
    total = count + len(earlier)
    places = (free[0] - 0.5 + (np.arange(total) + phase) * (free[-1] + 1 - free[0]) / total).tolist()
    for index in sorted(earlier):
        places.pop(int(np.abs(np.subtract(places, index)).argmin()))
    chosen = [free.pop(int(np.abs(np.subtract(free, place)).argmin())) for place in places]
    # Each scan starts at another height, so the first few tasks of all scans are spread too.
    return np.roll(chosen, -int(phase * count)).tolist()


def by_doubt(
    candidates: Mapping[str, Candidate], doubts: Mapping[str, np.ndarray], outlines: Sequence[int], count: int
) -> list[tuple[str, int, int | None]]:
    """Cases, slices and the class that each is asked for, the most useful first.

    `doubts` has (slice, class) sums. A slice is worth the doubt that it holds, for structures that have few
    `outlines`, far from other slices, and in a patient who has few. Doubt alone would crowd one place.
    """
    stacked = np.concatenate(list(doubts.values()))
    usual = stacked.sum(axis=0) / np.maximum(np.count_nonzero(stacked, axis=0), 1)
    worth = {case: np.sqrt(own / np.maximum(usual, 1e-9)) for case, own in doubts.items()}
    asked = {case: list(candidates[case].asked) for case in doubts}
    drawn, seen = Counter[str](), np.array(outlines, float)
    for own in candidates.values():
        drawn[own.patient] += own.drawn

    def gaps(case: str) -> np.ndarray:
        """From 0 on a slice that is taken to 1 at the distance that even spreading would give."""
        own, slices = candidates[case], np.arange(len(worth[case]))
        reach = max(float(worth[case].any(axis=1).sum()), len(own.allowed) / 4) / (len(asked[case]) + 1)
        distance = np.abs(slices[:, None] - np.array(asked[case], int)).min(axis=1, initial=len(slices))
        return np.minimum(distance / max(reach, 1), 1) * np.isin(slices, own.allowed)

    free, chosen = {case: gaps(case) for case in doubts}, list[tuple[str, int, int | None]]()
    while len(chosen) < count:
        need = (usual > 0) / (1 + seen)
        need /= max(need.sum(), 1e-9)
        values = {
            case: (worth[case] @ need + EMPTY_WORTH) * free[case] / (1 + drawn[candidates[case].patient])
            for case in doubts
        }
        case = max(values, key=lambda each: values[each].max())
        if not values[case].any():
            break
        index = int(values[case].argmax())
        terms = worth[case][index] * need
        chosen.append((case, index, int(terms.argmax()) + 1 if terms.any() else None))
        asked[case].append(index)
        drawn[candidates[case].patient] += 1
        free[case], seen = gaps(case), seen + (terms > 0)
    return chosen

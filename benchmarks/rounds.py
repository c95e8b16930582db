"""Timing contestants in turns, since the machine's own speed drifts."""

import statistics
import sys
from collections.abc import Callable

Contestants = dict[str, Callable[[], list[float]]]


def in_turns(title: str, contestants: Contestants, rounds: int) -> dict[str, list[list[float]]]:
    """What each contestant has returned in each round."""
    samples: dict[str, list[list[float]]] = {name: [] for name in contestants}
    for index in range(rounds):
        print(f"{title}: round {index + 1} of {rounds}", file=sys.stderr)
        for name, measure in contestants.items():
            samples[name].append(measure())
    return samples


def medians(title: str, contestants: Contestants, rounds: int) -> list[dict[str, float]]:
    """For each of the figures that the contestants return, every contestant's median."""
    samples = in_turns(title, contestants, rounds)
    columns = [map(statistics.median, zip(*runs, strict=True)) for runs in samples.values()]
    return [dict(zip(contestants, figures)) for figures in zip(*columns, strict=True)]


def rounded(microseconds: float) -> str:
    """Three significant digits, with no exponent."""
    return f"{float(f'{microseconds:.3g}'):,g}"

#!/usr/bin/env python3
"""Times Rankwire and the other libraries in alternating rounds, and writes a table and a plot.

It installs the others on first use. Run nothing else meanwhile.
"""

import argparse
import json
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import programs
from cases import HEADLINE, PROGRAMS, SIMULATIONS, SWEEP, Case, size_label
from rounds import Contestants, in_turns, rounded

NAMES = {"openmpi": "Open MPI", "mpich": "MPICH", "intelmpi": "Intel MPI", "gloo": "Gloo"}
HEADER = """\
| path, ranks | operation | size | Rankwire (µs) | fastest peer (µs) | ratio | ratio, current-thread | times the limit |
| --- | --- | --- | --- | --- | --- | --- | --- |"""


@dataclass(frozen=True)
class Row:
    place: str
    operation: str
    size: str
    ratios: list[float]
    line: str


def measure(case: Case, rounds: int, rankwire: Path, features: Path, limits: Path | None) -> Row:
    contestants: Contestants = {name: partial(programs.time_rankwire, rankwire, case, name) for name in programs.RUNTIMES}
    if case.operation in PROGRAMS:
        contestants, limits = {programs.RUNTIMES[0]: partial(programs.time_feature, rankwire, features, case)}, None
    runtimes = list(contestants)
    contestants |= {name: partial(programs.time_peer, name, case) for name in case.peers()}
    if limits:
        contestants["limit"] = partial(programs.time_limit, limits, case)
    place, [size] = f"{case.path}, {case.ranks}", case.sizes
    samples = in_turns(f"{place}, {case.operation}, {size_label(size)}", contestants, rounds)
    times = {name: [time for [time] in runs] for name, runs in samples.items()}

    def ratio(name: str, other: str) -> float:
        # Cores share a cache at some times and not at others, so only times of one round compare.
        return median(ours / theirs for ours, theirs in zip(times[name], times[other], strict=True))

    peer = max(case.peers(), key=partial(ratio, runtimes[0]))
    ratios = [ratio(runtime, peer) for runtime in runtimes]
    cells = [place, case.operation, size_label(size), rounded(median(times[runtimes[0]]))]
    cells += [f"{rounded(median(times[peer]))} ({NAMES[peer]})", *(f"{it:.2f}" for it in ratios), *[""] * (2 - len(ratios))]
    cells.append(f"{ratio(runtimes[0], 'limit'):.1f} ({case.limit(size)})" if limits else "")
    return Row(place, case.operation, size_label(size), ratios, f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=Case.parse, help="such as shm:2:allreduce:8,65536")
    parser.add_argument("--sweep", action="store_true", help="the sizes and rank counts between the usual ones")
    parser.add_argument("--simulations", action="store_true", help="uneven all-to-alls and unstructured ghosts")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--output", type=Path, default=programs.HERE.parent / "target/compare", help="a folder")
    args = parser.parse_args()
    rankwire, python = programs.build("--bin", "rankwire"), programs.plotting_python()
    features = programs.build("--example", "features")
    limits = None if args.sweep else programs.build_limits()

    print(HEADER)
    rows: list[Row] = []
    for case in args.cases or (SWEEP if args.sweep else SIMULATIONS if args.simulations else HEADLINE):
        # One size at a time, so that a round is over before the machine's speed changes.
        for size in case.sizes:
            rows.append(measure(replace(case, sizes=(size,)), args.rounds, rankwire, features, limits))
            print(rows[-1].line, flush=True)
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "table.md").write_text("\n".join([HEADER, *(row.line for row in rows), ""]))
    text = json.dumps([asdict(row) for row in rows])
    programs.output_of([python, programs.HERE / "plot.py", args.output / "ratios.svg"], text=text)
    ratios = [row.ratios[0] for row in rows if row.operation != "launch"]
    if ratios:
        print(f"\nWithout the launch, the geometric mean is {geometric_mean(ratios):.2f}, and the worst ratio {max(ratios):.2f}.")
    print(f"The table and the plot are in {args.output}.")


if __name__ == "__main__":
    main()

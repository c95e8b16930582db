#!/usr/bin/env python3
"""Times Rankwire and the other libraries in alternating rounds, and writes a table and a plot.

It installs the others on first use. Run nothing else meanwhile.
"""

import argparse
import json
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import programs
from cases import HEADLINE, SWEEP, Case, size_label
from rounds import Contestants, medians, rounded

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


def measure(case: Case, rounds: int, rankwire: Path, limits: Path | None) -> Row:
    contestants: Contestants = {name: partial(programs.time_rankwire, rankwire, case, name) for name in programs.RUNTIMES}
    contestants |= {name: partial(programs.time_peer, name, case) for name in case.peers()}
    if limits:
        contestants["limit"] = partial(programs.time_limit, limits, case)
    place, [size] = f"{case.path}, {case.ranks}", case.sizes
    [times] = medians(f"{place}, {case.operation}, {size_label(size)}", contestants, rounds)
    ours, peer = times[programs.RUNTIMES[0]], min(case.peers(), key=times.__getitem__)
    ratios = [times[runtime] / times[peer] for runtime in programs.RUNTIMES]
    cells = [place, case.operation, size_label(size), rounded(ours), f"{rounded(times[peer])} ({NAMES[peer]})"]
    cells += [f"{ratio:.2f}" for ratio in ratios]
    cells.append(f"{ours / times['limit']:.1f} ({case.limit(size)})" if limits else "")
    return Row(place, case.operation, size_label(size), ratios, f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=Case.parse, help="such as shm:2:allreduce:8,65536")
    parser.add_argument("--sweep", action="store_true", help="the sizes and rank counts between the usual ones")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--output", type=Path, default=programs.HERE.parent / "target/compare", help="a folder")
    args = parser.parse_args()
    rankwire, python = programs.build("--bin", "rankwire"), programs.plotting_python()
    limits = None if args.sweep else programs.build_limits()

    print(HEADER)
    rows: list[Row] = []
    for case in args.cases or (SWEEP if args.sweep else HEADLINE):
        # One size at a time, so that a round is over before the machine's speed changes.
        for size in case.sizes:
            rows.append(measure(replace(case, sizes=(size,)), args.rounds, rankwire, limits))
            print(rows[-1].line, flush=True)
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "table.md").write_text("\n".join([HEADER, *(row.line for row in rows), ""]))
    text = json.dumps([asdict(row) for row in rows])
    programs.output_of([python, programs.HERE / "plot.py", args.output / "ratios.svg"], text=text)
    print(f"\nThe table and the plot are in {args.output}.")


if __name__ == "__main__":
    main()

#!/usr/bin/env python3
"""Times Rankwire and the other libraries in alternating rounds, and prints a Markdown table.

A case is PATH:OP:BYTES[:buffer], such as shm:allreduce:65536. Run nothing else meanwhile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
MIB = 1 << 20
DEFAULT_CASES = [
    "shm:pingpong:8",
    "shm:allreduce:8",
    "shm:allreduce:65536",
    f"shm:allreduce:{MIB}",
    f"shm:allreduce:{64 * MIB}",
    f"shm:step:{16 * MIB}:buffer",
    "tcp:pingpong:8",
    f"tcp:allreduce:{16 * MIB}",
]
TIME_LIMIT_SECONDS = 1800  # A peer's first run installs it.


@dataclass(frozen=True)
class Case:
    path: str
    operation: str
    size: int
    buffer: bool

    @staticmethod
    def parse(text: str) -> "Case":
        path, operation, size, *rest = text.split(":")
        if path not in ("shm", "tcp") or rest not in ([], ["buffer"]):
            raise ValueError(text)
        return Case(path, operation, int(size), bool(rest))

    def peers(self) -> list[str]:
        if self.path == "shm":
            return ["openmpi", "mpich", "intelmpi"]
        return ["openmpi", "mpich"] + (["gloo"] if self.operation == "allreduce" else [])

    def label(self) -> str:
        unit, name = next(pair for pair in [(MIB, "MiB"), (1024, "KiB"), (1, "B")] if self.size % pair[0] == 0)
        memory = " on a `Buffer`" if self.buffer else ""
        return f"{self.path}, {self.operation}{memory}, {self.size // unit} {name}"


def output_of(command: list[str], env: dict[str, str] | None = None) -> str:
    result = subprocess.run(
        command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=TIME_LIMIT_SECONDS
    )
    if result.returncode != 0:
        sys.exit(f"{command} failed:\n{result.stderr}")
    return result.stdout


def microseconds(library: str, case: Case, ranks: int, program: Path) -> float:
    size = str(case.size)
    if library != "rankwire":
        command = [str(HERE / "peers/peer"), library, case.path, str(ranks), case.operation, size]
        return float(output_of(command).split()[-1])
    command = [str(program), "bench", case.operation, "-n", str(ranks), "-b", size, "-e", size, "--json"]
    env = os.environ | ({"RANKWIRE_TRANSPORTS": "tcp"} if case.path == "tcp" else {})
    return float(json.loads(output_of(command + ["--buffer"] * case.buffer, env))["results"][0]["time_us"])


def build() -> Path:
    manifest = str(HERE.parent / "Cargo.toml")
    command = ["cargo", "build", "--release", "--manifest-path", manifest, "--bin", "rankwire", "--message-format=json"]
    messages = map(json.loads, output_of(command).splitlines())
    return next(Path(message["executable"]) for message in messages if message.get("executable"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=Case.parse, default=list(map(Case.parse, DEFAULT_CASES)))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    program = build()

    print("| case | Rankwire (µs) | fastest peer (µs) | ratio |\n| --- | --- | --- | --- |")
    for case in args.cases:
        times: dict[str, list[float]] = {library: [] for library in ["rankwire", *case.peers()]}
        for _ in range(args.rounds):
            for library, samples in times.items():
                samples.append(microseconds(library, case, args.ranks, program))
        for library, samples in times.items():
            print(f"{case.label()}: {library}", *(f"{sample:.5g}" for sample in samples), file=sys.stderr)
        medians = {library: statistics.median(samples) for library, samples in times.items()}
        ours = medians.pop("rankwire")
        fastest = min(medians, key=medians.__getitem__)
        ratio = ours / medians[fastest]
        print(f"| {case.label()} | {ours:.5g} | {medians[fastest]:.5g} ({fastest}) | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()

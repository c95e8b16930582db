"""What is measured."""

import os
from dataclasses import dataclass

KIB, MIB = 1 << 10, 1 << 20
# These are timed by the `features` example, and the rest by `rankwire bench`.
PROGRAMS = ["halo", "stencil", "buckets", "train", "threads", "launch", "serde", "ask", "alltoallv", "ghosts"]
UNITS = [(MIB, "MiB"), (KIB, "KiB"), (1, "B")]


def size_label(size: int) -> str:
    unit, name = next(pair for pair in UNITS if size % pair[0] == 0)
    return f"{size // unit:,} {name}"


@dataclass(frozen=True)
class Case:
    """One operation at some sizes. A `step` is on a `Buffer`, and all else on a `Vec`."""

    path: str
    ranks: int
    operation: str
    sizes: tuple[int, ...]

    @staticmethod
    def parse(text: str) -> "Case":
        path, ranks, operation, sizes = text.split(":")
        if path not in ("shm", "tcp"):
            raise ValueError(text)
        return Case(path, int(ranks), operation, tuple(map(int, sizes.split(","))))

    def peers(self) -> list[str]:
        # MPICH never gives a core away, and takes milliseconds per call when ranks share one.
        everywhere = ["openmpi"] + ["mpich"] * (self.ranks * (1 + (self.operation == "threads")) <= len(os.sched_getaffinity(0)))
        if self.path == "shm":
            return [*everywhere, "intelmpi"]
        return everywhere + (["gloo"] if self.operation == "allreduce" else [])

    def limit(self, size: int) -> str:
        """The operation of limits.c that this is held against."""
        if self.path == "tcp":
            return "socket"
        return "line" if size <= 64 else "memcpy"


ALLREDUCES = (8, 64 * KIB, MIB, 16 * MIB, 64 * MIB)
HEADLINE = [
    Case("shm", 2, "pingpong", (8, 64 * KIB, MIB)),
    Case("shm", 2, "stream", (8,)),
    Case("shm", 2, "allreduce", ALLREDUCES),
    Case("shm", 2, "step", (MIB, 16 * MIB, 64 * MIB)),
    *(Case("shm", 2, name, (64 * KIB, 16 * MIB)) for name in ["broadcast", "allgather", "alltoall", "reduce-scatter"]),
    Case("shm", 2, "halo", (512, 8 * KIB, 32 * KIB, 128 * KIB)),
    Case("shm", 2, "start-allreduce", (8, 64 * KIB, 4 * MIB)),
    Case("shm", 2, "buckets", (64 * KIB, 16 * MIB)),
    Case("shm", 2, "serde", (8, 64 * KIB, 4 * MIB)),
    Case("shm", 2, "ask", (8,)),
    Case("shm", 2, "stencil", (2 * KIB,)),
    Case("shm", 2, "train", (16 * MIB,)),
    Case("shm", 2, "threads", (8,)),
    Case("shm", 2, "launch", (8,)),
    Case("shm", 8, "allreduce", (8, 64 * KIB, MIB)),
    Case("tcp", 2, "pingpong", (8, MIB)),
    Case("tcp", 2, "stream", (8,)),
    Case("tcp", 2, "allreduce", ALLREDUCES),
    Case("tcp", 2, "halo", (512, 32 * KIB)),
    Case("tcp", 2, "buckets", (64 * KIB, 16 * MIB)),
]

SIMULATIONS = [
    Case("shm", 2, "alltoallv", (8, 64 * KIB, MIB, 16 * MIB)),
    Case("shm", 2, "ghosts", (64, 4 * KIB, 64 * KIB, MIB)),
    Case("tcp", 2, "alltoallv", (8, 64 * KIB, 16 * MIB)),
    Case("tcp", 2, "ghosts", (64, 64 * KIB)),
]

BETWEEN = (36, 200, 1000, 4100, 12_000, 40_004, 150_000, 400_004, 2_500_000, 7_000_004)
SWEEP = [
    *(Case(path, 2, name, BETWEEN) for path in ["shm", "tcp"] for name in ["pingpong", "allreduce"]),
    *(Case(path, ranks, "allreduce", BETWEEN[::2]) for path, ranks in [("shm", 3), ("shm", 5), ("tcp", 3)]),
]

"""Building and running the programs that are timed. Times are in microseconds."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from cases import Case

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "rankwire-peers"
RUNTIMES = ["multi-thread", "current-thread"]
TIME_LIMIT_SECONDS = 1800  # A peer's first run installs it.


def output_of(command: list[str | Path], variables: dict[str, str] | None = None, text: str = "") -> str:
    env = os.environ | (variables or {})
    result = subprocess.run(command, env=env, input=text, capture_output=True, text=True, timeout=TIME_LIMIT_SECONDS)
    if result.returncode != 0:
        sys.exit(f"{command} failed:\n{result.stderr}")
    return result.stdout


def build(kind: str, name: str, *options: str) -> Path:
    command = ["cargo", "build", "--release", "--manifest-path", HERE.parent / "Cargo.toml", kind, name, *options]
    messages = map(json.loads, output_of([*command, "--message-format=json"]).splitlines())
    return next(Path(it["executable"]) for it in messages if it.get("executable") and it["target"]["name"] == name)


def build_limits() -> Path:
    CACHE.mkdir(parents=True, exist_ok=True)
    output_of(["cc", "-O2", "-pthread", HERE / "limits.c", "-o", CACHE / "limits"])
    return CACHE / "limits"


def time_rankwire(program: Path, case: Case, runtime: str, variables: dict[str, str] | None = None) -> list[float]:
    command = [program, "bench", case.operation, "-n", str(case.ranks), "--runtime", runtime, "--json"]
    command += ["--buffer"] * (case.operation == "step")
    variables = ({} if case.path == "shm" else {"RANKWIRE_TRANSPORTS": case.path}) | (variables or {})
    outputs = (output_of([*command, "-b", str(size), "-e", str(size)], variables) for size in case.sizes)
    return [float(json.loads(output)["results"][0]["time_us"]) for output in outputs]


def time_feature(rankwire: Path, program: Path, case: Case) -> list[float]:
    command: list[str | Path] = [rankwire, "run", "-n", str(case.ranks), program, case.operation]
    variables = {"RANKWIRE_TRANSPORTS": case.path}
    return [float(output_of([*command, str(size)], variables | {"LAUNCHED_AT": str(time.time())})) for size in case.sizes]


def time_peer(library: str, case: Case) -> list[float]:
    command = [HERE / "peers/peer", library, case.path, str(case.ranks), case.operation, *map(str, case.sizes)]
    return [float(line.split()[-1]) for line in output_of(command).splitlines() if line.startswith(case.operation)]


def time_limit(program: Path, case: Case) -> list[float]:
    return [float(output_of([program, case.limit(size), str(size)]).split()[-1]) for size in case.sizes]


def plotting_python() -> Path:
    """An interpreter that has matplotlib."""
    folder = CACHE / "plotting"
    if not (folder / "installed").exists():
        output_of([sys.executable, "-m", "venv", folder])
        output_of([folder / "bin/pip", "install", "--quiet", "matplotlib"])
        (folder / "installed").touch()
    return folder / "bin/python"

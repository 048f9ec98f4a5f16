"""Builds and starts programs for the checks, and fetches those that others have written."""

import os
import shlex
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

MPI = Path(__file__).resolve().parent.parent
PROGRAMS = MPI / "tests" / "programs"
WORK = MPI / "target" / "checks"
PREFIX = WORK / "prefix"
SCRATCH = WORK / "scratch"
MPI4PY = "4.1.1"
INTEL_MPI = "2021.19.3"
# Only a hang takes this long.
SECONDS = 900

Command = Sequence[str | Path]
Result = subprocess.CompletedProcess[str]


class Failure(Exception):
    pass


def require(condition: object, what: str, result: Result | None = None) -> None:
    if not condition:
        shown = f"\n$ {shlex.join(map(str, result.args))}\n{result.stdout[-3000:]}{result.stderr[-6000:]}" if result else ""
        raise Failure(what + shown)


def run(command: Command, *, may_fail: bool = False, folder: Path = SCRATCH, **variables: str) -> Result:
    # `timeout` asks first, which lets a launcher end its ranks.
    limited = ["timeout", "--kill-after=10", str(SECONDS), *command]
    result = subprocess.run(
        limited, cwd=folder, env=os.environ | variables, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    require(may_fail or result.returncode == 0, f"the status is {result.returncode}", result)
    return result


def job(ranks: int, *command: str | Path) -> Command:
    return [PREFIX / "bin" / "mpiexec", "-n", str(ranks), *command]


def run_quietly(command: Command) -> Result:
    result = run(command)
    require(not result.stderr, "stderr is not empty", result)
    return result


def build(source: Path, compiler: str | Path = PREFIX / "bin" / "mpicc", *options: str) -> Path:
    program = SCRATCH / f"{source.stem}-{Path(compiler).name}"
    run([compiler, source, "-o", program, *options])
    return program


def once(target: Path, make: Callable[[], object]) -> Path:
    """Runs `make` unless it has finished before."""
    mark = WORK / f"{target.name}.done"
    if not mark.exists():
        make()
        mark.touch()
    return target


def python() -> Path:
    """One that has mpi4py."""
    environment = WORK / f"python-{MPI4PY}"

    def make() -> None:
        run([sys.executable, "-m", "venv", environment])
        run([environment / "bin" / "pip", "install", "--no-compile", f"mpi4py=={MPI4PY}", "numpy", "setuptools", "wheel"])

    return once(environment, make) / "bin" / "python"


def download(*options: str) -> None:
    run([python(), "-m", "pip", "download", "--no-deps", "--dest", WORK, *options])


def mpi4py_tests() -> Path:
    source = WORK / f"mpi4py-{MPI4PY}"

    def make() -> None:
        download("--no-binary", "mpi4py", "--no-build-isolation", f"mpi4py=={MPI4PY}")
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(WORK)

    return once(source, make) / "test"


def intel_benchmark(name: str) -> Path:
    """The prebuilt program alone, without Intel's library."""
    folder = WORK / f"imb-{INTEL_MPI}"

    def make() -> None:
        download(f"impi-rt=={INTEL_MPI}")
        folder.mkdir(exist_ok=True)
        wheel = next(WORK.glob(f"impi_rt-{INTEL_MPI}-*.whl"))
        with zipfile.ZipFile(wheel) as archive:
            for member in map(Path, archive.namelist()):
                if member.name in ["IMB-MPI1", "IMB-NBC"]:
                    (folder / member.name).write_bytes(archive.read(str(member)))
                    (folder / member.name).chmod(0o755)
        wheel.unlink()

    return once(folder, make) / name

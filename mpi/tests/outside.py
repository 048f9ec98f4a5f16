"""The checks that use other people's programs. Each takes whether this is the full run."""

import re
from pathlib import Path

from harness import MPI, PREFIX, SCRATCH, Command, Result
from harness import build, intel_benchmark, job, mpi4py_tests, python, require, run, run_quietly

# These modules test nothing but what is not implemented.
LEFT_OUT = "dynproc p2p_buf_part rma rma_nb session spawn ulfm util_pool util_sync win".split()
SHORT_SELECTION = "attributes cco_obj cco_obj_inter comm comm_inter comm_topo exceptions file grequest p2p_obj request".split()


def require_all_benchmarks(result: Result) -> int:
    listed = re.search(r"List of Benchmarks to run:\n\n((?:# \w+\n)+)", result.stdout)
    names = set(listed[1].split()) - {"#"} if listed else set()
    begun = set(re.findall(r"# Benchmarking (\w+)", result.stdout))
    require(names and names == begun and "entering MPI_Finalize" in result.stdout, "not every benchmark has run", result)
    return len(names)


def imb(full: bool) -> None:
    sizes = ["-iter", "5", "-msglog", "0:22"] if full else ["-iter", "2", "-msglog", "15:16"]
    for name in ["IMB-MPI1", "IMB-NBC"]:
        result = run_quietly(job(4 if full else 2, intel_benchmark(name), *sizes))
        print(f"   {name}: {require_all_benchmarks(result)} benchmarks")
    launcher = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-x", f"LD_LIBRARY_PATH={PREFIX / 'lib'}"]
    require_all_benchmarks(run_quietly([*launcher, "-n", "2", intel_benchmark("IMB-MPI1"), "PingPong", *sizes]))


def netpipe(full: bool) -> None:
    # Plain, with receives posted beforehand, and with synchronous sends.
    for mode in [[], ["-a"], ["-S"]] if full else [[]]:
        result = run(job(2, "NPmpich2", "-i", "-n", "5", "-u", str(8 << 20 if full else 1 << 20), *mode))
        said = result.stdout + result.stderr
        require(said.count("Integrity check passed") > 20 and "failed" not in said, "the data was not intact", result)


def mpi4py_modules(full: bool) -> list[str]:
    every = sorted(path.stem.removeprefix("test_") for path in mpi4py_tests().glob("test_*.py"))
    return [f"test_{name}" for name in (every if full else SHORT_SELECTION) if name not in LEFT_OUT]


def run_mpi4py(launcher: Command, modules: list[str], ranks: int, **variables: str) -> None:
    main = [python(), mpi4py_tests() / "main.py", "--no-builddir"]
    result = run([*launcher, *main, *modules], folder=mpi4py_tests(), **variables)
    counts = re.findall(r"Ran (\d+) tests? in", result.stderr)
    require(len(counts) == ranks and int(counts[0]) > 0, "not every rank has run tests", result)
    skipped = max(map(int, re.findall(r"skipped=(\d+)", result.stderr)), default=0)
    print(f"   {' '.join(modules)} on {ranks}: {counts[0]} tests, {skipped} of them skipped", flush=True)


def mark_as_unavailable() -> Path:
    """A library to preload, in which each unsupported function returns mpi4py's own code for "no such function".

    The tests skip what gives that code, but not what gives MPI_ERR_UNSUPPORTED_OPERATION.
    """
    names = re.findall(r"^MPI_\w+", (MPI / "abi" / "unsupported.txt").read_text(), re.MULTILINE)
    source = SCRATCH / "unavailable.c"
    source.write_text("".join(f"int {name}(void) {{ return (int)0xAAAAAAAA; }}\n" for name in names))
    return build(source, "cc", "-shared", "-fPIC")


def mpi4py(full: bool) -> None:
    shim = mark_as_unavailable()
    for ranks in [1, 2, 3] if full else [2]:
        for modules in [[module] for module in mpi4py_modules(full)] if full else [mpi4py_modules(full)]:
            run_mpi4py(job(ranks, "env", f"LD_PRELOAD={shim}"), modules, ranks)


def mpi4py_on_mpich(full: bool) -> None:
    """Gives the counts to compare with."""
    # The wheel asks for the name that MPICH's own builds have.
    (SCRATCH / "libmpi.so.12").symlink_to(run(["cc", "-print-file-name=libmpich.so.12"]).stdout.strip())
    for ranks in [1, 2, 3]:
        for module in mpi4py_modules(full):
            run_mpi4py(["mpiexec.mpich", "-n", str(ranks)], [module], ranks, LD_LIBRARY_PATH=str(SCRATCH))


def soft_roce(_full: bool) -> None:
    """PingPong over an emulated RDMA device. The library must have been built with a feature for verbs."""
    pingpong = job(2, intel_benchmark("IMB-MPI1"), "PingPong", "-iter", "5", "-msglog", "0:20")
    guest = MPI.parent / "scripts" / "rdma-guest"
    require_all_benchmarks(run([guest, "env", "TAGWIRE_TRANSPORTS=verbs", *pingpong]))


CHECKS = [imb, netpipe, mpi4py]
ON_REQUEST = [mpi4py_on_mpich, soft_roce]

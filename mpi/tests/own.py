"""The checks that use the programs in tests/programs. Each takes whether this is the full run."""

import re
from pathlib import Path

from harness import PREFIX, PROGRAMS, SCRATCH, Command, build, job, require, run, run_quietly

MPICC = PREFIX / "bin" / "mpicc"
MPICH_CC = "mpicc.mpich"
LIBRARY = PREFIX / "lib" / "libmpi.so.12"


def passes(command: Command) -> None:
    result = run_quietly(command)
    require(result.stdout == "passed\n", "the program has not come to its end", result)


def build_c(name: str) -> Path:
    return build(PROGRAMS / f"{name}.c", MPICC, "-Wall", "-Werror", "-pthread")


def symbols(library: str | Path, which: str) -> set[str]:
    return {line.split()[-1] for line in run(["nm", "-D", which, library]).stdout.splitlines()}


def abi(_full: bool) -> None:
    """Constants, prototypes and exported names are MPICH's."""
    header = (PREFIX / "include" / "mpi.h").read_text()
    constants = re.findall(r"^#define (MPIX?_\w+) \((?:\(MPI_\w+\))?(-?\w+)\)$", header, re.MULTILINE)
    prototypes = re.findall(r"^(\w+ (P?MPI_\w+)\(.*\);)$", header, re.MULTILINE)
    require(len(constants) > 300 and len(prototypes) > 1000, "mpi.h was not understood")
    lines = ["#include <stddef.h>", "#include <mpi.h>"]
    # Where MPICH has a macro or nothing, a prototype cannot conflict.
    lines += [f"#undef {name}\n{prototype}" for prototype, name in prototypes]
    lines += [f'_Static_assert((int)(long){name} == (int){value}, "{name}");' for name, value in constants]
    (SCRATCH / "abi.c").write_text("\n".join(lines))
    run([MPICH_CC, "-fsyntax-only", "abi.c"])

    def installed(name: str) -> str:
        return run(["cc", f"-print-file-name={name}"]).stdout.strip()

    needed = {name for name in symbols(installed("libmpich.so.12"), "--defined-only") if re.match("P?MPIX?_", name)}
    needed |= {name for name in symbols(installed("libmpichfort.so.12"), "--undefined-only") if "MPI" in name}
    missing = needed - symbols(LIBRARY, "--defined-only")
    require(len(needed) > 1000 and not missing, f"these names are not exported: {sorted(missing)}")


def hello(_full: bool) -> None:
    """A program of ours, and one of MPICH's, run under each launcher."""
    ours, theirs = build_c("hello"), build(PROGRAMS / "hello.c", MPICH_CC)
    require(str(LIBRARY) in run(["ldd", ours]).stdout, "mpicc has linked another library")
    with_library = ["env", f"LD_LIBRARY_PATH={LIBRARY.parent}"]
    require(str(LIBRARY.parent) in run([*with_library, "ldd", theirs]).stdout, "MPICH's program keeps its library")
    open_mpi = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"]
    others = [[*launcher, "-n", "4", *with_library, theirs] for launcher in [["mpiexec.mpich"], open_mpi]]
    for command in [job(4, ours), job(4, theirs), *others]:
        result = run_quietly(command)
        require(sorted(result.stdout.splitlines()) == [f"rank {rank} of 4" for rank in range(4)], "wrong output", result)
    require(run_quietly([ours]).stdout == "rank 0 of 1\n", "alone, it is no job of one")


def ring(_full: bool) -> None:
    passes(job(32, build_c("ring"), "every_send_mode"))


def cases(full: bool) -> None:
    for name in ["errors", "requests", "collectives"]:
        program = build_c(name)
        names = [case for case in run([program]).stdout.split() if not case.startswith("fatal_")]
        require(names, f"{name} lists no case")
        for case in names:
            for ranks, transports in [(3, "shm"), (3, "tcp"), (6, "shm")] if full else [(3, "shm")]:
                passes(["env", f"TAGWIRE_TRANSPORTS={transports}", *job(ranks, program, case)])


def fatal_errors(_full: bool) -> None:
    program = build_c("errors")
    for case, pattern in [
        ("fatal_dead_rank", r"rank 0: MPI_\w+ failed: rank 1 .*MPI_ERR_PROC_ABORTED"),
        ("fatal_buffered_send", r"rank 0: MPI_Bsend failed: rank 1 .*MPI_ERR_PROC_ABORTED"),
        ("fatal_bad_rank", r"MPI_Send failed: the rank is 99, .*MPI_ERR_RANK"),
        ("fatal_abort", r"(?s)rank 1: [^\n]*MPI_Abort with the code 42.*rank 1 exited with status 42"),
    ]:
        result = run(job(2, "--keep-going", program, case), may_fail=True)
        require(result.returncode != 0 and re.search(pattern, result.stderr), f"{case} has ended otherwise", result)


def type_maps(_full: bool) -> None:
    program = build(PROGRAMS / "type_maps.c", MPICH_CC)
    ours, theirs = (run(command).stdout.splitlines() for command in [job(1, program), [program]])
    differences = [pair for pair in zip(ours, theirs, strict=True) if pair[0] != pair[1]]
    require(len(ours) == 600 and not differences, f"tagwire and MPICH differ: {differences[:5]}")


def fortran(_full: bool) -> None:
    for name in ["mpif.f", "strided_file.f90", "f08.f90"]:
        passes(job(3, build(PROGRAMS / name, "mpif90.mpich")))


CHECKS = [abi, hello, ring, cases, fatal_errors, type_maps, fortran]

//! The `tagwire` command, unchanged, under each launcher.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    process::{Command, Stdio},
};

use rustix::process::{Pid, Signal};

use super::{TAGWIRE, hosts::Hosts, live_a_whole_job, quietly};
use crate::harness::{Job, Process, await_state, have_library, have_program, have_root, patience, reserve_port};

pub(super) const OPEN_MPI: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none";
pub(super) const WITH_SLURM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/with-slurm");

/// A shell command line under a deadline, in which `$0` is the `tagwire` command.
pub(super) fn shell(process: Process, line: &str) -> Command {
    let mut command = process.command("timeout");
    command.args([&patience().as_secs().to_string(), "sh", "-c", line, TAGWIRE]).stdin(Stdio::null());
    command
}

/// Asserts that `check` ran once, as a job of `size`, and used these transports.
#[track_caller]
pub(super) fn assert_checked(report: &str, size: usize, transports: &[&str]) {
    assert_eq!(report.matches(&format!("{size} ranks")).count(), 1, "{report}");
    for transport in ["shm", "tcp"] {
        assert_eq!(report.contains(transport), transports.contains(&transport), "{report}");
    }
}

/// Runs `check`, in clear text and encrypted with the job's own secret, and `bench` under a launcher that takes `-n`.
fn prove(process: Process, launcher: &str) {
    assert_checked(&quietly(&mut shell(process.clone(), &format!("{launcher} -n 4 $0 check"))), 4, &["shm"]);
    let encrypted = with(process.clone(), "TAGWIRE_ENCRYPT=on TAGWIRE_TRANSPORTS=tcp");
    assert_checked(&quietly(&mut shell(encrypted, &format!("{launcher} -n 3 $0 check"))), 3, &["tcp"]);
    let figures = quietly(&mut shell(process, &format!("{launcher} -n 2 $0 bench --sizes 8 --json")));
    assert_eq!(figures.lines().count(), 1, "{figures}");
}

/// Runs `check` as one process on each of `processes`.
pub(super) fn check_as(processes: impl Iterator<Item = Process>) -> String {
    std::thread::scope(|scope| {
        let start = |process| scope.spawn(|| quietly(&mut shell(process, "$0 check")));
        processes.map(start).collect::<Vec<_>>().into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

/// Sets variables that are written as in a shell.
pub(super) fn with(process: Process, variables: &str) -> Process {
    let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.fold(process, |process, (name, value)| process.env(name, value))
}

/// A folder with a program `rsh`, which a launcher can use in place of ssh to reach the hosts by address.
pub(super) fn remote_shell(hosts: &Hosts, count: usize) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let case = |host| format!("10.9.0.{}) net={} name=host{host};;", host + 1, hosts.path(host));
    let cases: String = (0..count).map(case).collect();
    let script = format!(
        "#!/bin/sh\ncase $1 in {cases} *) exit 1;; esac; shift\n\
         exec nsenter --net=$net unshare --uts sh -c \"hostname $name; $*\"\n"
    );
    fs::write(folder.path().join("rsh"), script).unwrap();
    fs::set_permissions(folder.path().join("rsh"), fs::Permissions::from_mode(0o755)).unwrap();
    folder
}

#[test]
fn works_under_its_own_launcher() {
    prove(Process::default(), "$0 run");
}

#[test]
fn works_under_open_mpi() {
    if have_program("mpirun.openmpi", "openmpi-bin") {
        prove(Process::default(), OPEN_MPI);
    }
}

#[test]
fn works_under_mpich() {
    if have_program("mpiexec.hydra", "mpich") {
        prove(Process::default(), "mpiexec.hydra");
    }
}

/// Whether `WITH_SLURM` can run; if not, the test is reported as left out.
pub(super) fn have_slurm() -> bool {
    let programs = [("slurmctld", "slurmctld"), ("slurmd", "slurmd"), ("srun", "slurm-client"), ("munged", "munge")];
    have_root() && programs.iter().all(|(name, package)| have_program(name, package)) && Hosts::unwired(0).is_some()
}

#[test]
fn works_under_slurm_with_pmi2_with_pmix_and_with_neither() {
    if have_slurm() {
        // Slurm's PMIx plug-in opens the library by its name without a version.
        let can_load = |plugin: &&str| *plugin != "pmix" || have_library("libpmix.so", "libpmix-dev");
        for plugin in ["pmi2", "none", "pmix"].into_iter().filter(can_load) {
            prove(Process::default(), &format!("{WITH_SLURM} srun --quiet --mpi={plugin}"));
        }
    }
}

#[test]
fn mpi_launchers_spread_a_secret_over_several_hosts() {
    let Some(hosts) = Hosts::new(3) else { return };
    let folder = remote_shell(&hosts, 3);
    let (rsh, on) = (folder.path().join("rsh"), "10.9.0.2:2,10.9.0.3:2");
    let hydra = format!("mpiexec.hydra -localhost 10.9.0.1 -launcher rsh -launcher-exec {} -hosts {on}", rsh.display());
    let open_mpi = format!("{OPEN_MPI} --mca plm_rsh_agent {} --host {on}", rsh.display());
    for (launcher, package) in [(hydra, "mpich"), (open_mpi, "openmpi-bin")] {
        if have_program(launcher.split(' ').next().unwrap(), package) {
            let mut command = shell(hosts.place(0, Process::default()), &format!("{launcher} -n 4 $0 check"));
            assert_checked(&quietly(&mut command), 4, &["shm", "tcp"]);
            let line = format!("{launcher} -n 4 env TAGWIRE_ENCRYPT=on $0 check");
            let refused = shell(hosts.place(0, Process::default()), &line).output().unwrap();
            assert!(
                String::from_utf8_lossy(&refused.stderr).contains("needs the same random TAGWIRE_SECRET"),
                "{refused:?}"
            );
        }
    }
}

#[test]
fn works_across_four_hosts_of_two_ranks_with_no_setting_but_the_secret() {
    let Some(hosts) = Hosts::new(4) else { return };
    let slurm = "SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=8 SLURM_STEP_NUM_NODES=4 SLURM_STEP_NODELIST=10.9.0.[1-4]";
    let rank = |rank: usize| with(hosts.place(rank / 2, Process::default()), &format!("SLURM_PROCID={rank} {slurm}"));
    for settings in ["TAGWIRE_SECRET=s", "TAGWIRE_SECRET=s TAGWIRE_ENCRYPT=on"] {
        assert_checked(&check_as((0..8).map(rank).map(|rank| with(rank, settings))), 8, &["shm", "tcp"]);
    }
}

#[test]
fn works_with_torchruns_variables_while_its_agent_holds_the_port() {
    let (agent, address) = reserve_port();
    agent.listen(1).unwrap();
    for local in ["LOCAL_WORLD_SIZE=2", "", "TAGWIRE_ENCRYPT=on"] {
        let common = format!("WORLD_SIZE=2 {local} MASTER_ADDR=localhost MASTER_PORT={}", address.port());
        let report = check_as((0..2).map(|rank| with(Process::default(), &format!("RANK={rank} {common}"))));
        assert_checked(&report, 2, &["shm"]);
    }
    agent.set_nonblocking(true).unwrap();
    assert!(agent.accept().is_err(), "somebody called the agent");
}

#[test]
fn works_with_the_variables_of_a_kubernetes_indexed_job() {
    let (_reservation, root) = reserve_port();
    let common = format!("TAGWIRE_SIZE=2 TAGWIRE_ROOT={root} TAGWIRE_SECRET=s");
    let pod = |index| with(Process::default(), &format!("JOB_COMPLETION_INDEX={index} {common}"));
    assert_checked(&check_as((0..2).map(pod)), 2, &["shm"]);
}

#[test]
fn launcher_that_cannot_be_reached_is_an_error_and_never_a_job_of_one() {
    for (variables, found) in [("PMI_FD=0 PMI_RANK=0 PMI_SIZE=2", "PMI_FD=0"), ("PMIX_RANK=0", "PMIX_RANK")] {
        let output = shell(with(Process::default(), variables), "$0 check").output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && stderr.contains(found) && stderr.contains("TAGWIRE_ROOT"), "{output:?}");
    }
}

#[test]
fn missing_or_empty_pmix_library_is_named_and_can_be_done_without() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libpmix.so.2"), "").unwrap();
    let broken = |process: Process| with(process, "OMPI_COMM_WORLD_SIZE=2").env("LD_LIBRARY_PATH", folder.path());
    crate::harness::in_parent(|| {
        let output = shell(broken(Process::default()).env("PMIX_RANK", "0"), "$0 check").output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("libpmix.so.2 cannot be loaded"), "{output:?}");
    });
    let job = Job::new(2).each(|process| broken(process).unset("TAGWIRE_RANK").unset("TAGWIRE_SIZE"));
    let job = (0..2).fold(job, |job, rank| job.rank(rank, |process| process.env("PMIX_RANK", rank.to_string())));
    job.run(async |_| live_a_whole_job().await);
}

#[test]
fn ranks_end_when_their_launcher_is_interrupted_or_killed() {
    if std::env::var_os("TEST_AS_RANK").is_some() {
        return futures::executor::block_on(async {
            let world = tagwire::init().await.unwrap();
            world.barrier().await.unwrap();
            println!("\nwaiting {}", std::process::id());
            std::process::exit(world.recv(tagwire::Source::Any, 0).await.is_err().into());
        });
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let run = format!("{TAGWIRE} run");
    for (launcher, package) in [(&*run, None), (OPEN_MPI, Some("openmpi-bin")), ("mpiexec.hydra", Some("mpich"))] {
        let words: Vec<_> = launcher.split(' ').collect();
        if package.is_some_and(|package| !have_program(words[0], package)) {
            continue;
        }
        for signal in [Signal::KILL, Signal::INT] {
            // A killed Open MPI leaves its session's files behind.
            let folder = tempfile::tempdir().unwrap();
            let mut command =
                Process::default().env("TEST_AS_RANK", "1").env("TMPDIR", folder.path()).command(words[0]);
            // The shell stays between the launcher and the rank, as a job script does.
            command.args(&words[1..]).args(["-n", "3", "sh", "-c", "\"$@\"; exit", "sh"]);
            command.arg(std::env::current_exe().unwrap()).args(["--exact", &test, "--nocapture"]);
            let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
            let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
            let pids: Vec<_> =
                (&mut lines).filter_map(|line| Some(line.split_once("waiting ")?.1.to_owned())).take(3).collect();
            assert_eq!(pids.len(), 3, "{launcher}");
            rustix::process::kill_process(Pid::from_child(&child), signal).unwrap();
            pids.iter().for_each(|pid| await_state(pid, "XZ"));
            child.wait().unwrap();
        }
    }
}

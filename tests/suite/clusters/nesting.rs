//! Which job a process joins: under nested launchers, beside another job, and as a program that a rank has started.

use std::{env, process::Command};

use tagwire::ErrorKind;

use super::{
    TAGWIRE, greet_all,
    hosts::Hosts,
    launchers::{OPEN_MPI, WITH_SLURM, assert_checked, check_as, have_slurm, remote_shell, shell, with},
    live_a_whole_job, quietly,
};
use crate::harness::{Job, Process, assert_fails, have_library, have_program, reserve_port};

const POD: &str = "env RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=23456";
const HYDRA: &str = "mpiexec.hydra";

fn have_both_mpis() -> bool {
    have_program("mpirun.openmpi", "openmpi-bin") && have_program(HYDRA, "mpich")
}

/// Runs `check` on three ranks of the last of `launchers`.
#[track_caller]
fn assert_one_job_of_three(launchers: &str) {
    let report = quietly(&mut shell(Process::default(), &format!("{launchers} -n 3 $0 check")));
    assert_eq!(report.matches("all is right").count(), 1, "{launchers}: {report}");
    assert_checked(&report, 3, &["shm"]);
}

#[test]
fn innermost_launcher_describes_the_job() {
    if !have_both_mpis() {
        return;
    }
    let (open_mpi, hydra) = (format!("{OPEN_MPI} -n 1"), format!("{HYDRA} -n 1"));
    for (outer, inner) in [
        (POD, OPEN_MPI),
        (POD, HYDRA),
        ("$0 run -n 1", OPEN_MPI),
        ("env TAGWIRE_RANK=1 TAGWIRE_SIZE=2 TAGWIRE_ROOT=@outer", HYDRA),
        (&open_mpi, HYDRA),
        (&hydra, OPEN_MPI),
        (&open_mpi, "$0 run"),
    ] {
        assert_one_job_of_three(&format!("{outer} {inner}"));
    }
}

#[test]
fn slurm_step_describes_the_job_whatever_srun_has_inherited() {
    if !have_slurm() {
        return;
    }
    for (outer, plugin) in
        [(POD, "none"), ("$0 run -n 1", "pmi2"), ("srun -Q -n 1 --mpi=pmi2 env -u SLURM_JOB_ID", "none"), (POD, "pmix")]
    {
        if plugin != "pmix" || have_library("libpmix.so", "libpmix-dev") {
            assert_one_job_of_three(&format!("{WITH_SLURM} {outer} srun --quiet --mpi={plugin}"));
        }
    }
}

#[test]
fn ranks_on_other_hosts_ignore_the_variables_that_mpiexec_has_inherited() {
    let Some(hosts) = Hosts::new(2).filter(|_| have_program(HYDRA, "mpich")) else { return };
    let folder = remote_shell(&hosts, 2);
    // Like ssh, this hands on no environment.
    let rsh = folder.path().join("rsh");
    let script = std::fs::read_to_string(&rsh).unwrap().replace("exec nsenter", "exec env -i PATH=$PATH nsenter");
    std::fs::write(&rsh, script).unwrap();
    let hydra = format!("{HYDRA} -localhost 10.9.0.1 -launcher rsh -launcher-exec {}", rsh.display());
    let line = format!("{POD} {hydra} -hosts 10.9.0.1:1,10.9.0.2:2 -n 3 $0 check");
    assert_checked(&quietly(&mut shell(hosts.place(0, Process::default()), &line)), 3, &["shm", "tcp"]);
}

#[test]
fn wrapper_may_combine_the_ranks_of_two_launches_into_one_job() {
    if !have_program(HYDRA, "mpich") {
        return;
    }
    let (_reservation, root) = reserve_port();
    let half = |first| format!("{HYDRA} -n 2 sh -c 'TAGWIRE_RANK=$((PMI_RANK + {first})) exec \"$0\" check' $0");
    let process = with(Process::default(), &format!("TAGWIRE_SIZE=4 TAGWIRE_ROOT={root}"));
    assert_checked(&quietly(&mut shell(process, &format!("{} & {} && wait $!", half(0), half(2)))), 4, &["shm"]);
}

#[test]
fn ranks_of_two_launches_with_one_root_do_not_join() {
    let mut launchers = Vec::new();
    if have_both_mpis() {
        launchers.extend([("", OPEN_MPI, "PMIX_RANK"), ("", HYDRA, "PMI_RANK")]);
    }
    if have_slurm() {
        launchers.push((WITH_SLURM, "srun --quiet", "SLURM_PROCID"));
    }
    for (cluster, launcher, rank) in launchers {
        // One launch has only a rank 0, and the other only a rank 1. Rank 0 waits for as long as rank 1 runs.
        let folder = tempfile::tempdir().unwrap();
        let script = format!(
            "only() {{ {launcher} -n 2 sh -c \"[ \\${rank} != $1 ] || $2\"; }}\n\
             only 0 \"$1 check & until [ -e done ]; do sleep 0.1; done; kill \\$!\" &\n\
             until grep -q @tagwire/$ROOT /proc/net/unix; do sleep 0.05; done\n\
             only 1 \"TAGWIRE_JOIN_TIMEOUT=2s $1 check || true\"; touch done; wait"
        );
        std::fs::write(folder.path().join("both"), script).unwrap();
        let root = format!("shared-{}", std::process::id());
        let process = Process::default().env("TAGWIRE_ROOT", format!("@{root}")).env("ROOT", root);
        let output = shell(process, &format!("{cluster} sh both $0")).current_dir(&folder).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.stdout.is_empty() && said.contains("another job's rank 0 is there"), "{launcher}: {output:?}");
    }
}

#[test]
fn program_that_one_rank_starts_fails_and_says_that_its_rank_is_inherited() {
    Job::new(3).run(async |me| {
        let world = tagwire::init().await.unwrap();
        if me.rank < 2 {
            let output = Command::new(TAGWIRE).arg("check").output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            let cause = format!("inherited its rank, TAGWIRE_RANK={}, from process {}", me.rank, std::process::id());
            assert!(!output.status.success() && said.contains(&cause) && !said.contains("SECRET"), "{output:?}");
        }
        greet_all(&world).await;
        world.close().await.unwrap();
    });
}

#[test]
fn programs_that_all_ranks_start_form_a_job_of_their_own() {
    Job::new(2).run(async |me| {
        let world = tagwire::init().await.unwrap();
        me.meet().await;
        let report = quietly(Command::new(TAGWIRE).arg("check"));
        assert_eq!(report.contains("all is right on 2 ranks"), me.rank == 0, "{report}");
        world.close().await.unwrap();
    });
}

#[test]
fn program_that_a_rank_starts_leaves_the_mpi_launcher_alone() {
    if env::var_os("TEST_AS_RANK").is_some() {
        return futures::executor::block_on(async {
            let world = tagwire::init().await.unwrap();
            if world.rank() == 1 {
                let output = Command::new(TAGWIRE).arg("check").output().unwrap();
                assert!(String::from_utf8_lossy(&output.stderr).contains("inherited its rank"), "{output:?}");
                let alone = [("TAGWIRE_RANK", "0"), ("TAGWIRE_SIZE", "1")];
                assert_checked(&quietly(Command::new(TAGWIRE).args(["check", "-n", "3"]).envs(alone)), 3, &["shm"]);
            }
            world.barrier().await.unwrap();
            world.close().await.unwrap();
        });
    }
    let (program, thread) = (env::current_exe().unwrap(), std::thread::current());
    for launcher in [OPEN_MPI, HYDRA].into_iter().filter(|_| have_both_mpis()) {
        let line = format!("{launcher} -n 2 {} --exact {}", program.display(), thread.name().unwrap());
        let report = quietly(&mut shell(Process::default().env("TEST_AS_RANK", "1"), &line));
        assert_eq!(report.matches("1 passed").count(), 2, "{report}");
    }
}

#[test]
fn pods_of_a_leader_worker_set_form_one_job() {
    let Some(hosts) = Hosts::new(3) else { return };
    let common = "LWS_LEADER_ADDRESS=10.9.0.1 LWS_GROUP_SIZE=3 TAGWIRE_SECRET=s TAGWIRE_TRANSPORTS=tcp";
    let pod = |index| with(hosts.place(index, Process::default()), &format!("LWS_WORKER_INDEX={index} {common}"));
    assert_checked(&check_as((0..3).map(pod)), 3, &["tcp"]);
}

#[test]
fn rank_0_is_found_when_master_addr_names_another_ranks_host() {
    let Some(hosts) = Hosts::new(3) else { return };
    let hosts = (0..3).fold(hosts, |hosts, _| hosts.with_names("10.9.0.2 first-master"));
    let job = |master: &str| {
        let by_hand = ["TAGWIRE_RANK", "TAGWIRE_SIZE", "TAGWIRE_ROOT"];
        let job = hosts.job(3, 2).each(|process| by_hand.into_iter().fold(process, Process::unset));
        let common = format!("WORLD_SIZE=6 LOCAL_WORLD_SIZE=2 MASTER_ADDR={master} TORCHELASTIC_RUN_ID=job");
        (0..6).fold(job, |job, rank| job.rank(rank, |process| with(process, &format!("RANK={rank} {common}"))))
    };
    job("first-master").run(async |_| live_a_whole_job().await);
    job("10.9.0.3").env("TAGWIRE_PORTS", "7001-7004").run(async |_| {
        live_a_whole_job().await;
    });
    job("10.9.0.3").each(|process| process.unset("TAGWIRE_SECRET")).run(async |me| {
        if me.rank == 0 {
            assert_fails(tagwire::init().await, ErrorKind::Config, &["another machine", "TAGWIRE_SECRET"]);
        }
    });
}

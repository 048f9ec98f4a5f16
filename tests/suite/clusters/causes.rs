//! A job that does not start says why, and gives no advice that does not apply.

use std::time::Duration;

use rustix::process::Resource;
use tagwire::{Error, ErrorKind, Worker};
use tokio::time::sleep;

use super::{
    hosts::Hosts,
    launchers::{WITH_SLURM, have_slurm, shell, with},
    own_listeners,
};
use crate::harness::{Job, Process, assert_fails, have_program};

#[track_caller]
fn assert_blames_neither_secret_nor_firewall(error: &Error) {
    let text = error.to_string();
    assert!(!text.contains("SECRET") && !text.contains("firewall"), "{text}");
}

#[test]
fn rank_that_ends_before_joining_is_not_put_down_to_a_secret_or_firewall() {
    for (root, quitter) in [(None, 0), (None, 1), (Some("@quitter"), 0), (Some("@quitter"), 1)] {
        let job = Job::new(2).each(|process| process.unset("TAGWIRE_SECRET")).env("TAGWIRE_JOIN_TIMEOUT", "200ms");
        let job = root.iter().fold(job, |job, root| job.env("TAGWIRE_ROOT", format!("{root}-{}", std::process::id())));
        job.run(async |me| {
            if me.rank != quitter {
                let error = assert_fails(tagwire::init().await, ErrorKind::TimedOut, &["never turned up", "has ended"]);
                assert_blames_neither_secret_nor_firewall(&error);
            }
        });
    }
}

#[test]
fn task_that_waits_in_vain_names_the_launcher_that_made_it_a_rank() {
    let step = "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1 SLURM_PTY_PORT=1";
    let task = |process: Process| {
        ["RANK", "SIZE", "ROOT", "SECRET"]
            .iter()
            .fold(with(process, step), |process, name| process.unset(&format!("TAGWIRE_{name}")))
    };
    let job = Job::new(1).each(task).env("SLURM_JOB_ID", std::process::id().to_string());
    job.env("TAGWIRE_JOIN_TIMEOUT", "100ms").run(async |_| {
        let words = ["ranks 1, 2, 3 never turned up", "Slurm (SLURM_PROCID=0)", "srun --pty"];
        assert_blames_neither_secret_nor_firewall(&assert_fails(tagwire::init().await, ErrorKind::TimedOut, &words));
    });
}

#[test]
fn program_is_alone_in_a_slurm_shell_and_one_of_the_tasks_when_srun_starts_it_on_a_terminal() {
    if !have_slurm() || !have_program("script", "bsdutils") {
        return;
    }
    for (line, ranks) in [
        (format!("echo \"$0 check -n 2; exit\" | {WITH_SLURM} script -qec 'srun -n 4 --pty bash --norc' /dev/null"), 2),
        (format!("{WITH_SLURM} script -qec \"srun -n 4 --pty $0 check\" /dev/null"), 4),
    ] {
        let output = shell(Process::default(), &line).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains(&format!("all is right on {ranks} ranks")), "{line}: {output:?}");
    }
}

#[test]
fn every_rank_names_the_descriptor_limit_that_one_of_them_has_run_into() {
    for short in [0, 5] {
        // Rank 0 has too few to keep the others' connections, so they must come and ask.
        let job = Job::new(12).rank(0, |process| process.limit(Resource::Nofile, 64));
        job.rank(short, |process| process.limit(Resource::Nofile, 64)).run(async |me| {
            let worker = Worker::new().unwrap();
            me.meet().await;
            let mut hoard = Vec::new();
            if me.rank == short {
                hoard.extend(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
                // Enough to reach the last round, but not for six connections.
                hoard.truncate(hoard.len() - 11);
            }
            let error = worker.join_job().await.unwrap_err();
            assert!(error.to_string().contains("ulimit -n"), "{error}");
            assert_blames_neither_secret_nor_firewall(&error);
        });
    }
}

#[test]
fn rank_0_names_the_descriptor_limit_however_few_it_has_left() {
    for left in 0..10 {
        let job = Job::new(2).rank(0, |process| process.limit(Resource::Nofile, 64));
        job.run(async |me| {
            let worker = Worker::new().unwrap();
            me.meet().await;
            if me.rank == 0 {
                let mut hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
                hoard.truncate(hoard.len() - left);
                let error = worker.join_job().await.err().map(|error| error.to_string());
                assert!(error.as_ref().map_or(left > 4, |text| text.contains("ulimit -n")), "{left}: {error:?}");
                drop(hoard);
                me.post("done", "");
            } else {
                let join = worker.join_job();
                me.wait("done").await;
                drop(join);
            }
        });
    }
}

#[test]
fn secret_that_is_set_but_empty_is_named_as_such() {
    let step = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=localhost";
    let output = shell(with(Process::default(), step), "TAGWIRE_SECRET=$(cat no-such-file) $0 check").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("set but empty"), "{output:?}");
}

#[test]
fn time_spent_suspended_does_not_count_towards_the_join_timeout() {
    Job::new(2).rank(0, |process| process.env("TAGWIRE_JOIN_TIMEOUT", "4s")).run(async |me| {
        let worker = Worker::new().unwrap();
        let join = if me.rank == 0 {
            let join = worker.join_job();
            while own_listeners().is_empty() {
                sleep(Duration::from_millis(2)).await;
            }
            me.post("waiting", "");
            join
        } else {
            me.wait("waiting").await;
            me.stop(0);
            sleep(Duration::from_millis(4500)).await;
            me.resume(0);
            worker.join_job()
        };
        join.await.unwrap().close().await.unwrap();
    });
}

#[test]
fn firewall_is_named_where_packets_vanish() {
    let Some(hosts) = Hosts::new(2).filter(|_| have_program("nft", "nftables")) else { return };
    super::ports::admit_only(&hosts, 2, "7000");
    hosts.job(2, 1).env("TAGWIRE_PEER_TIMEOUT", "1s").run(async |_| {
        assert_fails(tagwire::init().await, ErrorKind::PeerLost, &["firewall", "TAGWIRE_PORTS"]);
    });
}

//! The harness fails a job that goes wrong; otherwise no other test would mean anything.

use std::{env, thread};

use rustix::{
    fs::MemfdFlags,
    io::Errno,
    process::{Resource, Signal},
};

use crate::harness::Job;

#[test]
#[should_panic(expected = "rank 1 ended with exit status: 101")]
fn panic_in_a_rank_fails_the_job() {
    Job::new(2).run_blocking(|me| assert_eq!(me.rank, 0));
}

#[test]
#[should_panic(expected = "rank 0 printed something")]
fn output_fails_the_job() {
    Job::new(1).run_blocking(|_| println!("noise"));
}

#[test]
#[should_panic(expected = "rank 0 still ran")]
fn hang_fails_the_job() {
    Job::new(1).patience_times(0.001).run_blocking(|me| drop(me.wait_blocking("never")));
}

#[test]
#[should_panic(expected = "rank 0 ended with exit status: 0")]
fn surviving_an_expected_death_fails_the_job() {
    Job::new(1).rank(0, |p| p.is_killed()).run_blocking(drop);
}

#[test]
fn each_job_of_a_test_runs_under_its_own_conditions() {
    Job::new(2).env("WORD", "first").rank(1, |p| p.is_killed()).run(async |me| {
        assert_eq!(env::var("WORD").unwrap(), "first");
        me.meet().await;
        match me.rank {
            0 => me.signal(1, Signal::KILL),
            _ => loop {
                thread::park();
            },
        }
    });
    let confined = Job::new(1).each(|p| {
        let p = p.prefix(["env", "WORD=second"]).unprivileged();
        p.limit(Resource::Nofile, 40).refuse(libc::SYS_memfd_create, libc::EPERM)
    });
    confined.run_blocking(|_| {
        assert_eq!(env::var("WORD").unwrap(), "second");
        assert!(!rustix::process::geteuid().is_root());
        assert_eq!(rustix::process::getrlimit(Resource::Nofile).current, Some(40));
        assert_eq!(rustix::fs::memfd_create("refused", MemfdFlags::empty()).unwrap_err(), Errno::PERM);
    });
}

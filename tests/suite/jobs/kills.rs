//! The `kmeans` example gives the undisturbed result although up to three of its five ranks are killed.
//! `TEST_RECOVERIES` is the number of runs of each kind, and `TEST_SEED` that of the first.

use std::{
    collections::HashMap,
    env,
    io::{BufRead, BufReader},
    process::Stdio,
    thread,
    time::Duration,
};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::harness::*;

const RANKS: usize = 5;
const SIZES: [&str; 4] = ["--points", "2000", "--rounds", "150"];

/// Returns how many kills came in time.
fn disturbed_run(seed: usize, launcher_option: &str, options: &[&str], expected: &str) -> usize {
    let mut random = Random::new(seed);
    let transport = ["shm", "tcp"][random.below(2)];
    let mut command = Process::default().env("TAGWIRE_TRANSPORTS", transport).command(env!("CARGO_BIN_EXE_tagwire"));
    command.args([
        "run",
        "-n",
        &RANKS.to_string(),
        launcher_option,
        "3",
        "--timeout",
        &patience().as_secs().to_string(),
    ]);
    command.arg(example("kmeans").unwrap()).args(SIZES).arg("--verbose").args(options);
    let mut launcher = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();

    let (mut processes, mut results) = (HashMap::new(), Vec::new());
    let (mut kills_left, mut next_round) = (1 + random.below(3), 1 + random.below(30));
    for line in BufReader::new(launcher.stdout.take().unwrap()).lines().map(Result::unwrap) {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["rank", rank, .., pid] => {
                let process = pidfd_open(Pid::from_raw(pid.parse().unwrap()).unwrap(), PidfdFlags::empty());
                processes.insert(rank.parse::<usize>().unwrap(), process);
            }
            ["round", round] => {
                // Half of the further kills fall into the recovery from the one before.
                while kills_left > 0 && round.parse::<usize>().unwrap() >= next_round {
                    let victim = if random.below(3) == 0 { 0 } else { random.below(RANKS) };
                    let Some(Ok(process)) = processes.remove(&victim) else { break };
                    thread::sleep(Duration::from_micros(random.magnitude(15) as u64));
                    let _ = pidfd_send_signal(process, Signal::KILL);
                    kills_left -= 1;
                    next_round += random.below(2) * random.below(30);
                }
            }
            _ => results.push(line),
        }
    }
    let output = launcher.wait_with_output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    let context = format!("seed {seed}, over {transport}: {results:?}\n{errors}");
    assert!(!results.is_empty() && results.iter().all(|result| result == expected), "{context}");
    // A rank that was killed after the last agreement is restarted in vain.
    if !errors.contains("has ended, and tagwire run does not restart it") {
        assert!(output.status.success() && errors.lines().all(|line| line.contains("signal 9")), "{context}");
    }
    errors.matches("signal 9").count()
}

fn disturb(launcher_option: &str, options: &[&str]) {
    let Some(kmeans) = example("kmeans") else { return };
    let undisturbed = Process::default().command(kmeans).args(SIZES).output().unwrap().stdout;
    let expected = str::from_utf8(&undisturbed).unwrap().trim_end();
    let number = |name, default| env::var(name).map_or(default, |text| text.parse().unwrap());
    let (first, runs) = (number("TEST_SEED", 0), number("TEST_RECOVERIES", 5));
    let kills: usize = (first..first + runs).map(|seed| disturbed_run(seed, launcher_option, options, expected)).sum();
    println!("{launcher_option}: {runs} runs gave the undisturbed result, with {kills} kills");
    assert!(kills > 0, "no kill came before its job's end");
}

#[test]
fn kmeans_survives_kills_by_shrinking() {
    disturb("--tolerate", &[]);
}

#[test]
fn kmeans_survives_kills_by_respawning() {
    disturb("--respawn", &["--rejoin"]);
}

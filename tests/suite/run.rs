//! `tagwire run`, with shell scripts as ranks.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    process::{Child, ChildStdout, Command, Output, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Resource, Signal};

use crate::harness::{Process, await_state, have_program, patience};

const TAGWIRE: &str = env!("CARGO_BIN_EXE_tagwire");

fn run(options: &str, script: &str) -> Command {
    let mut command = Process::default().command(TAGWIRE);
    command.arg("run").args(options.split(' ')).args(["sh", "-c", script]);
    command
}

fn sorted_lines(bytes: &[u8]) -> Vec<&str> {
    let mut lines: Vec<_> = str::from_utf8(bytes).unwrap().lines().collect();
    lines.sort_unstable();
    lines
}

fn status_and_stderr(output: &Output) -> (Option<i32>, &str) {
    (output.status.code(), str::from_utf8(&output.stderr).unwrap())
}

/// Starts the launcher, and returns once the ranks have printed `count` lines.
fn start(mut command: Command, count: usize) -> (Child, BufReader<ChildStdout>, Vec<String>) {
    let mut launcher = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdout = BufReader::new(launcher.stdout.take().unwrap());
    let lines = (&mut stdout).lines().take(count).map(Result::unwrap).collect();
    (launcher, stdout, lines)
}

fn signal(launcher: &Child, signal: Signal) {
    rustix::process::kill_process(Pid::from_child(launcher), signal).unwrap();
}

#[test]
fn each_rank_learns_its_place_and_keeps_its_streams_apart() {
    let output = run("-n 3", "echo $TAGWIRE_RANK of $TAGWIRE_SIZE; echo oops >&2").output().unwrap();
    assert_eq!(status_and_stderr(&output), (Some(0), "oops\noops\noops\n"));
    assert_eq!(sorted_lines(&output.stdout), ["0 of 3", "1 of 3", "2 of 3"]);
}

#[test]
fn lines_stay_whole_and_are_labelled_on_request() {
    let script = "printf a$TAGWIRE_RANK; sleep 0.1; printf 'b\\nunfinished'";
    let output = run("-n 2 --label", script).output().unwrap();
    assert_eq!(sorted_lines(&output.stdout), ["[0] a0b", "[0] unfinished", "[1] a1b", "[1] unfinished"]);
}

#[test]
fn prompts_and_progress_bars_show_while_their_ranks_wait() {
    let (mut launcher, mut stdout, _) = start(run("-n 2", "printf \"${TAGWIRE_RANK}0%%\\r\"; exec sleep 1000"), 0);
    let mut shown = [0; 9];
    stdout.read_exact(&mut shown).unwrap();
    assert!([b"00%\r\n10%\r", b"10%\r\n00%\r"].contains(&&shown), "{shown:?}");
    signal(&launcher, Signal::TERM);
    launcher.wait().unwrap();
}

#[test]
fn every_rank_that_fails_is_named() {
    let output = run("-n 4", "exit $((TAGWIRE_RANK % 2 * 3))").output().unwrap();
    let said = ["tagwire: rank 1 exited with status 3", "tagwire: rank 3 exited with status 3"];
    assert_eq!((output.status.code(), &sorted_lines(&output.stderr)[..]), (Some(3), &said[..]));
}

#[test]
fn line_longer_than_a_pipe_stays_whole() {
    let output = run("-n 3", "head -c 300000 /dev/zero | tr '\\0' $TAGWIRE_RANK; echo").output().unwrap();
    assert!(sorted_lines(&output.stdout) == ["0", "1", "2"].map(|digit| digit.repeat(300_000)));
}

#[test]
fn only_rank_0_gets_the_input() {
    let mut launcher = run("-n 2 --label", "cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    launcher.stdin.take().unwrap().write_all(b"typed\n").unwrap();
    assert_eq!(launcher.wait_with_output().unwrap().stdout, b"[0] typed\n");
}

#[test]
fn rank_0_can_read_a_terminal_and_no_prompt_stops_the_job() {
    if !have_program("script", "bsdutils") {
        return;
    }
    let line = format!("'{TAGWIRE}' run -n 2 sh -c 'read word && echo got $word; head -c1 /dev/tty; true'");
    let mut script = Process::default().command("timeout");
    script.args([&patience().as_secs().to_string(), "script", "-qec", &line, "/dev/null"]);
    let mut script = script.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    script.stdin.as_mut().unwrap().write_all(b"typed\n").unwrap();
    let output = script.wait_with_output().unwrap();
    assert!(output.status.success() && sorted_lines(&output.stdout).contains(&"got typed"), "{output:?}");
}

#[test]
fn first_failure_gives_the_status_and_the_others_five_seconds_unless_told_to_keep_going() {
    let patient = run("-n 2 --keep-going", "[ $TAGWIRE_RANK = 0 ] && kill -9 $$; sleep 5.3; echo done");
    let (patient, stdout, _) = start(patient, 0);

    let script = "case $TAGWIRE_RANK in 0) sleep 1; echo in time; exit 4;; 1) exit 3;; 2) sleep 1000;; esac";
    let started = Instant::now();
    let output = run("-n 3", script).output().unwrap();
    let said = "tagwire: rank 1 exited with status 3\ntagwire: rank 0 exited with status 4\n\
        tagwire: killing rank 2, which is still running\n";
    assert_eq!(status_and_stderr(&output), (Some(3), said));
    assert_eq!(output.stdout, b"in time\n");
    assert!(started.elapsed() >= Duration::from_secs(5));

    assert_eq!(stdout.lines().map(Result::unwrap).collect::<Vec<_>>(), ["done"]);
    let said = "tagwire: rank 0 was ended by signal 9 (SIGKILL)\n";
    assert_eq!(status_and_stderr(&patient.wait_with_output().unwrap()), (Some(137), said));
}

#[test]
fn signals_are_passed_on() {
    for (sent, name) in [(Signal::INT, "INT"), (Signal::TERM, "TERM"), (Signal::USR1, "USR1")] {
        let script = format!("trap 'echo caught; exit 7' {name}; echo ready; while :; do sleep 0.05; done 2>&-");
        let (mut launcher, stdout, _) = start(run("-n 2", &script), 2);
        signal(&launcher, sent);
        assert_eq!(stdout.lines().map(Result::unwrap).collect::<Vec<_>>(), ["caught", "caught"], "{name}");
        assert_eq!(launcher.wait().unwrap().code(), Some(7));
    }
}

#[test]
fn suspending_the_launcher_suspends_the_ranks() {
    let (mut launcher, _stdout, pids) = start(run("-n 2", "echo $$; exec sleep 1000"), 2);
    signal(&launcher, Signal::TSTP);
    pids.iter().chain([&launcher.id().to_string()]).for_each(|pid| await_state(pid, "T"));
    signal(&launcher, Signal::CONT);
    pids.iter().for_each(|pid| await_state(pid, "S"));
    signal(&launcher, Signal::TERM);
    assert_eq!(launcher.wait().unwrap().code(), Some(143));
}

#[test]
fn killed_or_interrupted_launcher_leaves_no_rank_nor_child_of_one() {
    for sent in [Signal::KILL, Signal::INT, Signal::TERM] {
        let (mut launcher, _stdout, pids) = start(run("-n 2", "sleep 1000 & echo $!; echo $$; wait"), 4);
        signal(&launcher, sent);
        assert!(!launcher.wait().unwrap().success());
        pids.iter().for_each(|pid| await_state(pid, "XZ"));
    }
}

#[test]
fn rank_that_ignores_an_interrupt_is_killed() {
    let (launcher, mut stdout, _) = start(run("-n 1", "trap 'echo no' INT; echo; while :; do sleep 0.05; done"), 1);
    signal(&launcher, Signal::INT);
    stdout.read_line(&mut String::new()).unwrap();
    signal(&launcher, Signal::INT);
    assert_eq!(launcher.wait_with_output().unwrap().status.code(), Some(137));
}

#[test]
fn signal_gets_through_while_nobody_reads_the_output() {
    let (mut launcher, stdout, lines) = start(run("-n 1", "echo $$; exec yes"), 1);
    await_state(&lines[0], "S");
    signal(&launcher, Signal::TERM);
    await_state(&lines[0], "X");
    drop(stdout);
    assert_eq!(launcher.wait().unwrap().code(), Some(143));
}

#[test]
fn reader_that_leaves_breaks_the_ranks_pipes() {
    let (mut launcher, stdout, _) = start(run("-n 2", "exec yes"), 1);
    drop(stdout);
    assert_eq!(launcher.wait().unwrap().code(), Some(128 + libc::SIGPIPE));
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let output = run("-n 1", "echo lost").stdout(fs::File::create("/dev/full").unwrap()).output().unwrap();
    let (status, stderr) = status_and_stderr(&output);
    assert!(status == Some(1) && stderr.contains("No space left"), "{output:?}");
}

#[test]
fn bad_command_line_gets_an_error_that_names_the_fault() {
    let cases: [(&[&str], _, _); 4] = [
        (&["-n", "2", "no-such-program"], 127, "no-such-program"),
        (&["-n", "0", "true"], 2, "--ranks"),
        (&["-n", "2"], 2, "PROGRAM"),
        (&["-n", "100", "true"], 126, "ulimit -n"),
    ];
    for (arguments, code, named) in cases {
        let limited = Process::default().limit(Resource::Nofile, 32);
        let output = limited.command(TAGWIRE).arg("run").args(arguments).output().unwrap();
        let (status, stderr) = status_and_stderr(&output);
        assert!(status == Some(code) && stderr.contains(named), "{output:?}");
    }
}

#[test]
fn respawn_restarts_failed_ranks_until_the_count_is_spent() {
    let folder = tempfile::tempdir().unwrap();
    // Rank 1 succeeds at its third start.
    let script = "[ $TAGWIRE_RANK = 0 ] && exit; echo x >> starts; wc -l < starts; [ $(wc -l < starts) = 3 ] || exit 7";
    let output = run("-n 2 --respawn 2", script).current_dir(&folder).output().unwrap();
    let restart = |count| format!("tagwire: rank 1 exited with status 7; restarting it ({count} of 2)\n");
    assert_eq!(status_and_stderr(&output), (Some(0), &*(restart(1) + &restart(2))));
    assert_eq!(sorted_lines(&output.stdout), ["1", "2", "3"]);

    let output = run("-n 2 --respawn 2", script).current_dir(&folder).output().unwrap();
    assert_eq!((output.status.code(), sorted_lines(&output.stdout)), (Some(7), vec!["4", "5", "6"]));
}

#[test]
fn tolerate_allows_so_many_failures_but_not_that_of_all_ranks() {
    let status = |options| run(options, "[ $TAGWIRE_RANK = 2 ] || exit 7").output().unwrap().status.code();
    assert_eq!(["-n 3 --tolerate 2", "-n 3 --tolerate 1", "-n 2 --tolerate 2"].map(status), [0, 7, 7].map(Some));
    assert_eq!(status("-n 3 --tolerate 2 --respawn 1"), Some(0));
}

#[test]
fn ranks_that_the_launcher_ends_are_neither_restarted_nor_tolerated() {
    let (launcher, _stdout, _) = start(run("-n 2 --respawn 5 --tolerate 5", "echo up; exec sleep 600"), 2);
    signal(&launcher, Signal::TERM);
    let output = launcher.wait_with_output().unwrap();
    let (status, errors) = status_and_stderr(&output);
    assert!(status == Some(143) && !errors.contains("restarting"), "{status:?} {errors}");
}

#[test]
fn second_signal_does_not_erase_the_status_of_a_rank_that_the_first_has_ended() {
    // Rank 1 outlives the first signal, and succeeds at the second.
    let script = "[ $TAGWIRE_RANK = 0 ] && echo $$ && exec sleep 600; trap '' TERM; trap 'exit 0' HUP; echo up; \
                  while :; do sleep 0.05; done 2>/dev/null";
    let (launcher, _stdout, lines) = start(run("-n 2 --tolerate 1", script), 2);
    signal(&launcher, Signal::TERM);
    await_state(lines.iter().find(|line| *line != "up").unwrap(), "X");
    signal(&launcher, Signal::HUP);
    assert_eq!(launcher.wait_with_output().unwrap().status.code(), Some(143));
}

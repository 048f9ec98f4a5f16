//! `tagwire bench`, `info` and `check`, as a user runs them.

use std::{fs, process::Stdio};

use serde_json::Value;

use crate::harness::*;

const TAGWIRE: &str = env!("CARGO_BIN_EXE_tagwire");

struct Ran {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

fn run(process: Process, arguments: &str) -> Ran {
    let mut command = process.prefix(["timeout", "-k5", &patience().as_secs().to_string()]).command(TAGWIRE);
    let words = arguments.split(' ').map(|word| if word == "tagwire" { TAGWIRE } else { word });
    let output = command.args(words).stdin(Stdio::null()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
}

/// The output of a run that must succeed quietly.
#[track_caller]
fn output(process: Process, arguments: &str) -> String {
    let ran = run(process, arguments);
    assert_eq!((ran.code, &*ran.stderr), (Some(0), ""), "tagwire {arguments} printed:\n{}", ran.stdout);
    ran.stdout
}

fn rows(json_lines: &str) -> Vec<Value> {
    json_lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn assert_has(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is missing from:\n{text}");
    }
}

#[test]
fn bench_prints_one_json_line_for_each_size_with_what_was_really_used() {
    let sandbox = Process::default().refuse(libc::SYS_io_uring_setup, libc::EPERM);
    let rows = rows(&output(sandbox, "bench stream -n 3 --transport tcp --sizes 8,1k --json"));
    assert_eq!(rows.len(), 2);
    for (row, size) in rows.iter().zip([8, 1024]) {
        let fields = ["workload", "ranks", "size", "transport", "io"].map(|key| row[key].clone());
        assert_eq!(fields, [Value::from("stream"), 3.into(), size.into(), "tcp".into(), "epoll".into()]);
        assert!(row["usec"].as_f64().unwrap() > 0.0 && row["p50"].as_f64().unwrap() > 0.0, "{row}");
    }
}

#[test]
fn bench_covers_each_usable_transport_in_its_table_and_plot() {
    let folder = tempfile::tempdir().unwrap();
    let plot = folder.path().join("curves.svg");
    let process = Process::default().env("TAGWIRE_TRANSPORTS", "shm,tcp");
    let table = output(process, &format!("bench --sizes 64k --plot {}", plot.display()));
    assert_has(&table, &["Linux", "pingpong, 2 ranks, over shm", "over tcp", "p99", "MB/s", "64 KiB"]);
    assert_has(&fs::read_to_string(plot).unwrap(), &["<svg", "shm", "tcp", "µs one way", "MB/s", "64 KiB"]);
}

#[test]
fn bench_joins_the_job_of_a_launcher() {
    let rows = rows(&output(Process::default(), "run -n 3 tagwire bench match --sizes 10 --json"));
    assert_eq!(rows.len(), 1);
    assert_eq!((&rows[0]["ranks"], &rows[0]["transport"]), (&3.into(), &"shm".into()));

    let ran = run(Process::default(), "run -n 3 tagwire bench -n 2");
    assert_eq!(ran.code, Some(1));
    assert_has(&ran.stderr, &["-n 2", "3 ranks"]);
}

#[test]
fn bench_runs_and_verifies_each_collective() {
    for (workload, size) in [("barrier", 0), ("broadcast", 100), ("allreduce", 100), ("allgather", 7), ("alltoall", 7)]
    {
        let rows =
            rows(&output(Process::default(), &format!("bench {workload} --transport shm --sizes {size} --json")));
        assert_eq!((rows.len(), &rows[0]["workload"], &rows[0]["size"]), (1, &workload.into(), &size.into()));
    }
}

#[test]
fn bench_runs_and_verifies_windows_and_halos() {
    for workload in ["put", "get", "fetch_add", "exchange", "halo"] {
        let rows = rows(&output(Process::default(), &format!("bench {workload} --transport tcp --sizes 8 --json")));
        assert_eq!((rows.len(), &rows[0]["workload"]), (1, &workload.into()));
    }
}

#[test]
fn check_names_the_transport_of_each_pair() {
    let report = output(Process::default(), "check -n 3 --transport tcp");
    assert_has(&report, &["rank 0: tcp to ranks 1-2\n", "rank 1: tcp to rank 2\n", "ok  shuffle", "all is right"]);
}

#[test]
fn check_fails_if_a_pair_cannot_exchange_its_messages() {
    let ran = run(Process::default().env("TAGWIRE_MAX_MESSAGE_SIZE", "100k"), "check");
    assert_eq!((ran.code, &*ran.stdout), (Some(1), ""));
    assert_has(&ran.stderr, &["TAGWIRE_MAX_MESSAGE_SIZE"]);
}

#[test]
fn bad_flag_is_named_before_anything_runs() {
    for (arguments, words) in [
        ("bnech", &["bnech", "bench"][..]),
        ("bench pinpong", &["pinpong", "pingpong"]),
        ("bench -n 1", &["--ranks", "2 or more"]),
        ("bench -n many", &["--ranks", "many"]),
        ("bench --transport udp", &["udp", "shm"]),
        ("bench --sizes 8,,16", &["--sizes"]),
        ("bench --sizes 8,lots", &["--sizes", "lots"]),
        ("bench --sizes 99999G", &["--sizes", "1 GiB"]),
        ("bench match --sizes 0", &["--sizes", "receives"]),
        ("bench --plot curves.png", &["--plot", ".svg"]),
        ("bench --plot /no/such/folder/curves.svg", &["--plot", "/no/such/folder"]),
        ("bench allreduce --sizes 6", &["--sizes", "multiples of 4"]),
        ("bench barrier --sizes 8", &["--sizes", "barrier"]),
        ("bench fetch_add --sizes 4", &["--sizes", "but 8"]),
        ("run -n 2 --timeout soon true", &["--timeout", "soon"]),
        ("run -n 2 --timeout 0 true", &["--timeout", "1 ms"]),
        ("run -n 2 --respawn many true", &["--respawn", "many"]),
        ("check -n 0", &["--ranks", "2 or more"]),
        ("check --transport shm,tcp", &["--transport", "shm,tcp"]),
        ("info --yaml", &["--yaml"]),
    ] {
        let ran = run(Process::default(), arguments);
        assert!(matches!(ran.code, Some(1 | 2)) && ran.stdout.is_empty(), "tagwire {arguments}: {:?}", ran.code);
        assert_has(&ran.stderr, words);
    }
}

#[test]
fn bad_setting_or_unusable_transport_is_named_once() {
    let bad_setting = Process::default().env("TAGWIRE_EAGER_LIMIT", "large");
    let sandbox = Process::default().refuse(libc::SYS_memfd_create, libc::EPERM);
    for (process, arguments, word) in [
        (bad_setting.clone(), "info", "TAGWIRE_EAGER_LIMIT"),
        (bad_setting, "bench", "TAGWIRE_EAGER_LIMIT"),
        (sandbox, "bench --transport shm", "memfd_create"),
    ] {
        let ran = run(process, arguments);
        assert_eq!((ran.code, ran.stderr.lines().count()), (Some(1), 1), "{}", ran.stderr);
        assert_has(&ran.stderr, &[word]);
    }
}

#[test]
fn info_says_what_is_refused_and_why() {
    let sandbox = Process::default().refuse(libc::SYS_memfd_create, libc::EPERM);
    let sandbox = sandbox.refuse(libc::SYS_io_uring_setup, libc::ENOSYS);
    assert_has(&output(sandbox.clone(), "info"), &["memfd_create", "not permitted", "io_uring", "not implemented"]);

    let info: Value = serde_json::from_str(&output(sandbox, "info --json")).unwrap();
    let usable = |list: &str, name: &str| {
        let entry = info[list].as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap();
        assert_eq!(entry["usable"].as_bool(), Some(entry["reason"].is_null()));
        entry["usable"] == true
    };
    assert!(usable("transports", "tcp") && !usable("transports", "shm"));
    assert!(usable("io_drivers", "epoll") && !usable("io_drivers", "uring"));
}

#[test]
fn info_names_the_call_that_rules_out_each_direct_copy() {
    for (call, name, expected) in [
        (libc::SYS_process_vm_readv, "process_vm_readv", &["direct", "halves"][..]),
        (libc::SYS_process_vm_writev, "process_vm_writev", &["halves"]),
    ] {
        let sandbox = Process::default().refuse(call, libc::EPERM);
        assert_has(&output(sandbox.clone(), "info"), &["Copies", name]);
        let info: Value = serde_json::from_str(&output(sandbox, "info --json")).unwrap();
        let is_ruled_out = |copy: &&Value| copy["reason"].as_str().is_some_and(|reason| reason.contains(name));
        let ruled_out = info["copies"].as_array().unwrap().iter().filter(is_ruled_out).map(|copy| &copy["name"]);
        assert_eq!(Vec::from_iter(ruled_out), Vec::from_iter(expected.iter().copied()));
    }
}

#[test]
fn info_shows_the_settings_in_force_but_never_the_secret() {
    let process = Process::default().env("TAGWIRE_RECEIVE_BUDGET", " 8M ").env("TAGWIRE_SECRET", "swordfish");
    for arguments in ["info", "info --json"] {
        let ran = run(process.clone().env("TAGWIRE_TRANSPORT", "tcp"), arguments);
        assert_eq!(ran.code, Some(0));
        assert_has(&ran.stdout, &["TAGWIRE_RECEIVE_BUDGET", "8 MiB", "TAGWIRE_PEER_TIMEOUT", "30 s"]);
        assert_has(&ran.stderr, &["TAGWIRE_TRANSPORT is not a setting", "TAGWIRE_TRANSPORTS"]);
        assert!(!ran.stdout.contains("swordfish"));
    }
}

//! Asking a hung job why.

use std::{fs, time::Duration};

use futures::StreamExt;

use crate::harness::*;

#[test]
fn snapshot_names_the_group_counts_in_its_ranks_and_folds_equal_lines() {
    Job::new(3).run_world(async |me, world| {
        let reversed = world.split(0, -(me.rank as i64)).await.unwrap();
        reversed.set_name("reversed");
        let (sender, mut receiver) = reversed.shuffle();
        if me.rank == 0 {
            me.wait("seen").await;
        }
        sender.finish().await.unwrap();
        if me.rank == 1 {
            let (receives, agreement) = ([0; 3].map(|_| reversed.recv(2, 5)), reversed.agree(true));
            assert_stays_pending(&mut receiver.next()).await;
            let has = |words: &[&str]| {
                let text = world.worker().snapshot().to_string();
                text.lines().filter(|line| words.iter().all(|word| line.contains(word))).count() == 1
            };
            let found = until(|| has(&["from rank 2", "shuffle", "reversed", "finish"]));
            eventually("the snapshot says whose finish is missing", found).await;
            assert!(has(&["from rank 2", "tag 5", "reversed", "(3 times)"]), "{}", world.worker().snapshot());
            assert!(has(&["an agreement", "reversed"]), "{}", world.worker().snapshot());
            me.post("seen", "");
            drop(receives);
            agreement.await.unwrap();
        } else {
            reversed.agree(true).await.unwrap();
        }
        assert!(receiver.next().await.is_none());
        reversed.close().await.unwrap();
    });
}

#[test]
fn stall_is_reported_once_whether_the_worker_spins_or_sleeps() {
    for spin in ["auto", "always"] {
        let reports = |p: Process| p.env("TAGWIRE_STALL_REPORT", "40ms").env("TAGWIRE_SPIN", spin).may_print();
        Job::new(2).rank(0, reports).run_world(async |me, world| {
            if me.rank == 0 {
                return drop(world.recv(1, 77).await.unwrap());
            }
            let output = || fs::read_to_string(me.folder.join("output-0")).unwrap();
            eventually("the stall is reported", until(|| output().contains("tag 77"))).await;
            assert!(output().contains("rank 0 has waited 40ms") && output().contains("receive from rank 1"));
            tokio::time::sleep(Duration::from_millis(200)).await;
            assert_eq!(output().matches("tag 77").count(), 1, "{}", output());
            world.send(0, 77, "").await.unwrap();
        });
    }
}

#[test]
fn rank_that_only_computes_reports_no_stall() {
    Job::new(1).env("TAGWIRE_STALL_REPORT", "20ms").run_world(async |_, world| {
        let _posted = world.recv(0, 0);
        std::thread::sleep(Duration::from_millis(200));
        assert_eq!(world.worker().snapshot().waiting.len(), 1);
    });
}

#[test]
fn timeout_has_every_rank_say_what_it_waits_for() {
    let Some(ring) = example("ring") else { return };
    let run = |script: &str| {
        let mut launcher = Process::default().command(env!("CARGO_BIN_EXE_tagwire"));
        let output =
            launcher.args(["run", "-n", "2", "--timeout", "3s", "sh", "-c", script]).arg(&ring).output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap())
    };
    let (status, errors) = run("[ $TAGWIRE_RANK = 1 ] && exec sleep 600; exec $0");
    let lines = ["after 3s (--timeout)", "rank 0: waits for the other ranks to join", "rank 1: no answer"];
    assert!(
        status == Some(124) && errors.lines().count() == 3 && lines.iter().all(|it| errors.contains(it)),
        "{errors}"
    );

    // Of two different programs, one waits at its first collective, and the ring for its token.
    let kmeans = example("kmeans").unwrap();
    let (status, errors) = run(&format!("[ $TAGWIRE_RANK = 0 ] && exec {}; exec $0", kmeans.display()));
    let lines = ["rank 0: receive from rank 1, all_gather", "rank 1: receive from rank 0, tag 1"];
    assert!(status == Some(124) && lines.iter().all(|it| errors.contains(it)), "{errors}");
}

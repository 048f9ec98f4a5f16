//! Without a library, a device or locked memory, a program runs on what there is, and can learn why.

use std::{fs, path::Path, process::Command};

use rustix::process::Resource;
use tagwire::{ErrorKind, Transport};

use super::{exchange, info};
use crate::harness::*;

/// Two ranks, of which the second is changed by `hinder`, quietly use TCP; and demanding verbs fails with `words`.
fn assert_falls_back(hinder: impl Fn(Process) -> Process, words: &[&str]) {
    let job = Job::new(2).env("TAGWIRE_TRANSPORTS", "^shm").rank(1, &hinder);
    job.run_world(async |me, world| exchange(world, 1 - me.rank, Transport::Tcp).await);
    Job::new(1).env("TAGWIRE_TRANSPORTS", "verbs").each(&hinder).run(async |_| {
        assert_fails(tagwire::init().await, ErrorKind::Unavailable, words);
    });
}

/// The loader would refuse to start a program that linked any of these.
#[test]
fn missing_empty_or_incomplete_library_only_makes_verbs_unavailable() {
    if !have_program("cc", "gcc") {
        return;
    }
    let folder = in_parent(|| tempfile::tempdir().unwrap());
    let path = folder.as_ref().map_or(Path::new(""), |folder| folder.path());
    let library = path.join("libibverbs.so.1");
    let hinder = |process: Process| process.env("LD_LIBRARY_PATH", path);

    in_parent(|| fs::write(&library, "").unwrap());
    assert_falls_back(hinder, &["libibverbs.so.1", "install rdma-core"]);

    in_parent(|| {
        fs::write(path.join("partial.c"), "void ibv_get_device_list(void) {}").unwrap();
        let mut compile = Command::new("cc");
        compile.args(["-shared", "-nostdlib", "-o"]).args([&library, &path.join("partial.c")]);
        assert!(compile.status().unwrap().success());
        assert!(info(hinder(Process::default()), &[]).contains("ibv_free_device_list"));
    });
    assert_falls_back(hinder, &["libibverbs.so.1", "ibv_free_device_list"]);
}

/// Runs the process in a mount namespace of its own, in which `script` has run.
fn after(script: &str) -> impl Fn(Process) -> Process {
    move |process| process.prefix(["unshare", "-m", "sh", "-c", &format!("{script} && exec \"$@\""), "sh"])
}

#[test]
fn program_starts_on_a_machine_without_the_library_or_without_a_device() {
    let have_device = in_parent(|| Variant::VERBS.is_available()).unwrap_or(true);
    if !(have_device && have_root() && have_program("unshare", "util-linux")) {
        return;
    }
    // An overlay hides the files that its upper layer marks with a device numbered 0.
    let no_library = "lib=$(dirname $(ldconfig -p | sed -n 's/.*libibverbs.so.1 .*=> //p' | head -1)) && \
        mount -t tmpfs none /mnt && mknod /mnt/libibverbs.so.1 c 0 0 && mount -t overlay -o lowerdir=/mnt:$lib none $lib";
    assert_falls_back(after(no_library), &["libibverbs.so.1", "No such file"]);
    assert_falls_back(after("mount -t tmpfs none /dev/infiniband"), &["no RDMA device"]);
}

#[test]
fn unknown_device_or_port_is_named_with_those_there_are() {
    if !super::have_disposable_device() {
        return;
    }
    assert_falls_back(|p| p.env("TAGWIRE_DEVICES", "mlx4_0:2"), &["\"mlx4_0\"", "found rxe0", "TAGWIRE_DEVICES"]);
    assert_falls_back(|p| p.env("TAGWIRE_DEVICES", "rxe0:2"), &["rxe0:2", "no such port", "TAGWIRE_DEVICES"]);
    let job = Job::new(2).variant(Variant::VERBS).env("TAGWIRE_DEVICES", "mlx4_0,RXE0:1");
    job.run_world(async |me, world| exchange(world, 1 - me.rank, Transport::Verbs).await);
}

#[test]
fn info_lists_each_port() {
    if !super::have_disposable_device() {
        return;
    }
    let text = info(Process::default(), &[]);
    let line = text.lines().find(|line| line.contains("rxe0:1")).expect(&text);
    for word in ["active", "Ethernet", "Gb/s", "MTU 4096", "192.0.2.1", "RoCE v2", "chosen"] {
        assert!(line.contains(word), "{word:?} is missing from: {line}");
    }
    let json: serde_json::Value = serde_json::from_str(&info(Process::default(), &["--json"])).unwrap();
    assert_eq!(json["rdma_ports"][0]["device"], "rxe0");
}

#[test]
fn with_64_kib_of_locked_memory_one_peer_gets_verbs_and_further_ones_tcp() {
    if !super::have_disposable_device() {
        return;
    }
    let limited = |kib: u64| move |p: Process| p.unprivileged().limit(Resource::Memlock, kib << 10);
    Job::new(2).env("TAGWIRE_TRANSPORTS", "^shm").each(limited(64)).run(async |me| {
        let (worker, mut peers) = (tagwire::Worker::new().unwrap(), Vec::new());
        for transport in [Transport::Verbs, Transport::Tcp] {
            let peer = me.connect_pair(&worker).await;
            assert_eq!(peer.transport(), transport);
            let (sent, received) = tokio::join!(peer.send(0, pattern(me.rank, MIB)), peer.recv(0));
            sent.unwrap();
            assert_pattern(&received.unwrap(), 1 - me.rank, MIB);
            peers.push(peer);
        }
        for peer in peers {
            peer.close().await.unwrap();
        }
    });
    // Only the receiver cannot register its buffer.
    let job = Job::new(2).variant(Variant::VERBS).rank(1, limited(64));
    job.run_world(async |me, world| exchange(world, 1 - me.rank, Transport::Verbs).await);
    // At this limit libibverbs would print a warning.
    assert_falls_back(limited(32), &["ulimit -l"]);
}

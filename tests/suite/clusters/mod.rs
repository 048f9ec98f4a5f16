//! How jobs start: by hand, under real launchers, across hosts and among strangers.

mod by_hand;
mod causes;
pub mod hosts;
mod launchers;
mod listeners;
mod nesting;
mod networks;
mod ports;
mod scale;
mod strangers;

use std::{collections::HashSet, fs, net::IpAddr, process::Command};

use tagwire::{Group, Source};

const TAGWIRE: &str = env!("CARGO_BIN_EXE_tagwire");

/// Sends to every other rank at once, so that dials cross, and checks what comes back.
async fn greet_all(world: &Group) {
    let others = || (0..world.size()).filter(|&rank| rank != world.rank());
    let sends: Vec<_> = others().map(|rank| world.send(rank, 1, vec![world.rank() as u64])).collect();
    let mut heard = HashSet::new();
    for _ in others() {
        let message = world.recv_into(Source::Any, 1, Vec::<u64>::new()).await.unwrap();
        assert_eq!(*message, [message.source() as u64]);
        heard.insert(message.source());
    }
    assert_eq!(heard, others().collect());
    futures::future::try_join_all(sends).await.unwrap();
}

/// Joins, talks to everybody and leaves.
async fn live_a_whole_job() {
    let world = tagwire::init().await.unwrap();
    greet_all(&world).await;
    world.close().await.unwrap();
}

/// Runs a command that must succeed with nothing on stderr, and returns its stdout.
#[track_caller]
fn quietly(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    assert!(output.status.success() && stderr.is_empty(), "{command:?}: {}\n{stdout}{stderr}", output.status);
    stdout
}

/// What each of this process's descriptors refers to.
fn own_descriptors() -> Vec<String> {
    let links = fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| fs::read_link(entry.unwrap().path()).ok());
    links.map(|link| link.display().to_string()).collect()
}

/// How many different sockets this process holds.
fn open_sockets() -> usize {
    own_descriptors().iter().filter(|link| link.starts_with("socket")).collect::<HashSet<_>>().len()
}

/// The TCP addresses on which this process listens.
fn own_listeners() -> Vec<(IpAddr, u16)> {
    let own = own_descriptors();
    let tables = ["tcp", "tcp6"].map(|table| fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default());
    let rows = tables.iter().flat_map(|table| table.lines()).map(|line| line.split_whitespace().collect::<Vec<_>>());
    let listening = rows.filter(|row| row[3] == "0A" && own.contains(&format!("socket:[{}]", row[9])));
    let address = |row: Vec<&str>| {
        let (ip, port) = row[1].split_once(':').unwrap();
        let word = |start| u32::from_str_radix(&ip[start..start + 8], 16).unwrap().to_ne_bytes();
        let bytes: Vec<_> = (0..ip.len()).step_by(8).flat_map(word).collect();
        let ip =
            <[u8; 4]>::try_from(&*bytes).map_or_else(|_| <[u8; 16]>::try_from(&*bytes).unwrap().into(), IpAddr::from);
        (ip, u16::from_str_radix(port, 16).unwrap())
    };
    listening.map(address).collect()
}

//! What is particular to RDMA. The other topics run over it as their `verbs` variants.
//!
//! `scripts/test-rdma` runs all of them on an emulated device. It sets `TEST_DISPOSABLE_DEVICE=1`, which says that
//! `rxe0` is the tests' alone: they may read its counters and remove it.

mod absence;
mod costs;
mod devices;
mod fabrics;
mod faults;
mod ports;
mod traffic;
mod yama;

use std::{
    env,
    process::{Child, Command},
};

use tagwire::{Group, Transport};

use crate::harness::*;

fn have_disposable_device() -> bool {
    let found = env::var_os("TEST_DISPOSABLE_DEVICE").is_some_and(|value| value == "1");
    if !found {
        left_out("the device of scripts/test-rdma");
    }
    found
}

fn start(command: &str) -> Child {
    let mut words = command.split(' ');
    Command::new(words.next().unwrap()).args(words).spawn().unwrap()
}

fn run(command: &str) {
    assert!(start(command).wait().unwrap().success(), "{command}");
}

/// Trades a short and a long message with `other`.
async fn exchange(world: &Group, other: usize, transport: Transport) {
    for len in [8, MIB] {
        let (sent, received) = tokio::join!(world.send(other, 0, pattern(world.rank(), len)), world.recv(other, 0));
        sent.unwrap();
        assert_pattern(&received.unwrap(), other, len);
    }
    assert_eq!(world.transport(other), Some(transport));
}

/// What `tagwire info` prints, which must be all that it says.
fn info(process: Process, arguments: &[&str]) -> String {
    let output = process.command(env!("CARGO_BIN_EXE_tagwire")).arg("info").args(arguments).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

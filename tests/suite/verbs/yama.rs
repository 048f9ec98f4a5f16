//! Direct copies under Yama. That has nothing to do with RDMA, but the guest is the one machine whose kernel the tests
//! may set.

use std::{env, fs};

use super::have_disposable_device;
use crate::harness::*;
use crate::one_host::direct_copies::exchange;

const SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";
/// The capability would lift Yama's limits.
const WITHOUT_PTRACE: [&str; 3] = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"];

/// While it lives, a process may read only the memory of its descendants, and of those that allow it.
struct Restriction(String);

impl Restriction {
    fn begin() -> Restriction {
        let before = fs::read_to_string(SCOPE).unwrap();
        fs::write(SCOPE, "1").unwrap();
        Restriction(before)
    }
}

impl Drop for Restriction {
    fn drop(&mut self) {
        fs::write(SCOPE, &self.0).unwrap();
    }
}

#[test]
fn ranks_that_are_started_by_hand_fall_back_to_the_ring() {
    if have_disposable_device() {
        let _restriction = in_parent(Restriction::begin);
        let job = Job::new(2).variant(Variant::SHM).each(|process| process.prefix(WITHOUT_PTRACE));
        job.run_world(async |_, world| assert_eq!(exchange(world).await, 0));
    }
}

#[test]
fn ranks_of_tagwire_run_copy_directly() {
    if env::var_os("TEST_LAUNCHED").is_some() {
        let world = tagwire::block_on(tagwire::init()).unwrap();
        assert!(tagwire::block_on(exchange(&world)) > 0);
        tagwire::block_on(world.close()).unwrap();
    } else if have_disposable_device() {
        let _restriction = Restriction::begin();
        let process = Process::default().variant(Variant::SHM).prefix(WITHOUT_PTRACE).env("TEST_LAUNCHED", "1");
        let mut launcher = process.command(env!("CARGO_BIN_EXE_tagwire"));
        launcher.args(["run", "-n", "2", "--timeout", &format!("{}s", patience().as_secs()), "--"]);
        launcher.arg(env::current_exe().unwrap()).args(["--exact", std::thread::current().name().unwrap()]);
        let output = launcher.output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stdout).matches("1 passed").count(), 2, "{output:?}");
    }
}

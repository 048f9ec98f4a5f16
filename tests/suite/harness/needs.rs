//! Lets a test say that this machine cannot run it.

use std::{env, fs, io::Write, os::unix::fs::PermissionsExt, process::Command, thread};

use super::in_parent;

/// Says that the calling test is left out, or fails it under `TEST_REQUIRE_ALL=1`. The caller then returns.
pub fn left_out(needs: &str) {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    let required = env::var_os("TEST_REQUIRE_ALL").is_some_and(|value| value == "1");
    assert!(!required, "{test} needs {needs}, and TEST_REQUIRE_ALL=1 forbids leaving it out");
    // libtest captures `eprintln!`, but not the handle.
    in_parent(|| std::io::stderr().write_all(format!("LEFT OUT: {test} needs {needs}\n").as_bytes()).unwrap());
}

/// Whether this is root; if not, the test is reported as left out.
#[must_use]
pub fn have_root() -> bool {
    let found = rustix::process::geteuid().is_root();
    if !found {
        left_out("root");
    }
    found
}

/// Whether this much memory is free; if not, the test is reported as left out.
#[must_use]
pub fn have_memory(bytes: u64) -> bool {
    let text = |path| fs::read_to_string(path).unwrap_or_default();
    let free_kib = text("/proc/meminfo")
        .lines()
        .find_map(|line| line.strip_prefix("MemAvailable:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok());
    let container_limit = text("/sys/fs/cgroup/memory.max").trim().parse().unwrap_or(u64::MAX);
    let found = container_limit.min(free_kib.unwrap_or(0) << 10) >= bytes;
    if !found {
        left_out(&format!("{} MiB of free memory", bytes >> 20));
    }
    found
}

/// Whether `program` is on the path; if not, the test is reported as left out.
#[must_use]
pub fn have_program(program: &str, package: &str) -> bool {
    let found = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|folder| folder.join(program).metadata().is_ok_and(|file| file.permissions().mode() & 0o111 != 0));
    if !found {
        left_out(&format!("`{program}`, from the package {package}"));
    }
    found
}

/// Whether the dynamic linker's cache lists `library`; if not, the test is reported as left out.
#[must_use]
pub fn have_library(library: &str, package: &str) -> bool {
    let listed = Command::new("/sbin/ldconfig").arg("-p").output().map(|output| output.stdout).unwrap_or_default();
    let found = String::from_utf8_lossy(&listed).lines().any(|line| line.split_whitespace().next() == Some(library));
    if !found {
        left_out(&format!("{library}, from the package {package}"));
    }
    found
}

/// The path of one of the package's examples, if they are built.
pub fn example(name: &str) -> Option<std::path::PathBuf> {
    let program = std::env::current_exe().unwrap().parent().unwrap().with_file_name("examples").join(name);
    if !program.exists() {
        left_out("the examples, which `cargo build --examples` builds");
        return None;
    }
    Some(program)
}

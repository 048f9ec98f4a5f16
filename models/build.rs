//! Copies the library's source files with loom's primitives in place of the system's, so that the models run the real
//! code and the library needs no hooks for them. An edit that finds nothing to change fails the build.

use std::path::Path;
use std::{env, fs};

/// What is replaced, and by what.
type Edit = (&'static str, &'static str);

const RING: &[Edit] = &[
    ("use std::sync::atomic::{AtomicU64, fence};", "use crate::memory::{AtomicU64, CheckedCopy, fence};"),
    ("super::copy::", "crate::memory::"),
    (".copy_from_nonoverlapping(", ".checked_copy("),
    ("to.cast::<[u8; 32]>().write(*head)", "to.checked_copy(head.as_ptr(), 32)"),
];
/// A ring of four lines, so that a few records fill it and wrap.
const RING_SIZES: &[(&str, usize)] = &[
    ("RING_BYTES", 256),
    ("CONTROL_BYTES", 1024),
    ("PIECE_BYTES", 100),
    ("GATHER_BYTES", 100),
    ("HAND_BACK_BYTES", 128),
    ("SHORT_LAP_BYTES", 1 << 20),
];
const TOKIO: &[Edit] = &[("tokio::", "crate::tokio::")];

fn read(path: &str, edits: &[Edit]) -> String {
    let path = format!("../src/{path}");
    println!("cargo::rerun-if-changed={path}");
    let source = fs::read_to_string(&path).unwrap();
    let code = source.split("#[cfg(test)]\nmod tests").next().unwrap();
    let code = code.lines().filter(|line| !line.starts_with("//!")).collect::<Vec<_>>().join("\n");
    edits.iter().fold(code, |code, (old, new)| {
        assert!(code.contains(old), "{path} no longer has {old:?}; bring build.rs up to date");
        code.replace(old, new)
    })
}

fn resize(code: String, &(name, value): &(&str, usize)) -> String {
    let start = code.find(&format!("const {name}:")).unwrap_or_else(|| panic!("the ring no longer has {name}"));
    let (equals, end) = (start + code[start..].find('=').unwrap(), start + code[start..].find(';').unwrap());
    format!("{}= {value}{}", &code[..equals], &code[end..])
}

fn main() {
    let write = |name: &str, code: &str| fs::write(Path::new(&env::var("OUT_DIR").unwrap()).join(name), code).unwrap();
    write("ring.rs", &RING_SIZES.iter().fold(read("shm/ring.rs", RING), resize));
    for name in ["attention.rs", "task.rs", "wait.rs"] {
        write(name, &read(&format!("reactor/{name}"), TOKIO));
    }
    // The model starts the thread itself.
    let thread = read("reactor/thread.rs", &[("fn run(", "pub fn run("), ("use std::io;", "")]);
    let loops = &thread[thread.find("pub fn run(").unwrap()..thread.find("/// Starts a thread").unwrap()];
    write("thread.rs", loops);
}

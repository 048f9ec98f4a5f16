//! Sets `cfg(loom)` for this crate alone, and so for the library's files that it includes.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(loom)");
    println!("cargo::rustc-cfg=loom");
}

//! Writes `mpi.h`, the constants and the exported C functions, so that they cannot disagree.
//!
//! The constants are listed in `abi/constants.txt`. The functions are the `pub fn`s of `src/chapters`, and the lines of
//! `abi/unsupported.txt`.

mod constants;
mod functions;
mod parameters;

use std::path::PathBuf;
use std::{env, fs};

/// The same things, said in both languages.
#[derive(Default)]
struct Sources {
    c: String,
    rust: String,
}

/// The lines of a table, without its comments.
fn table(path: &str) -> Vec<String> {
    let text = fs::read_to_string(path).unwrap_or_else(|cause| panic!("cannot read {path}: {cause}"));
    text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from).collect()
}

fn main() -> std::io::Result<()> {
    for input in ["abi", "src/chapters", "src/edge/kernels.c"] {
        println!("cargo::rerun-if-changed={input}");
    }
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmpi.so.12");
    // The worker's threads may outlive `MPI_Finalize`, so their code must outlive `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    cc::Build::new().file("src/edge/kernels.c").compile("kernels");

    let constants = constants::write(&table("abi/constants.txt"));
    let mut functions = Sources::default();
    let mut chapters =
        fs::read_dir("src/chapters")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    chapters.sort();
    for path in chapters {
        let module = path.file_stem().expect("a file has a name").to_string_lossy();
        // The compiler explains a syntax error better.
        let Ok(file) = syn::parse_file(&fs::read_to_string(&path)?) else { continue };
        functions::write_chapter(&mut functions, &module, &file);
    }
    functions::write_conversions(&mut functions);
    table("abi/unsupported.txt").iter().for_each(|line| functions::write_unsupported(&mut functions, line));

    let header = fs::read_to_string("abi/mpi.h.in")?;
    let header = header.replace("@CONSTANTS@", &constants.c).replace("@FUNCTIONS@", &functions.c);
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    fs::write(out.join("mpi.h"), header)?;
    fs::write(out.join("constants.rs"), constants.rust)?;
    fs::write(out.join("exports.rs"), functions.rust)
}

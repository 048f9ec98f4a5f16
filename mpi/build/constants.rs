//! The constants, as C macros and as Rust items without the prefix `MPI_`.

use crate::Sources;

pub fn write(table: &[String]) -> Sources {
    let (mut out, mut c_type) = (Sources::default(), "int");
    for word in table.iter().flat_map(|line| line.split_whitespace()) {
        let Some((name, value)) = word.split_once('=') else {
            c_type = word.trim_matches(['[', ']']);
            continue;
        };
        // A cast would keep a plain number out of `#if`.
        let cast = if c_type == "int" { String::new() } else { format!("({c_type})") };
        out.c += &format!("#define {name} ({cast}{value})\n");
        let suffix = if value.starts_with("0x") { "_u32.cast_signed()" } else { "" };
        let name = name.replace("MPI_2", "_2");
        out.rust += &format!("pub const {}: i32 = {value}{suffix};\n", name.strip_prefix("MPI_").unwrap_or(&name));
    }
    for kind in ["COMM", "TYPE", "WIN"] {
        for callback in ["NULL_COPY_FN", "NULL_DELETE_FN", "DUP_FN"] {
            out.c += &format!("#define MPI_{kind}_{callback} MPI_{callback}\n");
        }
    }
    out
}

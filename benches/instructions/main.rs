//! How many instructions the everyday operations take, as counted by callgrind.
//!
//!     cargo bench --bench instructions -- [ROW...] [--record | --profile]
//!
//! Prints each count beside the one in `recorded.txt`, and fails if one has grown by a tenth. `--record` rewrites that
//! file. `--profile` keeps callgrind's output for each chosen row, for `callgrind_annotate` or KCachegrind.

mod callgrind;
mod rows;

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::{env, fs};

use rows::{ROWS, Row};

const RECORD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/instructions/recorded.txt");
/// A count that has grown by this share of the recorded one fails.
const TOLERANCE: f64 = 0.1;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Compare,
    Record,
    Profile,
}

fn main() -> ExitCode {
    run().map_or_else(
        |why| {
            eprintln!("{why}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run() -> Result<(), String> {
    if let Ok(name) = env::var(callgrind::ROW_VARIABLE) {
        return rows::run(find_row(&name)?).map_err(|error| error.to_string());
    }
    let (mut mode, mut chosen) = (Mode::Compare, Vec::new());
    for argument in env::args().skip(1) {
        match argument.as_str() {
            "--bench" => {}
            "--record" => mode = Mode::Record,
            "--profile" => mode = Mode::Profile,
            name => chosen.push(find_row(name)?),
        }
    }
    if chosen.is_empty() {
        chosen.extend(&ROWS);
    }
    if cfg!(debug_assertions) {
        return Err("only an optimised build is worth counting: run `cargo bench --bench instructions`".to_owned());
    }
    match mode {
        Mode::Profile => chosen.iter().try_for_each(|row| profile(row)),
        Mode::Compare | Mode::Record => compare(&chosen, mode),
    }
}

fn find_row(name: &str) -> Result<&'static Row, String> {
    let names = || ROWS.each_ref().map(|row| row.name).join(", ");
    ROWS.iter()
        .find(|row| row.name == name)
        .ok_or_else(|| format!("{name} is none of {}, --record, --profile", names()))
}

fn profile(row: &Row) -> Result<(), String> {
    let path = callgrind::profile(row)?;
    let operations = callgrind::SAMPLES * row.operations;
    println!("{}: for {operations} operations, see `callgrind_annotate {}`", row.name, path.display());
    Ok(())
}

fn compare(chosen: &[&Row], mode: Mode) -> Result<(), String> {
    let (mut record, mut failed) = (read_record()?, Vec::new());
    println!("{:<14}{:>13}{:>10}{:>9}   what is counted", "row", "instructions", "recorded", "change");
    for row in chosen {
        let count = callgrind::count(row)?;
        let recorded = record.insert(row.name.to_owned(), count);
        let growth = recorded.map(|recorded| count as f64 / recorded as f64 - 1.0);
        let recorded = recorded.map_or("none".to_owned(), |recorded| recorded.to_string());
        let change = growth.map_or(String::new(), |growth| format!("{:+.1}%", 100.0 * growth));
        println!("{:<14}{count:>13}{recorded:>10}{change:>9}   {}", row.name, row.counts);
        if growth.is_none_or(|growth| growth >= TOLERANCE) {
            failed.push(row.name);
        }
    }
    if mode == Mode::Record {
        let lines: String = record.iter().map(|(name, count)| format!("{name} {count}\n")).collect();
        return fs::write(RECORD, lines).map_err(|error| format!("cannot write {RECORD}: {error}"));
    }
    match failed.join(", ").as_str() {
        "" => Ok(()),
        names => Err(format!("grown by a tenth, or not recorded: {names}. --profile shows why; --record accepts it")),
    }
}

fn read_record() -> Result<BTreeMap<String, u64>, String> {
    let text = fs::read_to_string(RECORD).map_err(|error| format!("cannot read {RECORD}: {error}"))?;
    let parse =
        |line: &str| line.split_once(' ').and_then(|(name, count)| Some((name.to_owned(), count.parse().ok()?)));
    text.lines().map(|line| parse(line).ok_or_else(|| format!("{RECORD}: {line:?} is not a row and a count"))).collect()
}

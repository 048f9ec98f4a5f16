//! tagwire's services beside tokio-rustls, tonic and iceoryx2.
//!
//!     cargo run --release --manifest-path benches/rivals/Cargo.toml -- [tls] [calls] [frames]
//!
//! Prints each figure beside its goal, and fails if one is missed. The stacks take turns, and a ratio is the median of
//! the turns' ratios. Servers and subscribers are child processes. Every process has one thread of tokio.

mod calls;
mod child;
mod frames;
mod tls;

use std::process::ExitCode;

const TURNS: usize = 7;

/// A name, and what measures it and says whether all goals were met.
type Part = (&'static str, fn() -> bool);

const PARTS: [Part; 3] = [("tls", tls::compare), ("calls", calls::compare), ("frames", frames::compare)];

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let words: Vec<_> = arguments.iter().map(String::as_str).collect();
    match words[..] {
        [child::FLAG, "tls", stack, load] => child::run(|| tls::serve(stack, load)),
        [child::FLAG, "calls", stack] => child::run(|| calls::serve(stack)),
        [child::FLAG, "frames", stack, place] => child::run(|| frames::subscribe(stack, place)),
        _ => {}
    }
    if let Some(unknown) = words.iter().find(|&&word| PARTS.iter().all(|part| part.0 != word)) {
        eprintln!("{unknown} is none of {}", PARTS.map(|part| part.0).join(", "));
        return ExitCode::FAILURE;
    }
    let chosen = PARTS.iter().filter(|part| words.is_empty() || words.contains(&part.0));
    if chosen.filter(|part| !part.1()).count() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

fn median(values: &mut [f64]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Measures the rival and tagwire in turns, prints a row, and says whether tagwire's figure over the rival's is in `goal`.
fn row(title: &str, goal: std::ops::RangeInclusive<f64>, rival: impl Fn() -> f64, ours: impl Fn() -> f64) -> bool {
    let (mut theirs, mut own): (Vec<_>, Vec<_>) = (0..TURNS).map(|_| (rival(), ours())).unzip();
    let mut ratios: Vec<_> = own.iter().zip(&theirs).map(|(own, theirs)| own / theirs).collect();
    let [theirs, own, ratio] = [&mut theirs, &mut own, &mut ratios].map(|values| median(values));
    let bound =
        if goal.end().is_finite() { format!("at most {}", goal.end()) } else { format!("{} or more", goal.start()) };
    let (range, verdict) =
        (format!("{:.2} to {:.2}", ratios[0], ratios[TURNS - 1]), if goal.contains(&ratio) { "" } else { "   MISSED" });
    println!("{title:44}{theirs:11.1}{own:11.1}{ratio:7.2}  {range:16}goal: {bound}{verdict}");
    goal.contains(&ratio)
}

fn heading(rival: &str) {
    println!("\n{:42}{rival:>13}{:>11}{:>7}  range", "", "tagwire", "ratio");
}

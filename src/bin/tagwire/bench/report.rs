//! Shows the rows as they come: as a table or as JSON, with a progress bar where stderr is a terminal.

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Deserialize, Serialize};
use tagwire::Group;

use super::{Args, Workload, plot, timing::Times};
use crate::Outcome;

/// The result for one size.
#[derive(Serialize, Deserialize)]
pub struct Row {
    pub workload: Workload,
    pub ranks: usize,
    pub size: usize,
    #[serde(flatten)]
    pub times: Times,
    /// What really carried rank 0's messages, as in `shm` or `shm+tcp`.
    pub transport: String,
    pub io: String,
}

impl Row {
    pub fn new(workload: Workload, world: &Group, size: usize, times: Times) -> Row {
        let partners = 1..if workload.is_collective() { world.size() } else { 2 };
        let mut used: Vec<_> = partners.filter_map(|rank| world.transport(rank)).map(|it| it.to_string()).collect();
        used.sort();
        used.dedup();
        let io = world.worker().io_driver().to_string();
        Row { workload, ranks: world.size(), size, times, transport: used.join("+"), io }
    }

    /// The transport, with the I/O driver where that matters.
    pub fn route(&self) -> String {
        if self.transport.contains("tcp") {
            format!("{} ({})", self.transport, self.io)
        } else {
            self.transport.clone()
        }
    }

    pub fn title(&self) -> String {
        format!("{}, {} ranks", self.workload.name(), self.ranks)
    }

    pub fn size_label(&self) -> String {
        self.workload.size_label(self.size)
    }

    /// Megabytes a second where the size is in bytes, and else millions of operations a second.
    pub fn rate(&self) -> f64 {
        (if self.workload.size_is_bytes() { self.size as f64 } else { 1.0 }) / self.times.usec
    }
}

pub struct Report {
    json: bool,
    plot: Option<PathBuf>,
    progress: ProgressBar,
    rows: Vec<Row>,
}

impl Report {
    /// A report on `jobs` runs through the sizes.
    pub fn new(args: &Args, jobs: usize) -> Outcome<Report> {
        let style = ProgressStyle::with_template("{bar:40} {pos}/{len} sizes, {eta} left")?;
        let progress = ProgressBar::new((jobs * args.sizes.len()) as u64).with_style(style);
        progress.tick();
        let progress = progress.with_finish(ProgressFinish::AndClear);
        Ok(Report { json: args.json, plot: args.plot.clone(), progress, rows: Vec::new() })
    }

    pub fn add(&mut self, row: Row) -> Outcome<()> {
        let text = if self.json { serde_json::to_string(&row)? } else { self.headings_before(&row) + &cells(&row) };
        self.progress.inc(1);
        self.progress.suspend(|| writeln!(io::stdout(), "{text}"))?;
        self.rows.push(row);
        Ok(())
    }

    pub fn finish(self) -> Outcome<()> {
        self.progress.finish_and_clear();
        let Some(path) = self.plot else { return Ok(()) };
        let picture = plot::draw(&self.rows, &machine())?;
        Ok(fs::write(&path, picture).map_err(|error| format!("cannot write {}: {error}", path.display()))?)
    }

    fn headings_before(&self, row: &Row) -> String {
        let opening = match self.rows.last() {
            Some(last) if last.route() == row.route() => return String::new(),
            Some(_) => String::new(),
            None => format!("tagwire {} on {}\n", env!("CARGO_PKG_VERSION"), machine()),
        };
        let (size, rate) = (row.workload.size_heading(), row.workload.rate_heading());
        let columns = line([size, "µs", "p50", "p90", "p99", rate].map(str::to_owned));
        format!("{opening}\n{}, over {}; times are {}\n{columns}\n", row.title(), row.route(), row.workload.unit())
    }
}

fn cells(row: &Row) -> String {
    let Times { usec, p50, p90, p99 } = row.times;
    let [usec, p50, p90, p99, rate] = [Some(usec), p50, p90, p99, Some(row.rate())].map(|value| match value {
        None | Some(0.0) => "-".to_owned(),
        Some(value) => three_figures(value),
    });
    line([row.size_label(), usec, p50, p90, p99, rate])
}

fn line(cells: [String; 6]) -> String {
    cells.map(|cell| format!("{cell:>10}")).concat()
}

/// All whole digits, and enough decimals to make three significant figures.
fn three_figures(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 6.0) as usize)
}

/// The processor and kernel, and a warning if this build's times mean little.
fn machine() -> String {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let values_of = |key: &'static str| {
        let pairs = processors.lines().filter_map(|line| line.split_once(':'));
        pairs.filter(move |(name, _)| name.trim() == key).map(|(_, value)| value.trim())
    };
    let model = values_of("model name").next().unwrap_or(std::env::consts::ARCH);
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let build = if cfg!(debug_assertions) { " (a debug build: use --release)" } else { "" };
    format!("{model}, {} CPUs, Linux {}{build}", values_of("processor").count(), kernel.trim())
}

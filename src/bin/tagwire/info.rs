//! `tagwire info`: what this machine offers, and the settings in force.

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use serde_json::{Value, json};
use tagwire::internals::{self, PortReport, Status, Survey};

use crate::Outcome;

/// Show which transports are usable, why the others are not, and the settings in force
#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn main(args: Args) -> Outcome {
    let (survey, out) = (internals::survey()?, &mut io::stdout());
    if args.json {
        writeln!(out, "{:#}", to_json(&survey))?;
    } else {
        write_text(out, &survey)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn write_text(out: &mut impl Write, survey: &Survey) -> io::Result<()> {
    writeln!(out, "tagwire {}", env!("CARGO_PKG_VERSION"))?;
    write_statuses(out, "Transports, the most preferred first", &survey.transports)?;
    write_statuses(out, "I/O drivers for TCP", &survey.io_drivers)?;
    write_statuses(out, "Copies of long messages over shm", &survey.copies)?;
    if !survey.rdma_ports.is_empty() {
        writeln!(out, "\nRDMA ports")?;
        survey.rdma_ports.iter().try_for_each(|port| write_port(out, port))?;
    }
    writeln!(out, "\nSettings (* from the environment)")?;
    for setting in &survey.settings {
        writeln!(out, "{} {:26}{}", if setting.is_default { ' ' } else { '*' }, setting.variable, setting.value)?;
    }
    Ok(())
}

fn write_statuses(out: &mut impl Write, heading: &str, statuses: &[Status<impl Display>]) -> io::Result<()> {
    writeln!(out, "\n{heading}")?;
    statuses.iter().try_for_each(|Status { name, problem }| match problem {
        None => writeln!(out, "  {name:7} usable"),
        Some(problem) => writeln!(out, "  {name:7} not usable: {problem}"),
    })
}

fn write_port(out: &mut impl Write, port: &PortReport) -> io::Result<()> {
    let rate = f64::from(port.megabits_per_second) / 1000.0;
    write!(out, "  {}:{}  {}, {}, {rate} Gb/s", port.device, port.port, port.state, port.link_layer)?;
    write!(out, ", MTU {}", port.mtu_bytes)?;
    port.lid.iter().try_for_each(|lid| write!(out, ", LID {lid}"))?;
    port.gid.iter().try_for_each(|gid| write!(out, ", GID {gid}"))?;
    port.pkey.iter().try_for_each(|pkey| write!(out, ", partition key {pkey:#06x}"))?;
    write!(out, ", traffic class {}, service level {}", port.traffic_class, port.service_level)?;
    write!(out, ", NUMA node {}", port.numa_node.map_or("none".to_owned(), |node| node.to_string()))?;
    match &port.obstacle {
        Some(obstacle) => writeln!(out, "; not usable: {obstacle}"),
        None => writeln!(out, "; {}", if port.is_chosen { "chosen" } else { "usable" }),
    }
}

fn port_to_json(port: &PortReport) -> Value {
    json!({
        "device": port.device,
        "port": port.port,
        "state": port.state,
        "link_layer": port.link_layer,
        "megabits_per_second": port.megabits_per_second,
        "mtu_bytes": port.mtu_bytes,
        "lid": port.lid,
        "gid": port.gid,
        "pkey": port.pkey,
        "traffic_class": port.traffic_class,
        "service_level": port.service_level,
        "numa_node": port.numa_node,
        "usable": port.obstacle.is_none(),
        "reason": port.obstacle,
        "chosen": port.is_chosen,
    })
}

fn to_json(survey: &Survey) -> Value {
    let settings = survey
        .settings
        .iter()
        .map(|it| json!({ "name": it.variable, "value": it.value, "is_default": it.is_default, "meaning": it.help }));
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "transports": statuses_to_json(&survey.transports),
        "io_drivers": statuses_to_json(&survey.io_drivers),
        "copies": statuses_to_json(&survey.copies),
        "rdma_ports": survey.rdma_ports.iter().map(port_to_json).collect::<Value>(),
        "settings": settings.collect::<Value>(),
    })
}

fn statuses_to_json(statuses: &[Status<impl Display>]) -> Value {
    let entry = |it: &Status<_>| json!({ "name": format!("{}", it.name), "usable": it.problem.is_none(), "reason": it.problem });
    statuses.iter().map(entry).collect()
}

//! `TAGWIRE_PORTS`, behind a firewall that admits nothing else.

use tagwire::{ErrorKind, Worker};

use super::{
    greet_all,
    hosts::Hosts,
    launchers::{assert_checked, check_as, remote_shell, shell, with},
    own_listeners, quietly,
};
use crate::harness::{Process, assert_fails, have_program, in_parent};

/// Makes the first `count` hosts drop new TCP connections from outside, except to `ports`.
pub(super) fn admit_only(hosts: &Hosts, count: usize, ports: &str) {
    let rules = format!(
        "table inet firewall {{ chain input {{ type filter hook input priority 0; \
         iif != lo tcp flags & (syn | ack) == syn tcp dport != {{ {ports} }} drop; }}; }}"
    );
    let install = |host| quietly(hosts.place(host, Process::default()).command("nft").arg(&rules));
    in_parent(|| (0..count).for_each(|host| _ = install(host)));
}

fn hosts_behind_a_firewall(ports: &str) -> Option<Hosts> {
    let hosts = Hosts::new(2).filter(|_| have_program("nft", "nftables"))?;
    admit_only(&hosts, 2, ports);
    Some(hosts)
}

#[test]
fn ranks_listen_within_the_range_even_if_it_has_no_port_to_spare() {
    let Some(hosts) = hosts_behind_a_firewall("7000-7004") else { return };
    for count in [1, 2] {
        hosts.job(count, 4).run(async |_| {
            let world = Worker::builder().ports(7001..=7004).build().unwrap().join_job().await.unwrap();
            greet_all(&world).await;
            let listeners = own_listeners();
            assert!(listeners.iter().all(|(_, port)| (7001..=7004).contains(port)), "{listeners:?}");
            world.barrier().await.unwrap();
            world.close().await.unwrap();
        });
    }
}

#[test]
fn root_that_a_launcher_implies_lies_within_the_range_too() {
    let Some(hosts) = hosts_behind_a_firewall("7001-7020") else { return };
    let place = |host| with(hosts.place(host, Process::default()), "TAGWIRE_PORTS=7001-7020");
    let torchrun = "WORLD_SIZE=4 MASTER_ADDR=10.9.0.1 MASTER_PORT=29500 TAGWIRE_SECRET=s";
    let report = check_as((0..4).map(|rank| with(place(rank / 2), &format!("RANK={rank} {torchrun}"))));
    assert_checked(&report, 4, &["shm", "tcp"]);

    if have_program("mpiexec.hydra", "mpich") {
        let folder = remote_shell(&hosts, 2);
        let line = format!(
            "MPIEXEC_PORT_RANGE=7010:7015 mpiexec.hydra -localhost 10.9.0.1 -launcher rsh -launcher-exec {} \
             -hosts 10.9.0.1:2,10.9.0.2:2 -n 4 $0 check",
            folder.path().join("rsh").display()
        );
        assert_checked(&quietly(&mut shell(place(0), &line)), 4, &["shm", "tcp"]);
    }
}

#[test]
fn range_that_is_too_small_is_named_to_every_rank() {
    let Some(hosts) = Hosts::new(1) else { return };
    hosts.job(1, 3).env("TAGWIRE_PORTS", "7001-7002").run(async |_| {
        assert_fails(tagwire::init().await, ErrorKind::Config, &["TAGWIRE_PORTS=7001-7002", "all in use"]);
    });
}

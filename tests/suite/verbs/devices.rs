//! Further Soft-RoCE devices, which last as long as these values do.

use std::{fs, path::Path, time::Duration};

use super::{run, start};

/// A device goes with its interface.
fn remove(interface: &str, device: &str) {
    let _ = start(&format!("ip link delete {interface}")).wait();
    while Path::new("/sys/class/infiniband").join(device).exists() && !std::thread::panicking() {
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// One of a device's own counts.
pub fn counter(device: &str, name: &str) -> u64 {
    let folder = format!("/sys/class/infiniband/{device}/ports/1/hw_counters");
    // The kernel shows the same values again for some milliseconds.
    fs::write(format!("{folder}/lifespan"), "0").unwrap();
    fs::read_to_string(format!("{folder}/{name}")).unwrap().trim().parse().unwrap()
}

/// A second device, `rxe1`, on an interface that leads nowhere. Like `rxe0`, it reaches only itself.
pub struct SpareDevice;

impl SpareDevice {
    pub fn add() -> SpareDevice {
        run("ip link add spare0 mtu 9000 up type dummy");
        run("ip address add 198.51.100.1/24 dev spare0");
        run("rdma link add rxe1 type rxe netdev spare0");
        SpareDevice
    }
}

impl Drop for SpareDevice {
    fn drop(&mut self) {
        remove("spare0", "rxe1");
    }
}

/// The devices `left` and `right`, at 203.0.113.1 and .2, and a switch between them; and `solo`, which is as fast as they
/// are, and reaches only itself.
pub struct Switched;

impl Switched {
    pub fn add() -> Switched {
        run("ip link add switch0 up type bridge");
        for (side, host) in [("left", 1), ("right", 2)] {
            run(&format!("ip link add {side}0 mtu 9000 type veth peer {side}1 mtu 9000"));
            // The packets come from an address of this very machine.
            fs::write(format!("/proc/sys/net/ipv4/conf/{side}0/accept_local"), "1").unwrap();
            fs::write(format!("/proc/sys/net/ipv6/conf/{side}0/accept_dad"), "0").unwrap();
            run(&format!("ip link set {side}1 master switch0 arp off up"));
            run(&format!("ip link set {side}0 up"));
            run(&format!("ip address add 203.0.113.{host}/24 dev {side}0"));
            run(&format!("rdma link add {side} type rxe netdev {side}0"));
        }
        run("ip link set switch0 arp off");
        run("ip link add solo0 mtu 9000 up type veth peer solo1");
        run("ip link set solo1 arp off up");
        run("ip address add 198.51.100.1/24 dev solo0");
        run("rdma link add solo type rxe netdev solo0");
        let is_up = |side| fs::read_to_string(format!("/sys/class/net/{side}1/brport/state")).unwrap().trim() == "3";
        while !(is_up("left") && is_up("right")) {
            std::thread::sleep(Duration::from_millis(20));
        }
        Switched
    }

    /// The switch drops everything, and both ports stay active.
    pub fn cut() {
        run("ip link set left1 nomaster");
    }

    pub fn mend() {
        run("ip link set left1 master switch0");
    }
}

impl Drop for Switched {
    fn drop(&mut self) {
        remove("left0", "left");
        remove("right0", "right");
        remove("solo0", "solo");
        let _ = start("ip link delete switch0").wait();
    }
}

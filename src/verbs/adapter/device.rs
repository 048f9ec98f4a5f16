//! The machine's devices, and what they say about themselves and their ports.

use std::{
    ffi::{CStr, c_char},
    fs, io,
    net::Ipv6Addr,
    path::PathBuf,
    ptr::NonNull,
    slice,
};

use super::{
    ffi::{self, Api, Blank, done, made, sys},
    locking::locked_memory_limit,
};
use crate::config::FULL_MEMBER;

/// The least locked memory with which one connection can be had. At half of it, libibverbs prints a warning.
const LEAST_LOCKED_BYTES: usize = 64 << 10;

// Anonymous enums of <infiniband/verbs.h>, which the bindings leave out.
const LINK_LAYER_ETHERNET: u8 = 2;
const PORT_FLAG_GRH_REQUIRED: u8 = 1;

/// A device's name, and what came of opening it if that was tried.
pub type Listed = (String, Option<io::Result<Device>>);

/// An open device.
pub struct Device {
    pub(super) api: &'static Api,
    pub(super) context: NonNull<sys::ibv_context>,
    pub name: String,
    pub limits: Limits,
    /// `None` on a machine with one node, and for a device that is not on a bus.
    pub numa_node: Option<u32>,
    sysfs: PathBuf,
}

// SAFETY: libibverbs' objects belong to no thread, and its calls do their own locking.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// What a device allows.
#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub ports: u8,
    /// False for iWARP, whose connections only `rdma_cm` can make, and for adapters with no reliable connections.
    pub has_infiniband_transport: bool,
    /// Of each of a queue pair's own queues.
    pub queue_depth: usize,
    /// 0 where there are no shared receive queues.
    pub shared_depth: usize,
    pub completions: usize,
    pub region_bytes: u64,
    /// Reads in flight on one queue pair, that it starts and that it answers.
    pub reads_started: u8,
    pub reads_answered: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    InfiniBand,
    Ethernet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    /// InfiniBand's own, or RoCE v1, which no router forwards.
    Plain,
    RoceV2,
}

/// An entry of a port's address table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    pub kind: GidKind,
    pub address: Ipv6Addr,
}

/// A port as it was when it was asked.
#[derive(Clone, Debug)]
pub struct Port {
    pub number: u8,
    pub state: String,
    pub is_active: bool,
    pub link_layer: LinkLayer,
    pub megabits_per_second: u32,
    /// As the library codes it: 1 for 256 bytes, up to 5 for 4096.
    pub mtu: u8,
    pub lid: u16,
    pub needs_global_route: bool,
    pub max_message_bytes: u32,
    pub gids: Vec<Gid>,
    /// The partition keys in its table, each behind its index.
    pub pkeys: Vec<(u16, u16)>,
}

impl Device {
    /// Every device, opened if `wanted` says so of its name.
    pub fn list(wanted: impl Fn(&str) -> bool) -> Result<Vec<Listed>, String> {
        let api = ffi::load()?;
        let limit = locked_memory_limit();
        if limit < LEAST_LOCKED_BYTES && !rustix::process::geteuid().is_root() {
            return Err(format!("only {} KiB of memory may be locked; raise the limit (ulimit -l)", limit >> 10));
        }
        let mut count = 0;
        // SAFETY: `count` is writable.
        let list = match made(unsafe { (api.get_device_list)(&mut count) }) {
            Ok(list) => list,
            // The kernel has no RDMA support loaded.
            Err(error) if error.raw_os_error() == Some(libc::ENOSYS) => return Ok(Vec::new()),
            Err(error) => return Err(format!("cannot list the RDMA devices: {error}")),
        };
        // SAFETY: the list holds `count` devices, valid until it is freed; those that were opened outlive it.
        unsafe {
            let entries = slice::from_raw_parts(list.as_ptr(), count as usize).iter();
            let devices = entries.map(|&entry| {
                let name = text(&(*entry).name);
                let device = wanted(&name).then(|| Device::open(api, entry));
                (name, device)
            });
            let devices = devices.collect();
            (api.free_device_list)(list.as_ptr());
            Ok(devices)
        }
    }

    /// # Safety
    /// `entry` must be from a device list that has not been freed.
    unsafe fn open(api: &'static Api, entry: *mut sys::ibv_device) -> io::Result<Device> {
        // SAFETY: the caller's promise.
        let (context, entry) = unsafe { (made((api.open_device)(entry))?, &*entry) };
        let (name, sysfs) = (text(&entry.name), PathBuf::from(text(&entry.ibdev_path)));
        let numa_node = fs::read_to_string(sysfs.join("device/numa_node")).ok().and_then(|it| it.trim().parse().ok());
        let mut device = Device { api, context, name, numa_node, sysfs, limits: Limits::default() };
        let mut attributes = sys::ibv_device_attr::blank();
        // SAFETY: the context is open, and `attributes` is writable.
        done(unsafe { (api.query_device)(context.as_ptr(), &mut attributes) })?;
        let count = |limit: i32| limit.max(0) as usize;
        device.limits = Limits {
            ports: attributes.phys_port_cnt,
            has_infiniband_transport: entry.transport_type == sys::ibv_transport_type::IBV_TRANSPORT_IB,
            queue_depth: count(attributes.max_qp_wr),
            shared_depth: if attributes.max_srq > 0 { count(attributes.max_srq_wr) } else { 0 },
            completions: count(attributes.max_cqe),
            region_bytes: attributes.max_mr_size,
            reads_started: attributes.max_qp_init_rd_atom.clamp(0, 16) as u8,
            reads_answered: attributes.max_qp_rd_atom.clamp(0, 16) as u8,
        };
        Ok(device)
    }

    /// Ports count from 1.
    pub fn port(&self, number: u8) -> io::Result<Port> {
        let mut attributes = sys::ibv_port_attr::blank();
        // SAFETY: the context is open. The exported function fills a prefix of today's struct, up to `flags`.
        done(unsafe { (self.api.query_port)(self.context.as_ptr(), number, &mut attributes) })?;
        let is_ethernet = attributes.link_layer == LINK_LAYER_ETHERNET;
        // An address names its source GID in 8 bits.
        let entries = attributes.gid_tbl_len.min(256);
        // The attributes' code for the speed ends at NDR, and shows later ones as that.
        let rate = fs::read_to_string(self.sysfs.join(format!("ports/{number}/rate"))).unwrap_or_default();
        Ok(Port {
            number,
            state: self.api.port_state_text(attributes.state),
            is_active: attributes.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
            link_layer: if is_ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand },
            megabits_per_second: megabits_per_second(&rate),
            mtu: attributes.active_mtu as u8,
            lid: attributes.lid,
            needs_global_route: is_ethernet || attributes.flags & PORT_FLAG_GRH_REQUIRED != 0,
            max_message_bytes: attributes.max_msg_sz,
            gids: (0..entries).filter_map(|index| self.gid(number, index as u8)).collect(),
            pkeys: (0..attributes.pkey_tbl_len).filter_map(|index| Some((index, self.pkey(number, index)?))).collect(),
        })
    }

    fn pkey(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the context is open, and `key` is writable.
        done(unsafe { (self.api.query_pkey)(self.context.as_ptr(), port, index.into(), &mut key) }).ok()?;
        Some(u16::from_be(key)).filter(|key| key & !FULL_MEMBER != 0)
    }

    /// Which of the device's interrupts serves the completion queues of the worker that has this number on its host.
    pub(super) fn completion_vector(&self, spread: usize) -> i32 {
        // SAFETY: the context is open, and the field never changes.
        let vectors = unsafe { self.context.as_ref().num_comp_vectors };
        (spread % vectors.max(1) as usize) as i32
    }

    fn gid(&self, port: u8, index: u8) -> Option<Gid> {
        let mut gid = sys::ibv_gid { raw: [0; 16] };
        // SAFETY: the context is open, `gid` is writable, and any bytes are a valid `raw`.
        let raw = unsafe {
            done((self.api.query_gid)(self.context.as_ptr(), port, index.into(), &mut gid)).ok()?;
            gid.raw
        };
        // Empty entries are all zeros, or only a link-local prefix.
        if raw[8..] == [0; 8] {
            return None;
        }
        // The call that gives an entry's type is missing from rdma-core before version 32.
        let kind = fs::read_to_string(self.sysfs.join(format!("ports/{port}/gid_attrs/types/{index}")));
        let kind = if kind.is_ok_and(|kind| kind.trim() == "RoCE v2") { GidKind::RoceV2 } else { GidKind::Plain };
        Some(Gid { index, kind, address: raw.into() })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: whatever was made from the context owns this device, and so is gone.
        unsafe { (self.api.close_device)(self.context.as_ptr()) };
    }
}

fn text(field: &[c_char]) -> String {
    CStr::from_bytes_until_nul(bytemuck::cast_slice(field)).unwrap_or_default().to_string_lossy().into_owned()
}

/// From the kernel's words, such as `2.5 Gb/sec (1X SDR)`. A port that is down may have none.
fn megabits_per_second(rate: &str) -> u32 {
    rate.split(' ').next().and_then(|number| number.parse::<f64>().ok()).map_or(0, |gigabits| (gigabits * 1e3) as u32)
}

#[test]
fn rate_is_read_from_the_kernels_words() {
    let rates = ["2.5 Gb/sec (1X SDR)\n", "400 Gb/sec (4X NDR)\n", "800 Gb/sec (4X XDR)\n", ""];
    assert_eq!(rates.map(megabits_per_second), [2500, 400_000, 800_000, 0]);
}

//! What `tagwire info` shows of the RDMA ports.

/// One port of an RDMA device.
#[derive(Clone, Debug)]
pub struct PortReport {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The port's number, from 1.
    pub port: u8,
    /// The port's state, in libibverbs' words.
    pub state: String,
    /// `InfiniBand` or `Ethernet`.
    pub link_layer: &'static str,
    /// The link's rate.
    pub megabits_per_second: u32,
    /// The largest packet's payload.
    pub mtu_bytes: u32,
    /// The port's address on an InfiniBand subnet.
    pub lid: Option<u16>,
    /// The preferred GID, with its index and type.
    pub gid: Option<String>,
    /// Why the port cannot be used, if so.
    pub obstacle: Option<String>,
    /// Whether a worker with these settings takes this port.
    pub is_chosen: bool,
}

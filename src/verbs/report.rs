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
    /// The preferred partition key.
    pub pkey: Option<u16>,
    /// What the packets' headers carry, on RoCE and where InfiniBand uses GIDs.
    pub traffic_class: u8,
    /// InfiniBand's service level, or on Ethernet the priority.
    pub service_level: u8,
    /// The adapter's, where the machine has several.
    pub numa_node: Option<u32>,
    /// Why the port cannot be used, if so.
    pub obstacle: Option<String>,
    /// Whether it is among the equals that workers with these settings take first.
    pub is_chosen: bool,
}

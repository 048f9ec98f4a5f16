//! A reliably connected queue pair, and the bookkeeping of its send queue.

use std::{
    collections::VecDeque,
    ffi::c_int,
    io,
    net::Ipv6Addr,
    ptr::{self, NonNull},
    sync::Arc,
    time::Duration,
};

use sys::{ibv_access_flags as Access, ibv_qp_attr_mask as Mask, ibv_qp_state as State, ibv_wr_opcode as Opcode};

use super::{
    Direction, Queues, Slot, Transfer,
    ffi::{Blank, done, made, sys},
    queues::CompletionQueue,
};
use crate::config::Config;

/// The most requests on one send queue. One in every half of them asks for a completion.
pub const SEND_DEPTH: usize = 128;
/// No call tells how much a device sends inline, so these are tried in turn.
const INLINE_BYTES: [u32; 4] = [220, 96, 32, 0];
/// How often a packet is sent again. The field has three bits, and Soft-RoCE takes 7 to mean without end.
const RETRIES: u8 = 6;
/// The kernel waits a second for a peer's Ethernet address, which a busy network may not give in time.
const ADDRESS_TRIES: usize = 2;
/// Credits keep the receive queue from running dry. Should it do so even so, the sender waits 0.64 ms, without end.
const NOT_READY_TIMER: u8 = 12;
const NOT_READY_RETRIES_FOR_EVER: u8 = 7;

/// How to reach a peer's queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub port: u8,
    pub mtu: u8,
    pub lid: u16,
    /// Our GID's index and the peer's GID, where a LID is not enough.
    pub global: Option<(u8, Ipv6Addr)>,
    pub pair: u32,
    pub first_packet_out: u32,
    pub first_packet_in: u32,
    pub reads_out: u8,
    pub reads_in: u8,
}

/// The library's own queue pair, whose state any thread may change.
pub struct Control {
    pub(super) raw: NonNull<sys::ibv_qp>,
    /// For its sends, and for its receives.
    completions: [Arc<CompletionQueue>; 2],
    _seat: Arc<()>,
}

// SAFETY: libibverbs' objects belong to no thread.
unsafe impl Send for Control {}
// SAFETY: and its calls may be made from several at once.
unsafe impl Sync for Control {}

pub struct QueuePair {
    pub control: Arc<Control>,
    depth: u64,
    inline_bytes: usize,
    /// Requests are numbered from 1. These are the last that was posted, that asked for a completion, and that had one.
    posted: u64,
    signalled: u64,
    finished: u64,
    /// What the adapter may still read, oldest first, with each one's request.
    slots: VecDeque<(u64, Slot)>,
}

impl QueuePair {
    /// `most_receives` is the depth of its own receive queue, if there is no shared one.
    pub fn new(queues: &mut Queues, port: u8, pkey_index: u16, most_receives: u32) -> io::Result<QueuePair> {
        let completions = queues.seat()?;
        let shared = &completions[0].shared;
        let device = &shared.domain.device;
        let depth = SEND_DEPTH.min(device.limits.queue_depth) as u32;
        let mut outcome = Err(io::ErrorKind::Unsupported.into());
        for inline_bytes in INLINE_BYTES {
            let mut wish = sys::ibv_qp_init_attr::blank();
            (wish.send_cq, wish.recv_cq) = (completions[0].raw.as_ptr(), completions[1].raw.as_ptr());
            wish.srq = shared.receives;
            if wish.srq.is_null() {
                (wish.cap.max_recv_wr, wish.cap.max_recv_sge) = (most_receives, 1);
            }
            (wish.cap.max_send_wr, wish.cap.max_send_sge, wish.cap.max_inline_data) = (depth, 1, inline_bytes);
            wish.qp_type = sys::ibv_qp_type::IBV_QPT_RC;
            // SAFETY: the domain and the queues are live, and the pair keeps them so.
            let raw = made(unsafe { (device.api.create_qp)(shared.domain.raw.as_ptr(), &mut wish) });
            outcome = raw.map(|raw| (raw, wish.cap.max_inline_data as usize));
            if outcome.is_ok() {
                break;
            }
        }
        let (raw, inline_bytes) = outcome?;
        let (depth, slots) = (depth.into(), VecDeque::new());
        let control = Arc::new(Control { raw, _seat: completions[0].seated.clone(), completions });
        let pair = QueuePair { control, depth, inline_bytes, posted: 0, signalled: 0, finished: 0, slots };

        let mut attributes = sys::ibv_qp_attr::blank();
        (attributes.port_num, attributes.pkey_index) = (port, pkey_index);
        // Writing is for the empty write of `ask_for_receipt`, and for windows. No other region can be written by a peer.
        attributes.qp_access_flags = Access::IBV_ACCESS_REMOTE_READ.0 | Access::IBV_ACCESS_REMOTE_WRITE.0;
        let mask = [Mask::IBV_QP_PKEY_INDEX, Mask::IBV_QP_PORT, Mask::IBV_QP_ACCESS_FLAGS];
        pair.control.enter(State::IBV_QPS_INIT, &mut attributes, &mask)?;
        Ok(pair)
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the pair is live.
        unsafe { self.control.raw.as_ref().qp_num }
    }

    /// Stops all traffic for good, and hands back the slots, whose bytes no longer matter.
    pub fn stop(&mut self, free: &mut Vec<Slot>) {
        // Any state may go to this one, so it fails only on a device that has stopped by itself.
        let _ = self.control.enter(State::IBV_QPS_ERR, &mut sys::ibv_qp_attr::blank(), &[]);
        free.extend(self.slots.drain(..).map(|(_, slot)| slot));
    }

    /// How many more requests may be posted. When there is no room, a completion is on its way.
    pub fn room(&self) -> usize {
        (self.depth - (self.posted - self.finished)) as usize
    }

    /// How many requests the peer's adapter is not known to have acknowledged.
    pub fn unfinished(&self) -> usize {
        (self.posted - self.finished) as usize
    }

    /// Whether the peer's adapter has acknowledged all that was posted.
    pub fn is_idle(&self) -> bool {
        self.finished == self.posted
    }

    /// Sends the first `len` bytes of `slot`, which goes to `free` once the adapter is done with it. With `hurry`
    /// that is reported at once; otherwise only with some later request.
    pub fn send(&mut self, slot: Slot, len: usize, note: u32, hurry: bool, free: &mut Vec<Slot>) -> io::Result<()> {
        let (mut request, entry) = (noted(note), slot.entry(len));
        if len <= self.inline_bytes {
            request.send_flags = sys::ibv_send_flags::IBV_SEND_INLINE.0;
            free.push(slot);
            self.post(request, Some(entry), false)
        } else {
            self.slots.push_back((self.posted + 1, slot));
            self.post(request, Some(entry), hurry)
        }
    }

    /// Sends all of `slot`, which the caller keeps unchanged until the pair is idle or stopped.
    pub fn send_shared(&mut self, slot: &Slot, note: u32) -> io::Result<()> {
        self.post(noted(note), Some(slot.entry(slot.len())), true)
    }

    /// Sends a message with no bytes.
    pub fn send_note(&mut self, note: u32) -> io::Result<()> {
        self.post(noted(note), None, false)
    }

    /// Posts the next piece of `transfer`, of at most `most` bytes.
    pub fn transfer(&mut self, transfer: &mut Transfer, most: u32) -> io::Result<()> {
        let (entry, remote) = transfer.next_piece(most);
        let mut request = sys::ibv_send_wr::blank();
        request.opcode = match transfer.direction {
            Direction::Read => Opcode::IBV_WR_RDMA_READ,
            Direction::Write => Opcode::IBV_WR_RDMA_WRITE,
        };
        request.wr.rdma = remote;
        self.post(request, Some(entry), true)?;
        transfer.note_posted(entry.length, self.posted);
        Ok(())
    }

    /// The number of the last request that has had its completion.
    pub(super) fn finished(&self) -> u64 {
        self.finished
    }

    /// Makes sure that a completion will cover all that was posted. An empty write does it, which needs no key and
    /// takes none of the peer's receive buffers. `false` means no room: ask again after the next completion.
    pub fn ask_for_receipt(&mut self) -> io::Result<bool> {
        if self.signalled != self.posted && self.room() > 0 {
            let mut request = sys::ibv_send_wr::blank();
            request.opcode = Opcode::IBV_WR_RDMA_WRITE;
            self.post(request, None, true)?;
        }
        Ok(self.signalled == self.posted)
    }

    fn post(&mut self, mut request: sys::ibv_send_wr, mut entry: Option<sys::ibv_sge>, signal: bool) -> io::Result<()> {
        debug_assert!(self.room() > 0);
        self.posted += 1;
        request.wr_id = self.posted;
        if signal || self.posted - self.signalled >= self.depth / 2 {
            request.send_flags |= sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
            self.signalled = self.posted;
        }
        // An entry of length 0 means 2 GiB to some adapters, so an empty request has none.
        if let Some(entry) = entry.as_mut().filter(|entry| entry.length > 0) {
            (request.sg_list, request.num_sge) = (entry, 1);
        }
        // SAFETY: the pair is live. Inline bytes are copied during the call, from a slot that the caller still
        // borrows; the adapter reaches all others through a key, and so only while their region holds them.
        done(unsafe { sys::ibv_post_send(self.control.raw.as_ptr(), &mut request, &mut ptr::null_mut()) })
    }

    /// Notes the completion of request `sequence`, which stands for all before it.
    pub fn finish(&mut self, sequence: u64, free: &mut Vec<Slot>) {
        self.finished = sequence.clamp(self.finished, self.posted);
        while let Some((_, slot)) = self.slots.pop_front_if(|(request, _)| *request <= sequence) {
            free.push(slot);
        }
    }
}

fn noted(note: u32) -> sys::ibv_send_wr {
    let mut request = sys::ibv_send_wr::blank();
    request.opcode = Opcode::IBV_WR_SEND_WITH_IMM;
    request.imm_data_invalidated_rkey_union.imm_data = note.to_be();
    request
}

impl Control {
    /// Makes the pair ready to receive, and then to send. On RoCE this waits up to two seconds for the peer's address.
    pub fn connect(&self, path: &Path, config: &Config) -> io::Result<()> {
        let mut receiving = sys::ibv_qp_attr::blank();
        receiving.path_mtu = path.mtu.into();
        receiving.dest_qp_num = path.pair;
        receiving.rq_psn = path.first_packet_in;
        receiving.max_dest_rd_atomic = path.reads_in;
        receiving.min_rnr_timer = NOT_READY_TIMER;
        let address = &mut receiving.ah_attr;
        (address.port_num, address.dlid, address.sl) = (path.port, path.lid, config.rdma.service_level);
        if let Some((index, gid)) = path.global {
            address.is_global = 1;
            address.grh.dgid = sys::ibv_gid { raw: gid.octets() };
            (address.grh.sgid_index, address.grh.hop_limit) = (index, 64);
            address.grh.traffic_class = config.rdma.traffic_class;
        }
        let mask = [
            Mask::IBV_QP_AV,
            Mask::IBV_QP_PATH_MTU,
            Mask::IBV_QP_DEST_QPN,
            Mask::IBV_QP_RQ_PSN,
            Mask::IBV_QP_MAX_DEST_RD_ATOMIC,
            Mask::IBV_QP_MIN_RNR_TIMER,
        ];
        again_after_timeout(|| self.enter(State::IBV_QPS_RTR, &mut receiving, &mask))?;

        let mut sending = sys::ibv_qp_attr::blank();
        sending.sq_psn = path.first_packet_out;
        sending.max_rd_atomic = path.reads_out;
        sending.timeout = ack_timeout(config.peer_timeout);
        (sending.retry_cnt, sending.rnr_retry) = (RETRIES, NOT_READY_RETRIES_FOR_EVER);
        let mask = [
            Mask::IBV_QP_SQ_PSN,
            Mask::IBV_QP_MAX_QP_RD_ATOMIC,
            Mask::IBV_QP_TIMEOUT,
            Mask::IBV_QP_RETRY_CNT,
            Mask::IBV_QP_RNR_RETRY,
        ];
        self.enter(State::IBV_QPS_RTS, &mut sending, &mask)
    }

    fn enter(&self, state: State::Type, attributes: &mut sys::ibv_qp_attr, mask: &[Mask]) -> io::Result<()> {
        attributes.qp_state = state;
        let mask = mask.iter().fold(Mask::IBV_QP_STATE.0, |all, one| all | one.0) as c_int;
        // SAFETY: the pair is live, and the attributes hold no pointer.
        done(unsafe { (self.completions[0].shared.domain.device.api.modify_qp)(self.raw.as_ptr(), attributes, mask) })
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        // SAFETY: the pair is live, and the call does not wait, since every event was acknowledged when it was read.
        unsafe { (self.completions[0].shared.domain.device.api.destroy_qp)(self.raw.as_ptr()) };
    }
}

fn again_after_timeout(mut attempt: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    let has_timed_out = |outcome: &io::Result<()>| matches!(outcome, Err(it) if it.kind() == io::ErrorKind::TimedOut);
    (1..ADDRESS_TRIES).fold(attempt(), |outcome, _| if has_timed_out(&outcome) { attempt() } else { outcome })
}

/// A packet is sent again after 4.096 µs × 2 to the power of this, which is the least by which all its tries take
/// `patience`. Below half a second, a congested fabric or a busy software device could pass for a broken one.
fn ack_timeout(patience: Duration) -> u8 {
    (17..31).find(|power| Duration::from_nanos((4096 * u64::from(RETRIES + 1)) << power) >= patience).unwrap_or(31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retries_outlast_the_peer_timeout() {
        let seconds = [0, 1, 8, 30, 60, 1 << 30];
        assert_eq!(seconds.map(|seconds| ack_timeout(Duration::from_secs(seconds))), [17, 17, 19, 20, 21, 31]);
    }

    #[test]
    fn only_a_late_address_is_asked_for_again() {
        let run = |codes: &[i32]| {
            let mut left = codes.iter();
            let outcome = again_after_timeout(|| done(*left.next().unwrap()));
            (outcome.err().and_then(|error| error.raw_os_error()), left.len())
        };
        assert_eq!(run(&[libc::ETIMEDOUT, 0]), (None, 0));
        assert_eq!(run(&[libc::ETIMEDOUT; 3]), (Some(libc::ETIMEDOUT), 1));
        assert_eq!(run(&[libc::EINVAL, 0]), (Some(libc::EINVAL), 1));
    }
}

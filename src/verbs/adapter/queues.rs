//! What all of a worker's queue pairs share: the protection domain, the receive queue, the completion queue and its
//! channel, and the device's events.

use std::{
    collections::VecDeque,
    ffi::c_int,
    io,
    mem::MaybeUninit,
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
    sync::Arc,
};

use slab::Slab;

use super::{
    Device, SLOT_BYTES, Slot,
    ffi::{Blank, done, made, sys},
};

/// Marks a work request's id as a receive's. The opcode cannot tell, as it is undefined after a failure.
const RECEIVE: u64 = 1 << 63;
/// Completions taken at a time, and so the most that verbs handles before the other transports have their turn.
const BATCH: usize = 32;

/// A protection domain.
pub struct Domain {
    pub(super) raw: NonNull<sys::ibv_pd>,
    pub device: Device,
}

// SAFETY: libibverbs' objects belong to no thread, and its calls do their own locking.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: whatever was made in the domain shared it, and so is gone.
        unsafe { (self.device.api.dealloc_pd)(self.raw.as_ptr()) };
    }
}

/// The objects that must outlive every queue pair. They are null only while being made.
pub(super) struct Shared {
    channel: *mut sys::ibv_comp_channel,
    pub completions: *mut sys::ibv_cq,
    pub receives: *mut sys::ibv_srq,
    pub domain: Arc<Domain>,
}

// SAFETY: as for `Domain`.
unsafe impl Send for Shared {}
// SAFETY: as for `Domain`.
unsafe impl Sync for Shared {}

impl Drop for Shared {
    fn drop(&mut self) {
        let api = self.domain.device.api;
        // SAFETY: no queue pair is left, and no call waits, since every event was acknowledged when it was read.
        unsafe {
            NonNull::new(self.receives).map(|queue| (api.destroy_srq)(queue.as_ptr()));
            NonNull::new(self.completions).map(|queue| (api.destroy_cq)(queue.as_ptr()));
            NonNull::new(self.channel).map(|channel| (api.destroy_comp_channel)(channel.as_ptr()));
        }
    }
}

/// What became of a work request on queue pair `pair`.
pub enum Completion {
    Received {
        pair: u32,
        slot: Slot,
        len: usize,
        note: Option<u32>,
    },
    /// The send queue's requests up to `sequence` are done.
    Finished {
        pair: u32,
        sequence: u64,
    },
    Failed {
        pair: u32,
        why: String,
        slot: Option<Slot>,
    },
}

/// What a device reports outside the completion queue.
pub enum DeviceEvent {
    PairFailed(u32, &'static str),
    /// A stopped queue pair will take no more receive buffers.
    PairDrained(u32),
    /// A port's state or addresses have changed.
    PortChanged,
    /// Nothing on the device works any longer.
    Fatal(&'static str),
}

pub struct Queues {
    pub(super) shared: Arc<Shared>,
    posted: Slab<Slot>,
    receive_depth: usize,
    batch: Box<[sys::ibv_wc; BATCH]>,
}

impl Queues {
    /// Makes queues with room for up to `receive_depth` receives, and at first for as many `completions`.
    pub fn new(device: Device, receive_depth: usize, completions: usize) -> io::Result<Queues> {
        let (api, context, limits) = (device.api, device.context.as_ptr(), device.limits);
        let receive_depth = receive_depth.min(limits.receive_depth);
        let mut receives = sys::ibv_srq_init_attr::blank();
        (receives.attr.max_wr, receives.attr.max_sge) = (receive_depth as u32, 1);
        let completions = completions.min(limits.completions) as c_int;
        // SAFETY: each call gets live objects of this context. If one fails, `Shared` destroys those made so far.
        let shared = unsafe {
            let domain = Arc::new(Domain { raw: made((api.alloc_pd)(context))?, device });
            let mut new =
                Shared { channel: ptr::null_mut(), completions: ptr::null_mut(), receives: ptr::null_mut(), domain };
            new.channel = made((api.create_comp_channel)(context))?.as_ptr();
            new.completions = made((api.create_cq)(context, completions, ptr::null_mut(), new.channel, 0))?.as_ptr();
            // Some providers cannot resize a queue, so theirs is made large at once.
            let large = (receive_depth * 8).min(limits.completions) as c_int;
            if (api.resize_cq)(new.completions, completions) != 0
                && large > completions
                && let Ok(queue) = made((api.create_cq)(context, large, ptr::null_mut(), new.channel, 0))
            {
                (api.destroy_cq)(std::mem::replace(&mut new.completions, queue.as_ptr()));
            }
            new.receives = made((api.create_srq)(new.domain.raw.as_ptr(), &mut receives))?.as_ptr();
            Arc::new(new)
        };
        let batch = Box::new(std::array::from_fn(|_| sys::ibv_wc::blank()));
        let queues = Queues { shared, posted: Slab::new(), receive_depth, batch };
        for descriptor in queues.descriptors() {
            rustix::io::ioctl_fionbio(descriptor, true)?;
        }
        Ok(queues)
    }

    pub fn domain(&self) -> &Arc<Domain> {
        &self.shared.domain
    }

    pub fn receive_depth(&self) -> usize {
        self.receive_depth
    }

    /// Readable after a completion that was armed for, and after a device event.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: both stay open for as long as `shared` lives.
        unsafe {
            [(*self.shared.channel).fd, self.domain().device.context.as_ref().async_fd]
                .map(|descriptor| BorrowedFd::borrow_raw(descriptor))
        }
    }

    /// Makes the completion queue hold `entries`. It must hold all that is posted, since an overrun is fatal.
    pub fn make_room(&mut self, entries: usize) -> io::Result<()> {
        let device = &self.shared.domain.device;
        // SAFETY: the queue is live, and only this method changes its size.
        if entries <= unsafe { (*self.shared.completions).cqe } as usize {
            return Ok(());
        }
        if entries > device.limits.completions {
            return Err(io::Error::other("the device's completion queues hold no more"));
        }
        // Adapters keep one entry for themselves, and round up to a power of two.
        let entries = ((entries + 1).next_power_of_two() - 1).min(device.limits.completions);
        // SAFETY: the queue is live.
        done(unsafe { (device.api.resize_cq)(self.shared.completions, entries as c_int) })
    }

    pub fn post_receive(&mut self, slot: Slot) -> io::Result<()> {
        let mut entry = slot.entry(SLOT_BYTES);
        let id = RECEIVE | self.posted.insert(slot) as u64;
        let mut request = sys::ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &mut entry, num_sge: 1 };
        // SAFETY: the slot stays in `posted` until its completion, and if dropped there it is deregistered first.
        done(unsafe { sys::ibv_post_srq_recv(self.shared.receives, &mut request, &mut ptr::null_mut()) })
    }

    /// Appends a batch of completions. Says whether that left the queue empty.
    pub fn poll(&mut self, completions: &mut VecDeque<Completion>) -> io::Result<bool> {
        // SAFETY: the queue is live, and `batch` has that many entries.
        let count = unsafe { sys::ibv_poll_cq(self.shared.completions, BATCH as c_int, self.batch.as_mut_ptr()) };
        let count = usize::try_from(count).map_err(|_| io::Error::other("the completion queue cannot be read"))?;
        for entry in &self.batch[..count] {
            let pair = entry.qp_num;
            let is_receive = entry.wr_id & RECEIVE != 0;
            let slot = if is_receive { self.posted.try_remove((entry.wr_id & !RECEIVE) as usize) } else { None };
            completions.push_back(match slot {
                slot if entry.status != sys::ibv_wc_status::IBV_WC_SUCCESS => {
                    Completion::Failed { pair, why: self.shared.domain.device.api.status_text(entry.status), slot }
                }
                Some(slot) => {
                    let has_note = entry.wc_flags & sys::ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0;
                    // SAFETY: both members of the union are plain numbers.
                    let note = u32::from_be(unsafe { entry.imm_data_invalidated_rkey_union.imm_data });
                    let len = (entry.byte_len as usize).min(SLOT_BYTES);
                    Completion::Received { pair, slot, len, note: has_note.then_some(note) }
                }
                None if is_receive => return Err(io::Error::other("a receive completed that was not posted")),
                None => Completion::Finished { pair, sequence: entry.wr_id },
            });
        }
        Ok(count < BATCH)
    }

    /// Asks for one notice of the next completion. Those already queued give none, so poll afterwards.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is live.
        done(unsafe { sys::ibv_req_notify_cq(self.shared.completions, 0) })
    }

    /// Takes one notice from the channel, and says whether there was one.
    pub fn take_notice(&self) -> io::Result<bool> {
        let api = self.domain().device.api;
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live and does not block.
        if unsafe { (api.get_cq_event)(self.shared.channel, &mut queue, &mut context) } != 0 {
            return nothing_to_read().map(|()| false);
        }
        // SAFETY: the channel has just named this queue.
        unsafe { (api.ack_cq_events)(queue, 1) };
        Ok(true)
    }

    /// The next device event that matters to us.
    pub fn take_event(&self) -> Option<DeviceEvent> {
        let device = &self.domain().device;
        loop {
            let mut event = MaybeUninit::<sys::ibv_async_event>::zeroed();
            let event = event.as_mut_ptr();
            // SAFETY: the context is open and does not block.
            if unsafe { (device.api.get_async_event)(device.context.as_ptr(), event) } != 0 {
                return nothing_to_read().err().map(|_| DeviceEvent::Fatal("the device was removed"));
            }
            // SAFETY: the event is filled in. Its type is read as a number, since a newer library has types that the
            // enum lacks. `classify` asks for the queue pair only of events that name one, which lives until the ack.
            let meaning = unsafe {
                let kind = (&raw const (*event).event_type).cast::<u32>().read();
                let meaning = classify(kind, || (*(*event).element.qp).qp_num);
                (device.api.ack_async_event)(event);
                meaning
            };
            if meaning.is_some() {
                return meaning;
            }
        }
    }
}

/// Whether the read that has just failed merely found nothing.
fn nothing_to_read() -> io::Result<()> {
    let error = io::Error::last_os_error();
    if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) { Ok(()) } else { Err(error) }
}

fn classify(kind: u32, pair: impl FnOnce() -> u32) -> Option<DeviceEvent> {
    use sys::ibv_event_type::*;
    let is = |known: sys::ibv_event_type| kind == known as u32;
    Some(match () {
        () if is(IBV_EVENT_QP_FATAL) => DeviceEvent::PairFailed(pair(), "the queue pair failed"),
        () if is(IBV_EVENT_QP_REQ_ERR) => DeviceEvent::PairFailed(pair(), "the peer made an invalid request"),
        () if is(IBV_EVENT_QP_ACCESS_ERR) => DeviceEvent::PairFailed(pair(), "the peer used a key that is not valid"),
        () if is(IBV_EVENT_QP_LAST_WQE_REACHED) => DeviceEvent::PairDrained(pair()),
        () if is(IBV_EVENT_CQ_ERR) => DeviceEvent::Fatal("the completion queue failed"),
        () if is(IBV_EVENT_SRQ_ERR) => DeviceEvent::Fatal("the shared receive queue failed"),
        () if is(IBV_EVENT_DEVICE_FATAL) => DeviceEvent::Fatal("the device failed or was removed"),
        () if [IBV_EVENT_PORT_ACTIVE, IBV_EVENT_PORT_ERR, IBV_EVENT_LID_CHANGE, IBV_EVENT_GID_CHANGE]
            .map(is)
            .contains(&true) =>
        {
            DeviceEvent::PortChanged
        }
        () => return None,
    })
}

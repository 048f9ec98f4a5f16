//! What all of a port's queue pairs share: the receive queue, and the completion queues with their channel.
//!
//! A completion queue must hold all that could complete, since an overrun is fatal. None is ever resized, as providers
//! differ in whether they can, and in whether they say so. The first takes all receives, and the sends of as many pairs
//! as fit beside them; further pairs' sends get further queues, each twice as large.

use std::{
    collections::VecDeque,
    ffi::c_int,
    io,
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
    sync::Arc,
};

use slab::Slab;

use super::{
    Domain, QueuePair, SEND_DEPTH, SLOT_BYTES, Slot,
    events::nothing_to_read,
    ffi::{Blank, done, made, sys},
};

/// Marks a work request's id as a receive's. The opcode cannot tell, as it is undefined after a failure.
const RECEIVE: u64 = 1 << 63;
/// Completions taken from a queue at a time, and so the most that it gets before the other transports have their turn.
const BATCH: usize = 32;

/// The objects that must outlive every queue pair and completion queue.
pub(super) struct Shared {
    channel: NonNull<sys::ibv_comp_channel>,
    /// Null where each pair has a receive queue of its own.
    pub receives: *mut sys::ibv_srq,
    pub domain: Arc<Domain>,
}

// SAFETY: libibverbs' objects belong to no thread, and its calls do their own locking.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

impl Drop for Shared {
    fn drop(&mut self) {
        let api = self.domain.device.api;
        // SAFETY: no queue pair or completion queue is left, and no call waits, since every event was acknowledged
        // when it was read.
        unsafe {
            NonNull::new(self.receives).map(|queue| (api.destroy_srq)(queue.as_ptr()));
            (api.destroy_comp_channel)(self.channel.as_ptr());
        }
    }
}

pub(super) struct CompletionQueue {
    pub raw: NonNull<sys::ibv_cq>,
    pub shared: Arc<Shared>,
    entries: usize,
    /// How many pairs' sends it has room for.
    seats: usize,
    /// Each such pair has a share of this.
    pub seated: Arc<()>,
}

// SAFETY: as for `Shared`.
unsafe impl Send for CompletionQueue {}
// SAFETY: as for `Shared`.
unsafe impl Sync for CompletionQueue {}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: as for `Shared`.
        unsafe { (self.shared.domain.device.api.destroy_cq)(self.raw.as_ptr()) };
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

pub struct Queues {
    /// Never empty.
    completions: Vec<Arc<CompletionQueue>>,
    shared: Arc<Shared>,
    posted: Slab<Slot>,
    receive_depth: usize,
    vector: c_int,
    batch: Box<[sys::ibv_wc; BATCH]>,
}

impl Queues {
    /// Makes queues for up to `receive_depth` receives, which share a queue if `may_share` and the device can.
    pub fn new(domain: Arc<Domain>, receive_depth: usize, may_share: bool, spread: usize) -> io::Result<Queues> {
        let (api, limits, vector) = (domain.device.api, domain.device.limits, domain.device.completion_vector(spread));
        let is_shared = may_share && limits.shared_depth > 0;
        let most_receives = (limits.completions / 2).min(if is_shared { limits.shared_depth } else { usize::MAX });
        let receive_depth = receive_depth.min(most_receives);
        // SAFETY: the context is open.
        let channel = made(unsafe { (api.create_comp_channel)(domain.device.context.as_ptr()) })?;
        let mut shared = Shared { channel, receives: ptr::null_mut(), domain };
        if is_shared {
            let mut wish = sys::ibv_srq_init_attr::blank();
            (wish.attr.max_wr, wish.attr.max_sge) = (receive_depth as u32, 1);
            // SAFETY: the domain is live, and `shared` keeps it so.
            shared.receives = made(unsafe { (api.create_srq)(shared.domain.raw.as_ptr(), &mut wish) })?.as_ptr();
        }
        let (shared, batch) = (Arc::new(shared), Box::new(std::array::from_fn(|_| sys::ibv_wc::blank())));
        let mut queues = Queues { completions: Vec::new(), shared, posted: Slab::new(), receive_depth, vector, batch };
        queues.add_completion_queue(receive_depth + receive_depth.max(2 * SEND_DEPTH), receive_depth)?;
        for descriptor in queues.descriptors() {
            rustix::io::ioctl_fionbio(descriptor, true)?;
        }
        Ok(queues)
    }

    fn add_completion_queue(&mut self, entries: usize, receives: usize) -> io::Result<()> {
        let (shared, vector) = (self.shared.clone(), self.vector);
        let (device, channel) = (&shared.domain.device, shared.channel.as_ptr());
        // Adapters keep one entry for themselves, and round up to a power of two.
        let entries = ((entries + 1).next_power_of_two() - 1).min(device.limits.completions);
        let seats = (entries - receives) / SEND_DEPTH;
        if seats == 0 && receives == 0 {
            return Err(io::Error::other("the device's completion queues are too small"));
        }
        let context = device.context.as_ptr();
        // SAFETY: the context and the channel are live, and the queue keeps them so.
        let raw = made(unsafe { (device.api.create_cq)(context, entries as c_int, ptr::null_mut(), channel, vector) })?;
        self.completions.push(Arc::new(CompletionQueue { raw, shared, entries, seats, seated: Arc::default() }));
        Ok(())
    }

    /// The completion queues for a new pair's sends and for its receives.
    pub(super) fn seat(&mut self) -> io::Result<[Arc<CompletionQueue>; 2]> {
        loop {
            match self.completions.iter().find(|queue| Arc::strong_count(&queue.seated) <= queue.seats) {
                Some(queue) => return Ok([queue.clone(), self.completions[0].clone()]),
                None => self.add_completion_queue(2 * self.completions[self.completions.len() - 1].entries, 0)?,
            }
        }
    }

    pub fn domain(&self) -> &Arc<Domain> {
        &self.shared.domain
    }

    pub fn receive_depth(&self) -> usize {
        self.receive_depth
    }

    pub fn shares_receives(&self) -> bool {
        !self.shared.receives.is_null()
    }

    /// Readable after a completion that was armed for, and after a device event.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        // SAFETY: both stay open for as long as `shared` lives.
        unsafe {
            [self.shared.channel.as_ref().fd, self.domain().device.context.as_ref().async_fd]
                .map(|descriptor| BorrowedFd::borrow_raw(descriptor))
        }
    }

    /// Posts to the receive queue of `pair`, or without one to the shared queue, which must exist.
    pub fn post_receive(&mut self, slot: Slot, pair: Option<&QueuePair>) -> Result<(), (Slot, io::Error)> {
        assert_eq!(pair.is_none(), self.shares_receives());
        let mut entry = slot.entry(SLOT_BYTES);
        let place = self.posted.insert(slot);
        let id = RECEIVE | place as u64;
        let mut request = sys::ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &mut entry, num_sge: 1 };
        // SAFETY: the slot stays in `posted` until its completion, and if dropped there it is deregistered first.
        done(unsafe {
            match pair {
                Some(pair) => sys::ibv_post_recv(pair.control.raw.as_ptr(), &mut request, &mut ptr::null_mut()),
                None => sys::ibv_post_srq_recv(self.shared.receives, &mut request, &mut ptr::null_mut()),
            }
        })
        .map_err(|error| (self.posted.remove(place), error))
    }

    /// Appends a batch of completions from each queue. Returns the size of a batch, unless that left them all empty.
    pub fn poll(&mut self, completions: &mut VecDeque<Completion>) -> io::Result<Option<usize>> {
        let mut is_any_left = false;
        for queue in &self.completions {
            // SAFETY: the queue is live, and `batch` has that many entries.
            let count = unsafe { sys::ibv_poll_cq(queue.raw.as_ptr(), BATCH as c_int, self.batch.as_mut_ptr()) };
            let count = usize::try_from(count).map_err(|_| io::Error::other("a completion queue cannot be read"))?;
            for entry in &self.batch[..count] {
                completions.push_back(interpret(entry, &mut self.posted, &self.shared.domain)?);
            }
            is_any_left |= count == BATCH;
        }
        Ok(is_any_left.then_some(BATCH))
    }

    /// Asks for one notice of each queue's next completion. Those already queued give none, so poll afterwards.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queues are live.
        self.completions.iter().try_for_each(|queue| done(unsafe { sys::ibv_req_notify_cq(queue.raw.as_ptr(), 0) }))
    }

    /// Takes one notice from the channel, and says whether there was one.
    pub fn take_notice(&self) -> io::Result<bool> {
        let api = self.domain().device.api;
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live and does not block.
        if unsafe { (api.get_cq_event)(self.shared.channel.as_ptr(), &mut queue, &mut context) } != 0 {
            return nothing_to_read().map(|()| false);
        }
        // SAFETY: the channel has just named this queue.
        unsafe { (api.ack_cq_events)(queue, 1) };
        Ok(true)
    }
}

fn interpret(entry: &sys::ibv_wc, posted: &mut Slab<Slot>, domain: &Domain) -> io::Result<Completion> {
    let (pair, is_receive) = (entry.qp_num, entry.wr_id & RECEIVE != 0);
    Ok(match if is_receive { posted.try_remove((entry.wr_id & !RECEIVE) as usize) } else { None } {
        slot if entry.status != sys::ibv_wc_status::IBV_WC_SUCCESS => {
            Completion::Failed { pair, why: domain.device.api.status_text(entry.status), slot }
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
    })
}

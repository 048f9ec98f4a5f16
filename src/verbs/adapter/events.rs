//! A device's asynchronous events.

use std::{io, mem::MaybeUninit};

use super::{Device, ffi::sys};

/// What a device reports outside the completion queue.
pub enum DeviceEvent {
    PairFailed(u32, &'static str),
    /// A stopped queue pair will take no more receive buffers.
    PairDrained(u32),
    /// A port's state, addresses or partitions have changed.
    PortChanged,
    /// Nothing on the device works any longer.
    Fatal(&'static str),
}

impl Device {
    /// The next device event that matters to us.
    pub fn take_event(&self) -> Option<DeviceEvent> {
        loop {
            let mut event = MaybeUninit::<sys::ibv_async_event>::zeroed();
            let event = event.as_mut_ptr();
            // SAFETY: the context is open and does not block.
            if unsafe { (self.api.get_async_event)(self.context.as_ptr(), event) } != 0 {
                return nothing_to_read().err().map(|_| DeviceEvent::Fatal("the device was removed"));
            }
            // SAFETY: the event is filled in. Its type is read as a number, since a newer library has types that the
            // enum lacks. `classify` asks for the queue pair only of events that name one, which lives until the ack.
            let meaning = unsafe {
                let kind = (&raw const (*event).event_type).cast::<u32>().read();
                let meaning = classify(kind, || (*(*event).element.qp).qp_num);
                (self.api.ack_async_event)(event);
                meaning
            };
            if meaning.is_some() {
                return meaning;
            }
        }
    }
}

/// Whether the read that has just failed merely found nothing.
pub(super) fn nothing_to_read() -> io::Result<()> {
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
        () if [
            IBV_EVENT_PORT_ACTIVE,
            IBV_EVENT_PORT_ERR,
            IBV_EVENT_LID_CHANGE,
            IBV_EVENT_GID_CHANGE,
            IBV_EVENT_PKEY_CHANGE,
        ]
        .map(is)
        .contains(&true) =>
        {
            DeviceEvent::PortChanged
        }
        () => return None,
    })
}

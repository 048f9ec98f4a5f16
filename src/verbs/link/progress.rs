//! Turns a device context's completions and device events into events for the reactor, and readies it for sleep.

use std::{fmt, mem};

use super::{
    connection::Stage,
    context::{DeviceContext, Key},
    credit::Arrival,
};
use crate::{
    proto::ConnId,
    verbs::{
        Event,
        adapter::{Completion, DeviceEvent, Slot},
    },
};

type Report<'a> = &'a mut dyn FnMut(ConnId, Event<'_>);

impl DeviceContext {
    /// Handles one batch of completions, and says whether there was anything to do.
    pub fn poll(&mut self, report: Report<'_>) -> bool {
        let emptied = self.failure.is_some()
            || self.buffers.queues.poll(&mut self.completions).unwrap_or_else(|error| {
                self.fail_device(error);
                true
            });
        self.polled += if emptied { self.buffers.most_completions() } else { self.completions.len() } as u64;
        let has_work = !self.completions.is_empty() || !self.failed.is_empty() || self.has_slot_to_give();
        if has_work {
            self.work(report);
        }
        if self.retired.iter().any(|retired| retired.horizon.is_some()) {
            self.destroy_retired();
        }
        has_work
    }

    fn has_slot_to_give(&self) -> bool {
        !self.short_of_slots.is_empty() && !self.buffers.send.free.is_empty()
    }

    fn work(&mut self, report: Report<'_>) {
        while let Some(completion) = self.completions.pop_front() {
            let key = self.complete(completion, report);
            if !self.stirred.contains(&key) {
                self.stirred.push_back(key);
            }
        }
        // Those that have waited for a slot go first.
        while self.has_slot_to_give()
            && let Some(key) = self.short_of_slots.pop_front()
        {
            self.attend(key, report);
        }
        while let Some(key) = self.stirred.pop_front() {
            self.attend(key, report);
        }
        while let Some((key, _)) = self.failed.pop_front_if(|(_, horizon)| *horizon <= self.polled) {
            self.report_failure(key, report);
        }
    }

    fn complete(&mut self, completion: Completion, report: Report<'_>) -> Key {
        match completion {
            Completion::Received { pair, slot, len, note } => {
                if let Err(fault) = self.receive(Key(pair), &slot[..len], note, report) {
                    self.fail(Key(pair), format_args!("the peer broke the protocol: {fault}"));
                }
                self.repost(slot);
                Key(pair)
            }
            Completion::Finished { pair, sequence } => {
                if let Some(connection) = self.connections.get_mut(&Key(pair)) {
                    connection.pair.finish(sequence, &mut self.buffers.send.free);
                }
                Key(pair)
            }
            Completion::Failed { pair, why, slot } => {
                slot.into_iter().for_each(|slot| self.repost(slot));
                self.fail(Key(pair), format_args!("a transfer failed ({why})"));
                Key(pair)
            }
        }
    }

    fn receive(&mut self, key: Key, bytes: &[u8], note: Option<u32>, report: Report<'_>) -> Result<(), &'static str> {
        let Some(connection) = self.connections.get_mut(&key) else { return Ok(()) };
        let arrival = connection.credits.arrive(note.ok_or("it sent a message with no note")?)?;
        if let (Arrival::Stream { starved }, Stage::Attached(conn)) = (arrival, &connection.stage) {
            report(*conn, Event::Bytes(bytes));
            self.buffers.adapt(&mut connection.credits, starved);
        }
        Ok(())
    }

    fn repost(&mut self, slot: Slot) {
        if let Err(error) = self.buffers.queues.post_receive(slot) {
            self.fail_device(format_args!("cannot post a receive: {error}"));
        }
    }

    /// Posts what is due on a connection, and reports what it has come to.
    fn attend(&mut self, key: Key, report: Report<'_>) {
        self.advance(key);
        let Some(connection) = self.connections.get_mut(&key) else { return };
        if let Stage::Attached(conn) = connection.stage {
            while let Some(event) = connection.take_transfer(&mut self.buffers.send) {
                report(conn, event);
            }
            if connection.is_blocked && connection.has_room(&self.buffers.send) {
                connection.is_blocked = false;
                report(conn, Event::Room);
            } else if connection.is_blocked {
                self.wait_for_slot(key);
            }
        } else if connection.pair.is_idle()
            && matches!(connection.stage, Stage::Proving { is_sent: true, .. })
            && let Stage::Proving { verdict, .. } = mem::replace(&mut connection.stage, Stage::Waiting)
        {
            let _ = verdict.send(Ok(()));
        }
    }

    fn report_failure(&mut self, key: Key, report: Report<'_>) {
        let Some(connection) = self.connections.get_mut(&key) else { return };
        let failure = connection.failure.as_deref().unwrap_or_default();
        match mem::replace(&mut connection.stage, Stage::Waiting) {
            Stage::Attached(conn) => report(conn, Event::Lost(failure)),
            Stage::Proving { verdict, .. } => drop(verdict.send(Err(failure.to_owned()))),
            Stage::Connecting(_) | Stage::Waiting => {}
        }
    }

    fn fail_device(&mut self, why: impl fmt::Display) {
        for key in self.connections.keys().copied().collect::<Vec<_>>() {
            self.fail(key, &why);
        }
        self.failure.get_or_insert_with(|| why.to_string());
    }

    pub fn arm(&mut self) {
        if !mem::replace(&mut self.is_armed, true)
            && let Err(error) = self.buffers.queues.arm()
        {
            self.fail_device(format_args!("cannot arm the completion queue: {error}"));
        }
    }

    /// The completion channel is readable. One notice comes for each arming.
    pub fn take_notice(&mut self) {
        match self.buffers.queues.take_notice() {
            Ok(noticed) => self.is_armed &= !noticed,
            Err(_) => self.fail_device("the device was removed"),
        }
    }

    pub fn take_device_events(&mut self) {
        while let Some(event) = self.buffers.queues.take_event() {
            match event {
                DeviceEvent::PairFailed(pair, why) => self.fail(Key(pair), why),
                DeviceEvent::PairDrained(pair) => self.note_drained(pair),
                // Connections ride out a short break by their retries, and fail by themselves after a long one.
                DeviceEvent::PortChanged => self.is_port_stale = true,
                DeviceEvent::Fatal(why) => return self.fail_device(why),
            }
        }
    }

    fn note_drained(&mut self, pair: u32) {
        // The event also comes when a pair has stopped by itself.
        self.fail(Key(pair), "the queue pair failed");
        let horizon = self.horizon();
        if let Some(connection) = self.connections.get_mut(&Key(pair)) {
            connection.is_drained = true;
        } else if let Some(retired) = self.retired.iter_mut().find(|retired| retired.pair.number() == pair) {
            retired.horizon = Some(horizon);
        }
    }
}

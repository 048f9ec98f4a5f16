//! Turns a device context's completions and device events into its queue pairs' events, and readies it for sleep.

use std::{fmt, mem};

use super::{
    connection::{PairEvent, Stage},
    context::{DeviceContext, Key},
    credit::Arrival,
    rails::ChannelId,
};
use crate::verbs::{
    adapter::{Completion, DeviceEvent, Direction, Slot},
    stats::Counts,
};

type Report<'a> = &'a mut dyn FnMut(ChannelId, PairEvent<'_>);

impl DeviceContext {
    /// Handles one batch of completions, and says whether there was anything to do.
    pub fn poll(&mut self, report: Report<'_>) -> bool {
        let polled = if self.failure.is_none() { self.buffers.queues.poll(&mut self.completions) } else { Ok(None) };
        let batch = polled.map_err(|error| self.fail_device(error)).ok().flatten();
        self.polled += batch.unwrap_or(self.buffers.most_completions()) as u64;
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
        self.free_probe_slot();
    }

    fn complete(&mut self, completion: Completion, report: Report<'_>) -> Key {
        match completion {
            Completion::Received { pair, slot, len, note } => {
                let is_kept = self.receive(Key(pair), &slot[..len], note, report).unwrap_or_else(|fault| {
                    self.fail(Key(pair), format_args!("the peer broke the protocol: {fault}"));
                    false
                });
                self.recycle(slot, is_kept.then_some(Key(pair)));
                Key(pair)
            }
            Completion::Finished { pair, sequence } => {
                if let Some(connection) = self.connections.get_mut(&Key(pair)) {
                    connection.pair.finish(sequence, &mut self.buffers.send.free);
                }
                Key(pair)
            }
            Completion::Failed { pair, why, slot } => {
                slot.into_iter().for_each(|slot| self.recycle(slot, None));
                self.fail(Key(pair), format_args!("a transfer failed ({why})"));
                Key(pair)
            }
        }
    }

    /// Says whether the message's buffer stays promised to the pair.
    fn receive(&mut self, key: Key, bytes: &[u8], note: Option<u32>, report: Report<'_>) -> Result<bool, &'static str> {
        let Some(connection) = self.connections.get_mut(&key) else { return Ok(false) };
        let arrival = connection.credits.arrive(note.ok_or("it sent a message with no note")?)?;
        let (Arrival::Stream { starved }, Stage::Attached(id)) = (arrival, &connection.stage) else { return Ok(true) };
        Counts::add(&self.buffers.queues.domain().counts.received_bytes, bytes.len());
        report(*id, PairEvent::Bytes(bytes));
        Ok(connection.failure.is_some() || self.buffers.adapt(&mut connection.credits, starved, &connection.pair))
    }

    fn recycle(&mut self, slot: Slot, keeper: Option<Key>) {
        let connection = keeper.and_then(|key| self.connections.get(&key)).filter(|it| it.failure.is_none());
        let Err(error) = self.buffers.recycle(slot, connection.map(|connection| &connection.pair)) else { return };
        match keeper.filter(|_| !self.buffers.queues.shares_receives()) {
            // Some providers refuse this for a pair that has just failed.
            Some(key) => self.fail(key, format_args!("cannot post a receive: {error}")),
            None => self.fail_device(format_args!("cannot post a receive: {error}")),
        }
    }

    /// Posts what is due on a connection, and reports what it has come to.
    fn attend(&mut self, key: Key, report: Report<'_>) {
        self.advance(key);
        let Some(connection) = self.connections.get_mut(&key) else { return };
        if let Stage::Attached(id) = connection.stage {
            while let Some((purpose, transfer)) = connection.take_transfer() {
                let Counts { received_bytes, sent_bytes, .. } = &*self.buffers.queues.domain().counts;
                Counts::add(
                    if transfer.direction == Direction::Read { received_bytes } else { sent_bytes },
                    transfer.len,
                );
                report(id, PairEvent::Moved(purpose, transfer));
            }
            if connection.is_blocked && connection.has_room(&self.buffers.send) {
                connection.is_blocked = false;
                report(id, PairEvent::Room);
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
            Stage::Attached(id) => report(id, PairEvent::Lost(failure)),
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
        while let Some(event) = self.domain().device.take_event() {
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

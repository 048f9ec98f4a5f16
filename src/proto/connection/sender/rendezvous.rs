//! The sender's side of a rendezvous: what the receiver may answer to an offer, and how an offer is taken back.

use std::ops::RangeInclusive;

use super::{LinkWork, Sender, Shared};
use crate::memory::Payload;
use crate::proto::connection::send::{Body, Send, SendState};
use crate::proto::fault::Fault;
use crate::proto::ids::SendId;
use crate::proto::link::Links;
use crate::proto::output::{Deferred, Owner};
use crate::proto::wire::{Frame, Remote, Version};
use crate::{Error, Result};

impl Sender {
    /// The send of an open offer; `None` if that was withdrawn.
    fn offered(&self, id: u64, frame: &str) -> Result<Option<SendId>, Fault> {
        self.offers.get(&id).map(|offer| offer.send).ok_or_else(|| Fault::stray(frame, id))
    }

    pub fn on_pull(&mut self, shared: &mut Shared, id: u64, registered: bool, keep: bool) -> Result<(), Fault> {
        let Some(key) = self.offered(id, "a pull")? else { return Ok(()) };
        let send = &mut shared.sends[key];
        let offered_at = send.offered_at.take();
        send.state = match (&send.state, registered) {
            (SendState::Registered, true) if offered_at.is_some() => {
                self.post(&mut shared.out, &Frame::Registered { id, remote: offered_at });
                SendState::Registered
            }
            (SendState::Offered, false) => {
                self.bulk.push_back(key);
                SendState::Pulled
            }
            (SendState::Offered, true) => {
                self.link_work.push(LinkWork::Register(id));
                SendState::Registering
            }
            (SendState::Registered, false) => {
                self.link_work.push(LinkWork::Recall(id));
                SendState::Registering
            }
            _ => return Err(Fault::stray("a pull", id)),
        };
        send.kept = keep;
        self.forget_cancelled(send);
        self.mark_dirty(&mut shared.out);
        Ok(())
    }

    pub fn on_done(&mut self, shared: &mut Shared, id: u64) -> Result<(), Fault> {
        let expected = |send: &Send| match send.state {
            SendState::Offered => send.kept,
            ref state => matches!(state, SendState::Registered),
        };
        let Some(key) = self.offered(id, "an acknowledgement")? else { return self.forget_withdrawn(shared, id, true) };
        shared.sends[key].offered_at = None;
        self.on_answer(shared, (id, key), "an acknowledgement", expected, |_| Ok(()))
    }

    /// `result_in` says what the refusal means for a send in a context.
    pub fn on_refuse(
        &mut self,
        shared: &mut Shared,
        id: u64,
        result_in: impl FnOnce(u64) -> Result<()>,
    ) -> Result<(), Fault> {
        let expected = |send: &Send| match send.state {
            SendState::Registered => send.kept || send.offered_at.is_some(),
            ref state => matches!(state, SendState::Offered),
        };
        let Some(key) = self.offered(id, "a refusal")? else { return self.forget_withdrawn(shared, id, false) };
        self.on_answer(shared, (id, key), "a refusal", expected, result_in)
    }

    /// The receiver's last word on an offer that was withdrawn.
    fn forget_withdrawn(&mut self, shared: &mut Shared, id: u64, taken: bool) -> Result<(), Fault> {
        if self.offers[&id].is_with_link {
            self.link_work.push(LinkWork::Release { id, taken });
            self.mark_dirty(&mut shared.out);
        }
        self.close_offer(shared, id);
        self.resume(&mut shared.out);
        Ok(())
    }

    /// The receiver's last word on an offer.
    fn on_answer(
        &mut self,
        shared: &mut Shared,
        (id, key): (u64, SendId),
        frame: &str,
        expected: impl FnOnce(&Send) -> bool,
        result_in: impl FnOnce(u64) -> Result<()>,
    ) -> Result<(), Fault> {
        let send = &shared.sends[key];
        if !expected(send) {
            return Err(Fault::stray(frame, id));
        }
        let result = result_in(send.envelope.context);
        if let SendState::Registered = send.state {
            let taken = send.offered_at.is_none();
            self.traffic.zero_copy += u64::from(taken && result.is_ok());
            self.link_work.push(LinkWork::Release { id, taken });
            self.mark_dirty(&mut shared.out);
        }
        self.finish(shared, key, result);
        Ok(())
    }

    pub(super) fn run_link_work(&mut self, shared: &mut Shared, links: &mut impl Links) {
        for work in std::mem::take(&mut self.link_work) {
            let send_of = |id| self.offers[&id].send.expect("a send that is being registered is not withdrawn");
            match work {
                LinkWork::Release { id, taken } => {
                    shared.out.deferred.extend(links.deregister(self.conn, id, taken).map(Deferred::Drop));
                }
                LinkWork::Register(id) => {
                    let send = &mut shared.sends[send_of(id)];
                    let remote = self.register(links, id, send);
                    if !matches!(send.state, SendState::Registering) {
                        self.post(&mut shared.out, &Frame::Registered { id, remote });
                    }
                }
                LinkWork::Recall(id) => {
                    let (key, payload) = (send_of(id), links.deregister(self.conn, id, false));
                    let send = &mut shared.sends[key];
                    send.body = Body::Owned(payload.expect("a link returns what the other end declined"));
                    send.state = SendState::Pulled;
                    self.bulk.push_back(key);
                }
            }
        }
    }

    /// Gives the link the payload of the offer `id`, unless either declines.
    pub(super) fn register(&self, links: &mut impl Links, id: u64, send: &mut Send) -> Option<Remote> {
        let registered = match std::mem::take(&mut send.body) {
            // The link would hold a kept message until a receive takes it, which may be never.
            Body::Owned(payload) if !(send.kept && send.is_borrowed) => {
                links.register(self.conn, id, payload).map_err(Body::Owned)
            }
            other => Err(other),
        };
        let remote = registered.map_err(|body| send.body = body);
        send.state = match remote {
            Ok(Some(_)) => SendState::Registered,
            Ok(None) => SendState::Registering,
            Err(()) => SendState::Offered,
        };
        remote.ok().flatten()
    }

    /// A registration that took a while has ended.
    pub fn on_registered(&mut self, shared: &mut Shared, id: u64, outcome: Result<Remote, Payload>) {
        // The connection may have ended meanwhile.
        let Some(send) = self.offers.get(&id).and_then(|offer| offer.send).map(|key| &mut shared.sends[key]) else {
            return shared.out.deferred.extend(outcome.err().map(Deferred::Drop));
        };
        let remote = outcome.map_err(|payload| send.body = Body::Owned(payload)).ok();
        send.state = if remote.is_some() { SendState::Registered } else { SendState::Offered };
        self.post(&mut shared.out, &Frame::Registered { id, remote });
    }

    /// Ends a send early, if the receiver is not known to be getting its bytes just now. Says whether it did.
    pub fn withdraw(&mut self, shared: &mut Shared, key: SendId, result: Result<()>) -> bool {
        let send = &mut shared.sends[key];
        let is_with_link = send.offered_at.is_some();
        match (&send.state, send.offer) {
            (SendState::Queued, _) => {}
            (state, Some(id))
                if self.version >= Version::V2 && (is_with_link || matches!(state, SendState::Offered)) =>
            {
                send.offer = None;
                self.offers.entry(id).and_modify(|offer| (offer.send, offer.is_with_link) = (None, is_with_link));
                self.post(&mut shared.out, &Frame::Withdraw { id });
            }
            _ => return false,
        }
        self.finish(shared, key, result);
        true
    }

    /// Withdraws the sends in these contexts, with `error` for their futures. Those that are under way go on, from
    /// memory of their own, and no collective hears of them again.
    pub fn withdraw_all(&mut self, shared: &mut Shared, contexts: &RangeInclusive<u64>, error: &Error) {
        for key in self.queues.unfinished(&shared.sends, contexts) {
            let send = &mut shared.sends[key];
            if let Owner::Collective(..) = send.owner {
                send.owner = Owner::Nobody;
            }
            if !self.withdraw(shared, key, Err(error.clone()))
                && let body @ Body::Lent(_) = &mut shared.sends[key].body
            {
                *body = Body::Owned(body.run_at(0).into());
            }
        }
    }

    /// As [`Sender::withdraw_all`], but the futures of the sends that go on fail now too.
    pub fn fail_at_once(&mut self, shared: &mut Shared, contexts: &RangeInclusive<u64>, error: &Error) {
        self.withdraw_all(shared, contexts, error);
        for key in self.queues.unfinished(&shared.sends, contexts).into_iter().chain(self.draining.iter().copied()) {
            let send = &mut shared.sends[key];
            if contexts.contains(&send.envelope.context) && matches!(send.owner, Owner::Future | Owner::Parked(_)) {
                send.overtaken_by = Some(error.clone());
                shared.out.wake(send.owner);
            }
        }
    }

    /// The call that this send carries was given up after its offer had left. It may yet be pulled, unless the bytes of
    /// such calls come to more than `most_bytes`: the receiver may be stopped, and unable to refuse them.
    pub fn keep_cancelled(&mut self, shared: &mut Shared, key: SendId, most_bytes: usize) {
        let send = &shared.sends[key];
        if self.version < Version::V2 || !matches!(send.state, SendState::Offered) {
            return;
        }
        self.cancelled.insert(send.sequence, key);
        self.cancelled_bytes += send.len;
        while self.cancelled_bytes > most_bytes
            && let Some((_, &oldest)) = self.cancelled.first_key_value()
        {
            self.withdraw(shared, oldest, Ok(()));
        }
    }

    pub(super) fn forget_cancelled(&mut self, send: &Send) {
        if self.cancelled.remove(&send.sequence).is_some() {
            self.cancelled_bytes -= send.len;
        }
    }
}

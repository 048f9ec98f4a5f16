//! Runs the first call of a group's queue by its plan, as the engine reports on its messages.

use super::{Computed, DeferredWork, Entry, Outcome, Runner};
use crate::collectives::board::Formation;
use crate::collectives::call::Call;
use crate::collectives::execution::{Progress, malformed};
use crate::collectives::port::EnginePort;
use crate::collectives::signature::Signature;
use crate::proto::{Engine, Event, GroupId, Links};
use crate::{Error, ErrorKind};

/// The call whose plan the group's execution follows.
fn running<'a>(formation: &'a mut Option<Box<Formation>>, first: &'a mut Entry) -> &'a mut Call {
    formation.as_mut().map_or(&mut first.call, |formation| &mut formation.call)
}

impl Runner {
    /// Says whether the first call of the queue has ended, as [`Runner::advance`] does.
    #[inline(never)]
    pub(super) fn begin_plan(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId) -> bool {
        let group = &mut self.groups[id];
        let call = running(&mut group.formation, &mut self.calls[group.queue[0]]);
        group.vector = call.vector.take();
        group.execution.begin(call, group.vector.as_ref().map_or(0, |it| it.as_slice().len()), &group.member);
        self.advance(engine, links, id)
    }

    /// Takes the plan as far as it goes.
    fn advance(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId) -> bool {
        let super::Group { member, context, queue, execution, vector, formation, .. } = &mut self.groups[id];
        let (key, is_forming) = (queue[0], formation.is_some());
        let call = running(formation, &mut self.calls[key]);
        let (is_halted, signature) = (engine.is_halted(id), call.signature);
        let mut port = EnginePort { engine, links, group: id, context: *context, signature, vector, is_halted };
        match execution.advance(call, member, &mut port) {
            Ok(Progress::Waiting) => {}
            Ok(Progress::Compute(computation)) => self.deferred.push(DeferredWork::Compute(id, key, computation)),
            Ok(Progress::Finished) if is_forming => return self.advance_formation(engine, links, id),
            Ok(Progress::Finished) => {
                call.vector = vector.take();
                queue.pop_front();
                self.end(engine, id, key, Ok(()));
                return true;
            }
            Err(error) => self.fail(engine, id, |_, _| error),
        }
        false
    }

    /// Goes on after the running call has got further.
    fn go_on(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId) {
        if !self.groups[id].execution.is_waiting() && self.advance(engine, links, id) {
            self.run_queue(engine, links, id);
        }
    }

    /// Acts on all that the engine has to report.
    #[inline]
    pub fn drain(&mut self, engine: &mut Engine, links: &mut impl Links) {
        while let Some((group, event)) = engine.output_mut().events.pop_front() {
            self.handle(engine, links, group, event);
        }
    }

    fn handle(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId, event: Event) {
        // A group whose making failed never had calls.
        let Some(group) = self.groups.get_mut(id) else { return };
        match event {
            Event::Sent => {
                group.execution.sent();
                self.go_on(engine, links, id);
            }
            Event::Received(step, storage) => {
                match group.execution.received(
                    running(&mut group.formation, &mut self.calls[group.queue[0]]),
                    step,
                    storage,
                ) {
                    Ok(()) => self.go_on(engine, links, id),
                    Err(error) => self.fail(engine, id, |_, _| error),
                }
            }
            rare => self.handle_rare(engine, links, id, rare),
        }
    }

    #[cold]
    fn handle_rare(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId, event: Event) {
        let group = &mut self.groups[id];
        match event {
            Event::Differs { from, signature } => self.fail(engine, id, |entry, member| match Signature(signature) {
                theirs if theirs == entry.call.signature => malformed(from),
                theirs => entry.call.signature.mismatch(entry.number, member.rank, theirs, from),
            }),
            Event::Failed(error) => self.fail(engine, id, |_, _| error),
            Event::Halted(error) => {
                (group.execution, group.vector, group.formation) = Default::default();
                group.shuffles.on_halted();
                self.watched.retain(|&watched| watched != id);
                while let Some(key) = self.groups[id].queue.pop_front() {
                    self.end(engine, id, key, Err(error.clone()));
                }
            }
            Event::Agreed(decision) => self.end_agreement(engine, id, decision),
            event @ (Event::Departed(_) | Event::Ended(_) | Event::WindowMail | Event::Accessed(..))
                if group.window.is_some() =>
            {
                self.handle_window_event(engine, links, id, event);
            }
            Event::Ended(_) => group.shuffles.wake_all(engine),
            Event::WindowMail | Event::Accessed(..) => unreachable!("the group serves no window"),
            Event::Departed(rank) => group.shuffles.on_departure(engine, rank),
            Event::Note { from, words, body } => group.shuffles.on_note(engine, links, from, words, &body),
            Event::Sent | Event::Received(..) => unreachable!("these are not rare"),
        }
    }

    /// Goes on after deferred work, unless what it was for has failed meanwhile.
    pub fn resume(&mut self, engine: &mut Engine, links: &mut impl Links, Computed(id, outcome): Computed) {
        let (call, result) = match outcome {
            Outcome::Vector(call, result) => (call, result),
            Outcome::Answer(answer) => return self.resume_window(engine, links, id, answer),
        };
        let Some(group) = self.groups.get_mut(id).filter(|group| group.queue.front() == Some(&call)) else { return };
        match result {
            Ok(vector) => {
                group.vector = Some(vector);
                self.go_on(engine, links, id);
            }
            Err(panic) => self.fail(engine, id, |_, member| {
                let text = format!("the reduction's function panicked on rank {}: {panic}", member.rank);
                Error::new(ErrorKind::InvalidInput, text).with_rank(member.rank)
            }),
        }
    }
}

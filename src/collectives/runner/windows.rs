//! Joins each window's service to the engine's events, and to the barrier that closes it.

use super::{DeferredWork, Runner, State};
use crate::collectives::signature::Kind;
use crate::collectives::window::{Answer, Service};
use crate::proto::{Engine, Event, GroupId, Links, Owner};

impl Runner {
    /// The window that the group serves.
    pub fn window(&mut self, id: GroupId) -> &mut Service {
        self.groups[id].window.as_mut().expect("the group serves a window")
    }

    /// Starts to close the window, unless that has happened.
    pub fn close_window(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId) {
        self.window(id).close();
        self.advance_window(engine, links, id);
    }

    pub(super) fn handle_window_event(
        &mut self,
        engine: &mut Engine,
        links: &mut impl Links,
        id: GroupId,
        event: Event,
    ) {
        // First, since a rank's last answers come before its departure.
        self.advance_window(engine, links, id);
        match event {
            Event::Accessed(number, bytes) => self.window(id).handle_accessed(engine, links, number, bytes),
            Event::Departed(rank) => self.window(id).handle_departure(engine, links, rank),
            Event::Ended(error) => self.window(id).end(engine, links, error),
            _ => return,
        }
        self.advance_window(engine, links, id);
    }

    pub(super) fn resume_window(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId, answer: Answer) {
        if let Some(window) = self.groups.get_mut(id).and_then(|group| group.window.as_mut()) {
            window.answer(engine, links, answer);
        }
    }

    fn advance_window(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId) {
        if let Some(order) = self.window(id).serve(engine, links) {
            self.deferred.push(DeferredWork::Access(id, Box::new(order)));
        }
        if !self.window(id).take_barrier() {
            return;
        }
        let barrier = self.groups[id].member.meeting(Kind::WindowClose);
        match self.enqueue(engine, id, barrier, State::Unfinished, Owner::Nobody) {
            Ok((barrier, _)) => _ = self.begin(engine, links, id, barrier),
            Err(error) => self.window(id).handle_closed(engine, Err(error)),
        }
    }
}

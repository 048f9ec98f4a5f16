//! Gives groups their boards, and runs the first call of a group's queue on its board.
//!
//! A board raises no event. The runner's holder calls [`Runner::poll_boards`] in every pass while any is watched, and
//! [`Runner::arm_boards`] before it sleeps.

use super::{DeferredWork, Entry, Runner};
use crate::collectives::board::{Board, Formation, Formed, Segments, Sight};
use crate::proto::wire::context;
use crate::proto::{Engine, GroupId, Links, Unfinished};

/// A worker's further groups do without, since a process can have only so many mappings.
const MOST_BOARDS: usize = 256;

impl Runner {
    /// Frees the boards of groups that are gone.
    pub fn trim(&mut self, engine: &Engine) {
        self.with_boards.retain(|&id| {
            let Some(group) = self.groups.get_mut(id) else { return false };
            group.board.take_if(|_| !engine.has_group(id));
            group.board.is_some() || group.formation.is_some()
        });
    }

    fn segments_for(&self, id: GroupId) -> Option<&'static dyn Segments> {
        self.segments.filter(|_| self.with_boards.contains(&id))
    }

    /// This and the next say whether the first call of the queue has ended.
    #[cold]
    pub(super) fn form_board(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId) -> bool {
        self.trim(engine);
        if self.with_boards.len() < MOST_BOARDS {
            self.with_boards.push(id);
        }
        let (segments, group) = (self.segments_for(id), &mut self.groups[id]);
        group.formation = Some(Formation::begin(self.calls[group.queue[0]].call.signature, &group.member, segments));
        self.begin_plan(engine, links, id)
    }

    #[cold]
    pub(super) fn advance_formation(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId) -> bool {
        let (segments, group) = (self.segments_for(id), &mut self.groups[id]);
        let (mut formation, vector) = group.formation.take().zip(group.vector.take()).expect("a stage has ended");
        match formation.advance(vector, &group.member, segments) {
            Formed::NotYet => group.formation = Some(formation),
            Formed::Never => {}
            Formed::Everywhere(segment) => {
                let system = segments.expect("the segment came from there");
                group.board =
                    Some(Board::new(system, segment, &group.member, |rank| engine.has_exchanged(group.context, rank)));
                let first = group.queue[0];
                return self.begin(engine, links, id, first);
            }
        }
        self.begin_plan(engine, links, id)
    }

    /// `None` if the call goes on waiting for posts, and otherwise whether it has ended.
    #[inline(always)]
    pub(super) fn act_on_sight(
        &mut self,
        engine: &mut Engine,
        links: &mut impl Links,
        id: GroupId,
        sight: Sight,
    ) -> Option<bool> {
        match sight {
            Sight::Incomplete => (engine.has_departures(id) && self.fail_if_deserted(engine, id)).then_some(false),
            _ => self.end_round(engine, links, id, sight),
        }
    }

    #[inline(never)]
    fn end_round(&mut self, engine: &mut Engine, links: &mut impl Links, id: GroupId, sight: Sight) -> Option<bool> {
        let super::Group { board, member, context, queue, .. } = &mut self.groups[id];
        let (board, key) = (board.as_mut().expect("the call was posted"), queue[0]);
        let Entry { call, number, .. } = &mut self.calls[key];
        self.bytes_on_boards += 1;
        let woken = board.take_sleepers().inspect(|&rank| engine.nudge(*context, rank)).count();
        let outcome = match sight {
            Sight::Complete => call.conclude(board, member),
            // The frames that wake the others leave first, so that all copy at once.
            Sight::Pieces if woken > 0 => return None,
            Sight::Pieces => {
                self.bytes_on_boards += board.share_bytes as u64;
                match board.take_pieces(call, member) {
                    Ok(false) => {
                        self.deferred.extend(board.refusal.take().map(DeferredWork::LogRefusal));
                        board.go_on(call, member);
                        return None;
                    }
                    outcome => outcome.map(drop),
                }
            }
            Sight::Differs(rank) => Err(call.signature.mismatch(*number, member.rank, board.signature_of(rank), rank)),
            Sight::Long | Sight::Incomplete => {
                board.leave_to_plan();
                return Some(self.begin_plan(engine, links, id));
            }
        };
        if let Err(error) = outcome {
            self.fail(engine, id, |_, _| error);
            return Some(false);
        }
        queue.pop_front();
        self.end(engine, id, key, Ok(()));
        Some(true)
    }

    /// Fails the running call if a rank has left without posting it, and says whether it did.
    #[cold]
    fn fail_if_deserted(&mut self, engine: &mut Engine, id: GroupId) -> bool {
        let mut missing = self.groups[id].board.iter().flat_map(Board::missing);
        let error = missing.find_map(|rank| engine.departure(id, rank));
        error.map(|error| self.fail(engine, id, |_, _| error)).is_some()
    }

    #[inline(always)]
    pub fn watches_boards(&self) -> bool {
        !self.watched.is_empty()
    }

    /// Roughly. It grows with every round.
    #[inline(always)]
    pub fn bytes_on_boards(&self) -> u64 {
        self.bytes_on_boards
    }

    #[inline(always)]
    pub fn poll_boards(&mut self, engine: &mut Engine, links: &mut impl Links) {
        self.look_at_boards(engine, links, Board::wake_up);
    }

    /// Has the other ranks send a frame when there is more to see; `false` if there was some already.
    pub fn arm_boards(&mut self, engine: &mut Engine, links: &mut impl Links) -> bool {
        !self.look_at_boards(engine, links, Board::fall_asleep)
    }

    /// Says whether any call got further.
    #[inline(always)]
    fn look_at_boards(&mut self, engine: &mut Engine, links: &mut impl Links, prepare: fn(&mut Board)) -> bool {
        let mut has_moved = false;
        // Backwards, so that the groups which are removed or added meanwhile disturb none that is still to come.
        for at in (0..self.watched.len()).rev() {
            let id = self.watched[at];
            let board = self.groups[id].board.as_mut().expect("only boards are watched");
            prepare(board);
            let sight = board.look();
            if let Some(has_ended) = self.act_on_sight(engine, links, id, sight) {
                self.watched.swap_remove(at);
                if has_ended {
                    self.run_queue(engine, links, id);
                }
                has_moved = true;
            }
            has_moved |= sight == Sight::Pieces;
        }
        has_moved
    }

    /// A receive for each post that is waited for.
    pub(super) fn awaited_posts(&self, engine: &Engine) -> Vec<Unfinished> {
        let of_group = |&id: &GroupId| {
            let group = &self.groups[id];
            let signature = self.calls[group.queue[0]].call.signature.0;
            let missing = group.board.iter().flat_map(Board::missing);
            missing.map(move |rank| engine.awaited(id, rank, context::COLLECTIVES, signature, "has no match"))
        };
        self.watched.iter().flat_map(of_group).collect()
    }
}

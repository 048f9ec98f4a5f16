//! A plan while it is being written, and the checking messages that complete it.

use super::{Contents, Direction, Merge, Placement, Plan, Sharing, Span, Step};

pub(super) struct ScheduleBuilder {
    pub rank: usize,
    pub size: usize,
    /// The round that steps are added to. Every rank advances it alike, whether or not it takes part.
    pub round: usize,
    steps: Vec<(usize, Step)>,
    bundles: Vec<Vec<u32>>,
}

/// 1, 2, 4 and so on, below `size`: the distances of the dissemination pattern, and the levels of a binomial tree.
pub(super) fn distances(size: usize) -> impl DoubleEndedIterator<Item = usize> + ExactSizeIterator {
    (0..size.next_power_of_two().trailing_zeros()).map(|level| 1 << level)
}

impl ScheduleBuilder {
    pub fn new(rank: usize, size: usize) -> ScheduleBuilder {
        ScheduleBuilder { rank, size, round: 0, steps: Vec::new(), bundles: Vec::new() }
    }

    pub fn ahead(&self, distance: usize) -> usize {
        (self.rank + distance) % self.size
    }

    pub fn behind(&self, distance: usize) -> usize {
        (self.rank + self.size - distance) % self.size
    }

    pub fn send(&mut self, to: usize, contents: Contents) {
        self.add(Direction::Send, to, contents);
    }

    pub fn receive(&mut self, from: usize, contents: Contents) {
        self.add(Direction::Receive, from, contents);
    }

    pub fn send_span(&mut self, to: usize, span: Span) {
        self.send(to, Contents::Span(span, Placement { merge: Merge::Replace, shared_with: Sharing::Nothing }));
    }

    pub fn receive_span(&mut self, from: usize, span: Span, merge: Merge) {
        self.receive(from, Contents::Span(span, Placement { merge, shared_with: Sharing::Nothing }));
    }

    pub fn bundle(&mut self, slots: impl IntoIterator<Item = usize>) -> Contents {
        self.bundles.push(slots.into_iter().map(|slot| slot as u32).collect());
        Contents::Bundle(self.bundles.len() as u32 - 1)
    }

    fn add(&mut self, direction: Direction, peer: usize, contents: Contents) {
        self.steps.push((self.round, Step { peer: peer as u32, direction, contents, ends_round: false }));
    }

    /// Completes the second plan of a call.
    pub fn already_checked(self) -> Plan {
        self.finish(0)
    }

    /// Completes an algorithm in which every rank's result depends on every rank anyway.
    pub fn check_neighbours(self) -> Plan {
        self.finish(1)
    }

    /// Completes an algorithm in which some rank would otherwise not hear from all.
    pub fn check_everyone(self) -> Plan {
        self.finish(usize::MAX)
    }

    /// Lays the first `rounds` rounds of the dissemination pattern over the plan, with an empty message wherever the
    /// algorithm has none of its own between the pair.
    fn finish(mut self, rounds: usize) -> Plan {
        for (round, distance) in distances(self.size).take(rounds).enumerate() {
            self.round = round;
            for pair in [(Direction::Send, self.ahead(distance)), (Direction::Receive, self.behind(distance))] {
                if !self.steps.iter().any(|(at, step)| *at == round && (step.direction, step.peer as usize) == pair) {
                    self.add(pair.0, pair.1, Contents::Check);
                }
            }
        }
        self.steps.sort_by_key(|(round, step)| (*round, step.direction));

        let mut steps = Vec::with_capacity(self.steps.len());
        for round in self.steps.chunk_by(|a, b| a.0 == b.0) {
            for (index, &(_, mut step)) in round.iter().enumerate() {
                if let (Direction::Receive, Contents::Span(span, placement)) = (step.direction, &mut step.contents) {
                    let others = round.iter().enumerate().filter(|(other, _)| *other != index);
                    placement.shared_with = sharing(*span, others.map(|(_, (_, step))| step));
                }
                steps.push(Step { ends_round: index + 1 == round.len(), ..step });
            }
        }
        Plan { steps, bundles: self.bundles }
    }
}

fn sharing<'a>(span: Span, others: impl Iterator<Item = &'a Step>) -> Sharing {
    let touching = others.filter(|other| matches!(other.contents, Contents::Span(theirs, _) if theirs.overlaps(span)));
    match touching.map(|other| other.direction).max() {
        None => Sharing::Nothing,
        Some(Direction::Send) => Sharing::Sends,
        Some(Direction::Receive) => Sharing::Receives,
    }
}

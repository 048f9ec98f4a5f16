//! A plan while it is being written, and the checking messages that complete it.

use super::{Cargo, Direction, Landing, Merge, Plan, Sharing, Span, Step};

pub(super) struct Draft {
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

impl Draft {
    pub fn new(rank: usize, size: usize) -> Draft {
        Draft { rank, size, round: 0, steps: Vec::new(), bundles: Vec::new() }
    }

    pub fn ahead(&self, distance: usize) -> usize {
        (self.rank + distance) % self.size
    }

    pub fn behind(&self, distance: usize) -> usize {
        (self.rank + self.size - distance) % self.size
    }

    pub fn send(&mut self, to: usize, cargo: Cargo) {
        self.add(Direction::Send, to, cargo);
    }

    pub fn receive(&mut self, from: usize, cargo: Cargo) {
        self.add(Direction::Receive, from, cargo);
    }

    pub fn send_span(&mut self, to: usize, span: Span) {
        self.send(to, Cargo::Span(span, Landing { merge: Merge::Replace, shared_with: Sharing::Nothing }));
    }

    pub fn receive_span(&mut self, from: usize, span: Span, merge: Merge) {
        self.receive(from, Cargo::Span(span, Landing { merge, shared_with: Sharing::Nothing }));
    }

    pub fn bundle(&mut self, slots: impl IntoIterator<Item = usize>) -> Cargo {
        self.bundles.push(slots.into_iter().map(|slot| slot as u32).collect());
        Cargo::Bundle(self.bundles.len() as u32 - 1)
    }

    fn add(&mut self, direction: Direction, peer: usize, cargo: Cargo) {
        self.steps.push((self.round, Step { peer: peer as u32, direction, cargo, ends_round: false }));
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
                    self.add(pair.0, pair.1, Cargo::Check);
                }
            }
        }
        self.steps.sort_by_key(|(round, step)| (*round, step.direction));

        let mut steps = Vec::with_capacity(self.steps.len());
        for round in self.steps.chunk_by(|a, b| a.0 == b.0) {
            for (index, &(_, mut step)) in round.iter().enumerate() {
                if let (Direction::Receive, Cargo::Span(span, landing)) = (step.direction, &mut step.cargo) {
                    let others = round.iter().enumerate().filter(|(other, _)| *other != index);
                    landing.shared_with = sharing(*span, others.map(|(_, (_, step))| step));
                }
                steps.push(Step { ends_round: index + 1 == round.len(), ..step });
            }
        }
        Plan { steps, bundles: self.bundles }
    }
}

fn sharing<'a>(span: Span, others: impl Iterator<Item = &'a Step>) -> Sharing {
    let touching = others.filter(|other| matches!(other.cargo, Cargo::Span(theirs, _) if theirs.overlaps(span)));
    match touching.map(|other| other.direction).max() {
        None => Sharing::Nothing,
        Some(Direction::Send) => Sharing::Sends,
        Some(Direction::Receive) => Sharing::Receives,
    }
}

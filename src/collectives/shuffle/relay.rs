//! Tells each rank of a large group that all have finished a shuffle, and which of them sent to it, over a logarithmic
//! number of connections.
//!
//! It is a dissemination barrier that a rank enters when it finishes. The token of round `k` goes to the rank `2^k`
//! places on. As in Bruck's all-to-all, it carries the pairs "s has sent to d" whose remaining distance has bit `k` set.

/// A sender, and a rank that it has sent to.
pub type Pair = [u32; 2];

#[derive(Debug)]
pub struct Relay {
    rank: usize,
    size: usize,
    /// The rounds whose tokens this rank has sent, once it has finished.
    sent: Option<u32>,
    /// A bit for each round whose token has come.
    received: u64,
    pairs: Vec<Pair>,
}

impl Relay {
    pub fn new(rank: usize, size: usize) -> Relay {
        Relay { rank, size, sent: None, received: 0, pairs: Vec::new() }
    }

    fn rounds(&self) -> u32 {
        self.size.next_power_of_two().ilog2()
    }

    /// The ranks whose tokens have yet to come.
    pub fn awaited(&self) -> Vec<usize> {
        let rounds = (0..self.rounds()).filter(|round| self.received >> round & 1 == 0);
        rounds.map(|round| (self.rank + self.size - (1 << round)) % self.size).collect()
    }

    /// The ranks that have yet to be sent theirs.
    pub fn owed(&self) -> Vec<usize> {
        (self.sent.unwrap_or(0)..self.rounds()).map(|round| (self.rank + (1 << round)) % self.size).collect()
    }

    /// This rank has finished, having sent to `receivers`.
    pub fn finish(&mut self, receivers: impl Iterator<Item = usize>) {
        self.pairs.extend(receivers.map(|receiver| [self.rank as u32, receiver as u32]));
        self.sent = Some(0);
    }

    /// Takes a part of the token of `from`.
    pub fn on_token(&mut self, from: usize, pairs: impl Iterator<Item = Pair>, is_last: bool) {
        self.pairs.extend(pairs.filter(|pair| pair.iter().all(|&rank| (rank as usize) < self.size)));
        let distance = (self.rank + self.size - from) % self.size;
        if is_last && distance.is_power_of_two() {
            self.received |= distance as u64;
        }
    }

    /// The next token that can go, with its receiver.
    pub fn next_token(&mut self) -> Option<(usize, Vec<Pair>)> {
        let round = self.sent.filter(|&round| round < self.rounds() && round <= self.received.trailing_ones())?;
        self.sent = Some(round + 1);
        let (rank, size) = (self.rank, self.size);
        let goes = |pair: &mut Pair| ((pair[1] as usize + size - rank) % size) >> round & 1 == 1;
        Some(((rank + (1 << round)) % size, self.pairs.extract_if(.., goes).collect()))
    }

    /// The ranks that have sent to this one, once all have finished.
    pub fn senders(&self) -> Option<impl Iterator<Item = usize>> {
        let is_over = self.sent == Some(self.rounds()) && self.received.trailing_ones() >= self.rounds();
        is_over.then(|| self.pairs.iter().map(|pair| pair[0] as usize))
    }
}

#[test]
fn every_rank_learns_exactly_who_sent_to_it() {
    for size in 1..40 {
        let sends = |from: usize, to: usize| (from * 7 + to * 3).is_multiple_of(5);
        let mut relays: Vec<_> = (0..size).map(|rank| Relay::new(rank, size)).collect();
        for finisher in (0..size).rev() {
            assert!(relays.iter().all(|relay| relay.senders().is_none()));
            relays[finisher].finish((0..size).filter(|&to| sends(finisher, to)));
            while let Some((from, (to, pairs))) = (0..size).find_map(|rank| Some((rank, relays[rank].next_token()?))) {
                relays[to].on_token(from, pairs.into_iter(), true);
            }
        }
        for (to, relay) in relays.iter().enumerate() {
            let mut senders: Vec<_> = relay.senders().unwrap().collect();
            senders.sort_unstable();
            assert_eq!(senders, (0..size).filter(|&from| sends(from, to)).collect::<Vec<_>>());
        }
    }
}

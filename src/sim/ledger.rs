//! What the simulated users did and saw, and whether the promises allow it. Nothing here looks into an engine.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use bytes::Bytes;

use crate::proto::{Delivery, Endpoint, Sink};
use crate::{Error, ErrorKind};

pub const LONGEST_BYTES: usize = 3 << 20;

/// The bytes of message `id`: a stretch of noise that starts elsewhere for each.
pub fn contents(id: usize, len: usize) -> Bytes {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut random = super::random::Random(0);
        bytemuck::cast_slice(&(0..LONGEST_BYTES / 8 + 8192).map(|_| random.next()).collect::<Vec<_>>()).to_vec()
    });
    Bytes::from_static(&NOISE[id % 65_536..][..len])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// A group that this member has yet to open.
    Unopened,
    Open,
    Closed,
    Dropped,
}

/// One node's handle on a group, or on a connection between peers.
#[derive(Debug)]
pub struct End {
    pub node: usize,
    /// All ends of the group or connection, by rank.
    pub fellows: std::ops::Range<usize>,
    pub is_peer: bool,
    /// From its opening until the handle is released.
    pub endpoint: Option<Endpoint>,
    pub standing: Standing,
    pub killed: bool,
    /// Its close has returned `Ok`.
    pub closed_well: bool,
    /// The close timeout passed while it was leaving.
    pub expired: bool,
    /// The ends whose loss an any-source receive has reported.
    pub reported: Vec<usize>,
}

impl End {
    pub fn stays(&self) -> bool {
        matches!(self.standing, Standing::Open | Standing::Unopened) && !self.killed
    }
}

#[derive(Debug)]
pub struct Sent {
    pub from: usize,
    pub to: usize,
    pub tag: u64,
    pub len: usize,
    pub sync: bool,
    /// It was withdrawn, or refused on the spot.
    pub void: bool,
    pub failed: bool,
    /// The receive that got it.
    pub receive: Option<usize>,
}

/// Receives are numbered in call order.
#[derive(Debug)]
pub struct Asked {
    pub end: usize,
    pub from: Option<usize>,
    pub tag: u64,
    pub mask: u64,
    /// The size of its buffer's elements.
    pub unit: usize,
    pub is_probe: bool,
    /// How many receives had been called when it was cancelled.
    pub cancelled_at: Option<usize>,
}

impl Asked {
    fn matches(&self, sent: &Sent) -> bool {
        self.end == sent.to && self.from.is_none_or(|from| from == sent.from) && (self.tag ^ sent.tag) & self.mask == 0
    }
}

/// Ends, messages and receives are named by their index here.
#[derive(Debug, Default)]
pub struct Ledger {
    pub ends: Vec<End>,
    pub sent: Vec<Sent>,
    pub asked: Vec<Asked>,
    pub max_message_bytes: usize,
}

impl Ledger {
    pub fn received(&mut self, receive: usize, delivery: &Delivery) {
        let (id, asked) = (delivery.aux as usize, &self.asked[receive]);
        let sent = &mut self.sent[id];
        assert!(asked.matches(sent) && delivery.tag == sent.tag, "{asked:?} got {sent:?}");
        assert!(!sent.void, "{sent:?} arrived, though its sender was told that it would not");
        let from = &self.ends[sent.from];
        assert!(from.is_peer || delivery.source == sent.from - from.fellows.start, "the source is wrong");
        match &delivery.contents {
            Sink::Probe(len) => assert!(asked.is_probe && *len == sent.len),
            Sink::Buffer(storage) => {
                assert!(storage.as_slice() == contents(id, sent.len), "{sent:?} arrived with other bytes");
                assert!(sent.len.is_multiple_of(asked.unit), "{asked:?} got part of an element");
                assert_eq!(sent.receive.replace(receive), None, "{sent:?} arrived twice");
            }
            other => panic!("a receive ended with {other:?}"),
        }
    }

    pub fn receive_failed(&mut self, receive: usize, error: &Error) {
        let asked = &self.asked[receive];
        let own = &self.ends[asked.end];
        let justified = match (error.kind(), asked.from) {
            (ErrorKind::Mismatch, _) => self.sent.iter().any(|it| asked.matches(it) && it.len % asked.unit != 0),
            (ErrorKind::Closed, _) if !own.stays() => true,
            (_, Some(from)) => self.explains(from, error),
            (ErrorKind::Closed, None) => own.fellows.clone().all(|end| end == asked.end || !self.ends[end].stays()),
            (_, None) => {
                let lost = own.fellows.start + error.rank().expect("a loss names its rank");
                assert!(asked.is_probe || !own.reported.contains(&lost), "a loss was reported twice: {error}");
                self.ends[asked.end].reported.extend((!asked.is_probe).then_some(lost));
                self.explains(lost, error)
            }
        };
        assert!(justified, "{asked:?} failed with {error:?}");
    }

    pub fn send_ended(&mut self, id: usize, result: &Result<(), Error>) {
        let sent = &self.sent[id];
        let own = &self.ends[sent.from];
        let Err(error) = result else {
            assert!(
                !sent.sync || self.asked.iter().any(|it| !it.is_probe && it.matches(sent)),
                "nobody asked: {sent:?}"
            );
            return;
        };
        let justified = match error.kind() {
            ErrorKind::TooLarge => sent.len > self.max_message_bytes,
            ErrorKind::TimedOut => own.expired,
            ErrorKind::Closed if !own.stays() => true,
            _ => self.explains(sent.to, error),
        };
        assert!(justified, "{sent:?} failed with {error:?}");
        self.sent[id].failed = true;
        self.sent[id].void |= error.kind() == ErrorKind::TooLarge;
    }

    /// Whether what became of the end `about` accounts for `error`.
    fn explains(&self, about: usize, error: &Error) -> bool {
        let end = &self.ends[about];
        let named = end.is_peer || error.rank() == Some(about - end.fellows.start);
        named
            && match error.kind() {
                // A rank whose death nobody saw passes for closed.
                ErrorKind::Closed => !end.stays() && (!end.is_peer || end.standing != Standing::Open),
                ErrorKind::PeerLost if end.closed_well => false,
                ErrorKind::PeerLost => end.killed || end.expired || (!end.is_peer && end.standing == Standing::Dropped),
                _ => false,
            }
    }

    /// Whether a message could still come for the receive.
    pub fn may_wait(&self, receive: usize) -> bool {
        let asked = &self.asked[receive];
        let own = &self.ends[asked.end];
        let could_send = |end: usize| self.ends[end].stays() && (end != asked.end || own.fellows.len() == 1);
        own.stays() && asked.from.map_or_else(|| own.fellows.clone().any(could_send), |from| self.ends[from].stays())
    }

    /// Once every end that stays has read all it can: nothing is missing that was promised.
    pub fn check_delivery(&self) {
        for sent in self.sent.iter().filter(|sent| sent.receive.is_none() && !sent.void && !sent.failed) {
            let from = &self.ends[sent.from];
            let promised = from.closed_well || !(from.killed || from.expired);
            let fits = sent.len <= self.max_message_bytes;
            assert!(!(promised && fits && self.ends[sent.to].stays()), "{sent:?} was lost; its sender is {from:?}");
        }
    }

    /// No receive passed over a message for a later one of the same sender, or for none at all, as the `waiting` did.
    pub fn check_order(&self, waiting: &[usize]) {
        let mut streams: BTreeMap<_, (usize, Vec<&Sent>)> = BTreeMap::new();
        for sent in &self.sent {
            let Some(receive) = sent.receive else { continue };
            let (latest, earlier) = streams.entry((sent.from, sent.to)).or_default();
            if receive < *latest {
                earlier.iter().for_each(|earlier| self.check_not_passed_over(earlier, receive));
            }
            *latest = receive.max(*latest);
            earlier.push(sent);
        }
        for &receive in waiting {
            self.sent.iter().for_each(|sent| self.check_not_passed_over(sent, receive));
        }
    }

    fn check_not_passed_over(&self, sent: &Sent, receive: usize) {
        let asked = &self.asked[receive];
        if sent.receive.is_none_or(|taker| taker < receive) || asked.is_probe || !asked.matches(sent) {
            return;
        }
        let held_it = |older: &Asked| older.matches(sent) && older.cancelled_at.is_some_and(|at| at > receive);
        // An any-source receive may have been busy with a message whose sender then died.
        let was_orphaned = asked.from.is_none()
            && self.ends[self.ends[asked.end].fellows.clone()].iter().any(|end| end.killed || end.expired);
        assert!(was_orphaned || self.asked[..receive].iter().any(held_it), "{receive}: {asked:?} passed over {sent:?}");
    }
}

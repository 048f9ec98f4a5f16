//! What the simulated users did and saw, and whether the promises allow it. Nothing here looks into an engine.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use bytes::Bytes;

use crate::proto::{Delivery, Endpoint, RecvTarget};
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
    /// Its process has ended in good order.
    pub exited: bool,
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
    pub fn matches(&self, sent: &Sent) -> bool {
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
    /// Two nodes whose ranks cannot connect.
    pub firewall: Option<[usize; 2]>,
    pub has_had_stall: bool,
    /// The nodes that ended while they held a shuffle, and so had not left every group.
    pub exited_early: Vec<usize>,
}

impl Ledger {
    /// Whether the firewall stands between two ends.
    pub fn is_cut(&self, one: usize, other: usize) -> bool {
        let (a, b) = (self.ends[one].node, self.ends[other].node);
        !self.ends[one].is_peer && [Some([a, b]), Some([b, a])].contains(&self.firewall)
    }

    /// Whether it stands between any two ends of this one's group.
    pub fn is_split(&self, end: usize) -> bool {
        let fellows = &self.ends[end].fellows;
        fellows.clone().any(|one| fellows.clone().any(|other| self.is_cut(one, other)))
    }

    pub fn received(&mut self, receive: usize, delivery: Delivery) {
        let (id, asked) = (delivery.aux as usize, &self.asked[receive]);
        let sent = &mut self.sent[id];
        assert!(asked.matches(sent) && delivery.tag == sent.tag, "{asked:?} got {sent:?}");
        assert!(!sent.void, "{sent:?} arrived, though its sender was told that it would not");
        let from = &self.ends[sent.from];
        assert!(from.is_peer || delivery.source == sent.from - from.fellows.start, "the source is wrong");
        match delivery.contents {
            RecvTarget::Probe(len) => assert!(asked.is_probe && len == sent.len),
            target => {
                let storage = target.into_storage();
                assert!(storage.as_slice() == contents(id, sent.len), "{sent:?} arrived with other bytes");
                assert!(sent.len.is_multiple_of(asked.unit), "{asked:?} got part of an element");
                assert_eq!(sent.receive.replace(receive), None, "{sent:?} arrived twice");
            }
        }
    }

    pub fn receive_failed(&mut self, receive: usize, error: &Error) {
        let asked = &self.asked[receive];
        let own = &self.ends[asked.end];
        let justified = match (error.kind(), asked.from) {
            (ErrorKind::Mismatch, _) => self.sent.iter().any(|it| asked.matches(it) && it.len % asked.unit != 0),
            (ErrorKind::Closed, _) if !own.stays() => true,
            (_, Some(from)) => self.explains(asked.end, from, error),
            (ErrorKind::Closed, None) => {
                own.fellows.clone().all(|end| end == asked.end || !self.can_send(end, asked.end))
            }
            (_, None) => {
                let lost = own.fellows.start + error.rank().expect("a loss names its rank");
                assert!(asked.is_probe || !own.reported.contains(&lost), "a loss was reported twice: {error}");
                self.ends[asked.end].reported.extend((!asked.is_probe).then_some(lost));
                self.explains(asked.end, lost, error)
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
            _ => self.explains(sent.from, sent.to, error),
        };
        assert!(justified, "{sent:?} failed with {error:?}");
        self.sent[id].failed = true;
        self.sent[id].void |= error.kind() == ErrorKind::TooLarge;
    }

    /// Whether what became of the end `about` accounts for `error` at the end `own`.
    fn explains(&self, own: usize, about: usize, error: &Error) -> bool {
        let end = &self.ends[about];
        let named = end.is_peer || error.rank() == Some(about - end.fellows.start);
        named
            && match error.kind() {
                // A peer closes when it is dropped; a group does not.
                ErrorKind::Closed => {
                    end.standing == Standing::Closed || (end.is_peer && end.standing != Standing::Open)
                }
                ErrorKind::PeerLost if self.is_cut(own, about) => true,
                ErrorKind::PeerLost if self.may_pass_for_lost(about, own) => true,
                ErrorKind::PeerLost if end.closed_well => false,
                ErrorKind::PeerLost => end.killed || end.expired || (!end.is_peer && end.standing == Standing::Dropped),
                _ => false,
            }
    }

    /// Whether `own` may never learn that the rank `about` had closed before its process ended. If the two have not
    /// talked, that depends on a leave record, which needs living ranks to carry it, and names only the job's own group
    /// unless the rank has left all groups and given up on nobody.
    pub fn may_pass_for_lost(&self, about: usize, own: usize) -> bool {
        let end = &self.ends[about];
        let lacks_carrier = self.firewall.is_some() || self.has_had_stall || self.ends.iter().any(|end| end.killed);
        let has_no_record =
            self.exited_early.contains(&end.node) || self.ends.iter().any(|it| it.node == end.node && it.expired);
        let have_talked = self.sent.iter().any(|sent| (sent.from, sent.to) == (about, own) && sent.receive.is_some());
        !end.is_peer && (end.killed || end.exited) && (lacks_carrier || has_no_record) && !have_talked
    }

    pub fn can_send(&self, from: usize, to: usize) -> bool {
        self.ends[from].stays() && !self.is_cut(from, to)
    }

    /// Whether a message could still come for the receive.
    pub fn may_wait(&self, receive: usize) -> bool {
        let asked = &self.asked[receive];
        let own = &self.ends[asked.end];
        let could_send = |end: usize| self.can_send(end, asked.end) && (end != asked.end || own.fellows.len() == 1);
        own.stays()
            && asked.from.map_or_else(|| own.fellows.clone().any(could_send), |from| self.can_send(from, asked.end))
    }

    /// Once every end that stays has read all it can: none of the `chosen` messages is missing that was promised.
    pub fn check_delivery(&self, chosen: impl Fn(&Sent) -> bool) {
        for sent in self.sent.iter().filter(|sent| sent.receive.is_none() && !sent.void && !sent.failed && chosen(sent))
        {
            let from = &self.ends[sent.from];
            let promised = from.closed_well || !(from.killed || from.expired || self.is_cut(sent.from, sent.to));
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

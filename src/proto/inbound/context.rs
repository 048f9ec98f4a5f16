//! A context, and its inbox for each sender. Between them they own every waiting receive and unexpected message, so
//! closing one, or losing a sender, looks at nothing else.

use std::collections::VecDeque;

use foldhash::HashSet;
use slotmap::Key;

use super::heads::Heads;
use super::posted::{Posted, WantedTags};
use super::receive::Death;
use super::unexpected::Unexpected;
use crate::Error;
use crate::proto::ids::{ConnId, ContextId, GroupId, InboxId, MessageId, RecvId};
use crate::proto::list::List;
use crate::proto::wire::Refusal;

/// The tags that somebody reads, where each tag is a channel of its own and they are opened in rising order: a peer's
/// byte streams, or a group's shuffles. Even and odd tags rise separately.
#[derive(Debug, Default)]
pub struct Channels {
    /// How many even and odd tags lie behind.
    passed: [u64; 2],
    open: HashSet<u64>,
}

impl Channels {
    /// The lowest tag that has yet to be opened, of the even or of the odd ones.
    pub fn next(&self, odd: bool) -> u64 {
        self.passed[usize::from(odd)] << 1 | u64::from(odd)
    }

    pub fn open(&mut self, tag: u64) {
        self.passed[tag as usize & 1] = (tag >> 1) + 1;
        self.open.insert(tag);
    }

    pub fn close(&mut self, tag: u64) {
        self.open.remove(&tag);
    }

    /// No further channel will be opened.
    pub fn seal(&mut self) {
        self.passed = [u64::MAX; 2];
    }

    pub fn open_count(&self) -> usize {
        self.open.len()
    }

    /// Whether nobody will ever read `tag`.
    pub fn is_over(&self, tag: u64) -> bool {
        tag >> 1 < self.passed[tag as usize & 1] && !self.open.contains(&tag)
    }
}

/// What one sender has in one context.
#[derive(Debug)]
pub struct Inbox {
    pub context: ContextId,
    /// The context's number on the wire.
    pub wire: u64,
    pub conn: ConnId,
    /// What receives report: the rank in the group, or the peer's id.
    pub source: usize,
    /// The receives and probes that name this sender.
    pub posted: Posted,
    pub probes: Posted,
    /// Collectives' receives, which pair up with messages by order alone.
    pub in_order: List<RecvId>,
    pub unexpected: Unexpected,
    /// The messages that receives are bound to.
    pub bound: List<MessageId>,
    pub open_offers: usize,
    /// Why nothing new will come, and nothing can be sent.
    pub ended: Option<Error>,
    /// The answer to messages that no receive takes at once.
    pub refusal: Option<Refusal>,
    pub channels: Option<Box<Channels>>,
}

#[derive(Debug, Default)]
pub struct Context {
    pub wire: u64,
    /// `None` for the contexts of the peers.
    pub group: Option<GroupId>,
    /// By member; null where there is none yet.
    pub inboxes: Vec<InboxId>,
    /// The any-source receives and probes.
    pub posted: Posted,
    pub first_whole: Posted,
    pub probes: Posted,
    /// Covers `posted` and `first_whole`. It starts afresh when a message finds both empty.
    pub wanted_tags: WantedTags,
    pub heads: Heads,
    /// Deaths that no any-source receive has reported, oldest first.
    pub deaths: VecDeque<Death>,
    /// Why no other member will send anything new.
    pub deserted: Option<Error>,
    /// Why this end takes no new operations.
    pub closed: Option<Error>,
    /// For its inboxes, present and future.
    pub refusal: Option<Refusal>,
    pub channels: Option<Box<Channels>>,
}

impl Context {
    #[inline]
    pub fn inbox(&self, member: usize) -> Option<InboxId> {
        self.inboxes.get(member).copied().filter(|inbox| !inbox.is_null())
    }

    pub fn all_inboxes(&self) -> Vec<InboxId> {
        self.inboxes.iter().copied().filter(|inbox| !inbox.is_null()).collect()
    }

    pub fn set_inbox(&mut self, member: usize, inbox: InboxId) {
        self.inboxes.resize(self.inboxes.len().max(member + 1), InboxId::null());
        self.inboxes[member] = inbox;
    }

    pub fn any_source_queues(&self) -> [&Posted; 3] {
        [&self.posted, &self.first_whole, &self.probes]
    }
}

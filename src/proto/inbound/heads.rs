//! The candidates for a context's any-source receives.
//!
//! A sender's messages are matched in order, so of each sender only the oldest message that a filter fits can be next:
//! its *head* for that filter. Heads are indexed for each mask that any-source receives have used, so a search never
//! looks at a backlog, or at a sender that has nothing to offer.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::message::Readiness;
use super::receive::Filter;
use crate::proto::ids::{InboxId, MessageId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub readiness: Readiness,
    pub order: u64,
    pub id: MessageId,
}

#[derive(Debug, Default)]
pub struct Heads {
    masks: Vec<u64>,
    by_sender: HashMap<(Filter, InboxId), Head>,
    by_age: BTreeMap<(Readiness, Filter, u64), MessageId>,
}

impl Heads {
    #[inline]
    pub fn masks(&self) -> &[u64] {
        &self.masks
    }

    /// The caller then sets the heads for it.
    pub fn add_mask(&mut self, mask: u64) {
        self.masks.push(mask);
    }

    pub fn retain_masks(&mut self, keep: impl Fn(u64) -> bool) {
        self.masks.retain(|&mask| keep(mask));
        self.by_sender.retain(|(filter, _), _| keep(filter.mask));
        self.by_age.retain(|(_, filter, _), _| keep(filter.mask));
    }

    /// Records a sender's head for `filter`, and says whether that is news.
    pub fn set(&mut self, filter: Filter, sender: InboxId, head: Option<Head>) -> bool {
        let old = match head {
            Some(head) => self.by_sender.insert((filter, sender), head),
            None => self.by_sender.remove(&(filter, sender)),
        };
        if old != head {
            old.map(|old| self.by_age.remove(&(old.readiness, filter, old.order)));
            head.map(|head| self.by_age.insert((head.readiness, filter, head.order), head.id));
        }
        old != head
    }

    /// The order and id of the oldest head of this readiness.
    #[inline]
    pub fn oldest(&self, filter: Filter, readiness: Readiness) -> Option<(u64, MessageId)> {
        if self.by_age.is_empty() {
            return None;
        }
        let (key, &id) = self.by_age.range((readiness, filter, 0)..=(readiness, filter, u64::MAX)).next()?;
        Some((key.2, id))
    }

    pub fn oldest_of_all(&self, filter: Filter) -> Option<(u64, MessageId)> {
        use Readiness::*;
        [Whole, Arriving, Offered, Overdue].into_iter().filter_map(|readiness| self.oldest(filter, readiness)).min()
    }

    pub fn arriving(&self) -> Vec<(Filter, MessageId)> {
        let range = (Readiness::Arriving, Filter::ANY, 0)..(Readiness::Offered, Filter::ANY, 0);
        self.by_age.range(range).map(|(key, &id)| (key.1, id)).collect()
    }

    pub fn trim(&mut self) {
        self.by_sender.shrink_to(2 * self.by_sender.len());
    }
}

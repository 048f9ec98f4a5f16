//! The other end's calls, each from its arrival until it is answered or thrown away.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use crate::proto::ids::WaiterId;
use crate::proto::output::Output;

#[derive(Debug, Default)]
struct Call {
    context: u64,
    /// The user has it.
    is_taken: bool,
    is_cancelled: bool,
    is_answered: bool,
    /// The futures that may yet ask whether it was cancelled. Its record stays for them.
    watchers: usize,
    waiters: Vec<WaiterId>,
}

impl Call {
    fn cancel(&mut self, out: &mut Output) {
        if !self.is_answered {
            self.is_cancelled = true;
            out.woken.append(&mut self.waiters);
        }
    }
}

#[derive(Debug, Default)]
pub struct Unanswered {
    /// By the call's number.
    calls: HashMap<u64, Call>,
    /// How many of those have no answer.
    count: usize,
    /// This end takes no further call.
    is_declining: bool,
    declined: u64,
}

impl Unanswered {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn declined(&self) -> u64 {
        self.declined
    }

    pub fn is_declining(&self) -> bool {
        self.is_declining
    }

    pub fn decline_from_now_on(&mut self) {
        self.is_declining = true;
    }

    pub(super) fn count_declined(&mut self) {
        self.declined += 1;
    }

    /// A call has arrived; `false` if it is to be declined. Doing this twice for one call is harmless.
    #[inline(never)]
    pub fn admit(&mut self, context: u64, number: u64) -> bool {
        if !self.is_declining {
            self.calls.entry(number).or_insert_with(|| {
                self.count += 1;
                Call { context, ..Call::default() }
            });
        }
        !self.is_declining
    }

    /// The call was answered or thrown away. Says whether this is the first word of that.
    pub fn finish(&mut self, number: u64) -> bool {
        let Entry::Occupied(mut call) = self.calls.entry(number) else { return false };
        let is_first = !std::mem::replace(&mut call.get_mut().is_answered, true);
        self.count -= usize::from(is_first);
        if call.get().watchers == 0 {
            call.remove();
        }
        is_first
    }

    /// A stream is about to yield the call, unless this says that it has been declined since its receive ended.
    pub fn take(&mut self, number: u64) -> bool {
        self.calls
            .get_mut(&number)
            .is_some_and(|call| !call.is_answered && !std::mem::replace(&mut call.is_taken, true))
    }

    /// The calls that no stream has yielded, in rising order.
    pub fn untaken(&self) -> Vec<u64> {
        let mut numbers: Vec<_> =
            self.calls.iter().filter(|(_, call)| !call.is_taken).map(|(&number, _)| number).collect();
        numbers.sort_unstable();
        numbers
    }

    /// The caller has given the call up.
    pub fn cancel(&mut self, out: &mut Output, number: u64) {
        self.calls.get_mut(&number).into_iter().for_each(|call| call.cancel(out));
    }

    /// No answer can reach those who called in this context.
    pub fn cancel_all(&mut self, out: &mut Output, context: u64) {
        self.calls.values_mut().filter(|call| call.context == context).for_each(|call| call.cancel(out));
    }

    /// Whether the call was given up before it was answered.
    pub fn is_cancelled(&self, number: u64) -> bool {
        self.calls.get(&number).is_some_and(|call| call.is_cancelled)
    }

    /// Keeps the call's record until [`Unanswered::unwatch`]; `false` if there is none.
    pub fn watch(&mut self, number: u64) -> bool {
        self.calls.get_mut(&number).map(|call| call.watchers += 1).is_some()
    }

    /// Has `waiter` woken if the call is cancelled, in place of `former`.
    pub fn park(&mut self, number: u64, former: WaiterId, waiter: WaiterId) {
        if let Some(call) = self.calls.get_mut(&number) {
            call.waiters.retain(|&known| known != former);
            call.waiters.push(waiter);
        }
    }

    /// A watcher is gone, and so is its `waiter`.
    pub fn unwatch(&mut self, number: u64, waiter: WaiterId) {
        let call = self.calls.get_mut(&number).expect("a watched call keeps its record");
        call.waiters.retain(|&known| known != waiter);
        call.watchers -= 1;
        if call.watchers == 0 && call.is_answered {
            self.calls.remove(&number);
        }
    }

    /// Frees the table that a past burst left empty.
    pub(super) fn trim(&mut self) {
        if self.calls.is_empty() {
            self.calls = HashMap::default();
        }
    }
}

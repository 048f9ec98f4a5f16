//! The sequence of basic elements in a datatype, as far as counting them needs it.

use std::sync::Arc;

/// An amount of data, by both of its measures.
#[derive(Clone, Copy, Default)]
struct Amount {
    bytes: u64,
    elements: u64,
}

#[derive(Clone, Default)]
pub struct Signature {
    total: Amount,
    /// Each with its number of repetitions. A basic element has none.
    parts: Vec<(u64, Arc<Signature>)>,
}

impl Signature {
    pub fn basic(bytes: u64) -> Signature {
        Signature { total: Amount { bytes, elements: bytes.min(1) }, parts: Vec::new() }
    }

    pub fn add(&mut self, count: u64, part: &Arc<Signature>) {
        self.total.bytes += count * part.total.bytes;
        self.total.elements += count * part.total.elements;
        match self.parts.last_mut() {
            _ if part.total.bytes == 0 => {}
            Some((repeats, last)) if Arc::ptr_eq(last, part) => *repeats += count,
            _ => self.parts.push((count, part.clone())),
        }
    }

    /// How many basic elements fill the first `bytes` of a message; `None` if those end within an element.
    pub fn elements_in(&self, bytes: u64) -> Option<u64> {
        self.convert(bytes, |it| it.bytes, |it| it.elements)
    }

    /// The reverse.
    pub fn bytes_of(&self, elements: u64) -> Option<u64> {
        self.convert(elements, |it| it.elements, |it| it.bytes)
    }

    fn convert(&self, amount: u64, from: fn(Amount) -> u64, to: fn(Amount) -> u64) -> Option<u64> {
        let Some(whole) = amount.checked_div(from(self.total)) else { return (amount == 0).then_some(0) };
        let (mut converted, mut rest) = (whole.checked_mul(to(self.total))?, amount % from(self.total));
        for (count, part) in &self.parts {
            if rest < count * from(part.total) {
                return converted.checked_add(part.convert(rest, from, to)?);
            }
            (converted, rest) = (converted + count * to(part.total), rest - count * from(part.total));
        }
        (rest == 0).then_some(converted)
    }
}

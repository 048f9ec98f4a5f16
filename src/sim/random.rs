//! The source of every choice in a run.

/// SplitMix64, spelled out so that a seed means the same run whatever the dependencies' versions.
#[derive(Debug)]
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.next() % limit as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// From 1 to `most`, with every order of magnitude about as likely; 0 only if `most` is.
    pub fn some_of(&mut self, most: usize) -> usize {
        let bits = self.below(most.max(1).ilog2() as usize + 3);
        most.min(1 + self.below(1 << bits))
    }
}

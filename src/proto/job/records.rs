//! Leave records: how far each rank of the job has left, as far as this one knows.

use crate::proto::wire::{Frame, MAX_CONTROL_BYTES};

const RANKS_PER_WORD: usize = 32;
const WORDS_PER_FRAME: usize = MAX_CONTROL_BYTES / 8;

/// A rank reaches a stage only once all that it sent in those groups is sure to arrive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    #[default]
    Present = 0,
    LeftWorld = 1,
    /// It has left every group, and so can open no other.
    LeftAll = 2,
}

impl Stage {
    /// A later stage sets the bits of the earlier ones too, so that records merge by "or".
    fn bits(self) -> u64 {
        (1 << self as u64) - 1
    }

    fn of(word: u64, rank: u32) -> Stage {
        match word >> (2 * (rank as usize % RANKS_PER_WORD)) & 3 {
            0 => Stage::Present,
            1 => Stage::LeftWorld,
            _ => Stage::LeftAll,
        }
    }
}

/// Two bits for each rank, so that all that is known fits a few frames.
#[derive(Debug)]
pub struct Records {
    words: Vec<u64>,
    size: usize,
    /// Grows with every change.
    version: u64,
}

impl Records {
    pub fn new(size: usize) -> Records {
        Records { words: vec![0; size.div_ceil(RANKS_PER_WORD)], size, version: 0 }
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn stage(&self, rank: u32) -> Stage {
        Stage::of(self.words[rank as usize / RANKS_PER_WORD], rank)
    }

    pub fn set(&mut self, rank: u32, stage: Stage) {
        self.words[rank as usize / RANKS_PER_WORD] |= stage.bits() << (2 * (rank as usize % RANKS_PER_WORD));
        self.version += 1;
    }

    /// What a frame says of `rank`, if it covers it.
    pub fn stage_in(first: u64, words: &[u64], rank: u32) -> Option<Stage> {
        let at = (u64::from(rank) / RANKS_PER_WORD as u64).checked_sub(first)?;
        Some(Stage::of(*words.get(at as usize)?, rank))
    }

    /// Takes in a frame's records, but for those of `own`. Returns the ranks that have got further, or `None` if the
    /// frame reaches beyond the job.
    pub fn merge(&mut self, first: u64, words: &[u64], own: u32) -> Option<Vec<u32>> {
        let first = usize::try_from(first).ok()?;
        self.words.get(first..first.checked_add(words.len())?)?;
        let mut changed = Vec::new();
        for (at, &word) in (first..).zip(words) {
            let mut news = word & !self.words[at];
            while news != 0 {
                let place = news.trailing_zeros() / 2;
                let rank = (at * RANKS_PER_WORD) as u32 + place;
                news &= !(3 << (2 * place));
                if rank != own && (rank as usize) < self.size {
                    self.set(rank, Stage::of(word, rank));
                    changed.push(rank);
                }
            }
        }
        Some(changed)
    }

    pub fn frames(&self) -> impl Iterator<Item = Frame> {
        let chunks = (0..).step_by(WORDS_PER_FRAME).zip(self.words.chunks(WORDS_PER_FRAME));
        let news = chunks.filter(|(_, words)| words.iter().any(|&word| word != 0));
        news.map(|(first, words)| Frame::Records { first, words: words.to_vec() })
    }
}

#[test]
fn records_merge_to_the_later_stage_and_never_change_ones_own() {
    let (mut ours, mut theirs) = (Records::new(5000), Records::new(5000));
    ours.set(4999, Stage::LeftAll);
    [(0, Stage::LeftAll), (33, Stage::LeftWorld), (4999, Stage::LeftWorld), (4500, Stage::LeftAll)]
        .into_iter()
        .for_each(|(rank, stage)| theirs.set(rank, stage));
    let merge = |frame| match frame {
        Frame::Records { first, words } => ours.merge(first, &words, 0).unwrap(),
        _ => unreachable!(),
    };
    assert_eq!(theirs.frames().flat_map(merge).collect::<Vec<_>>(), [33, 4500]);
    let stages = [0, 33, 4500, 4999].map(|rank| ours.stage(rank));
    assert_eq!(stages, [Stage::Present, Stage::LeftWorld, Stage::LeftAll, Stage::LeftAll]);
    assert_eq!(ours.merge(157, &[1], 0), None);
}

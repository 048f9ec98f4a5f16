//! How a group comes by its board. Rank 0 makes it, one all-reduce spreads its name, and a second tells whether every
//! rank could open it. Both run ahead of one of the user's calls, and bear its signature.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use super::{Board, Origin};
use crate::collectives::Op;
use crate::collectives::call::{Call, Member};
use crate::collectives::signature::{Kind, Signature};
use crate::memory::{LAPS_BYTES, Segment, Storage, lap_bytes};

/// Never all zeros.
pub(crate) type SegmentName = [u64; 3];

/// Where shared segments come from, and all else that a board needs of the system.
pub(crate) trait Segments: Send + Sync {
    /// The name is good for as long as the descriptor is open.
    fn create(&self, len: usize) -> io::Result<(Segment, SegmentName, OwnedFd)>;

    /// Fails unless it has one of these lengths.
    fn open(&self, name: SegmentName, lens: &[usize]) -> io::Result<Segment>;

    /// The id of this process, and a random word.
    fn identity(&self) -> [u64; 2];

    /// Appends `len` bytes of another process to `into`, which has room, unless the proof fails after they were read.
    fn read(&self, origin: Origin, address: u64, len: usize, into: &mut Storage) -> io::Result<()>;

    /// The time since some fixed moment.
    fn now(&self) -> Duration;
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Naming,
    Voting,
}

pub(in crate::collectives) struct Formation {
    stage: Stage,
    /// The all-reduce of this stage.
    pub call: Call,
    segment: Option<Segment>,
    _keeps_name: Option<OwnedFd>,
}

pub(in crate::collectives) enum Formed {
    /// [`Formation::call`] is to be run anew.
    NotYet,
    Everywhere(Segment),
    Never,
}

fn union(words: Vec<u64>, signature: Signature, member: &Member) -> Call {
    let call = member.reduction(Kind::AllReduce, 0, words, Op::BitOr.into()).expect("integers can be combined so");
    Call { signature, ..call }
}

impl Formation {
    /// Without `segments`, this rank declines.
    pub fn begin(signature: Signature, member: &Member, segments: Option<&dyn Segments>) -> Box<Formation> {
        let create = |segments: &dyn Segments| segments.create(Board::segment_bytes(member, lap_bytes())).ok();
        let made = segments.filter(|_| member.rank == 0).and_then(create);
        let (segment, name, keeps_name) = made.map_or_else(Default::default, |(a, name, b)| (Some(a), name, Some(b)));
        let call = union(SegmentName::into(name), signature, member);
        Box::new(Formation { stage: Stage::Naming, call, segment, _keeps_name: keeps_name })
    }

    /// The stage's call has given `vector`.
    pub fn advance(&mut self, vector: Storage, member: &Member, segments: Option<&dyn Segments>) -> Formed {
        let words: Vec<u64> = vector.into_vec();
        let is_zero = words.iter().all(|&word| word == 0);
        match (self.stage, SegmentName::try_from(words)) {
            (Stage::Naming, Ok(name)) if !is_zero => {
                if self.segment.is_none() {
                    let lens = LAPS_BYTES.map(|lap| Board::segment_bytes(member, lap));
                    self.segment = segments.and_then(|it| it.open(name, &lens).ok());
                }
                let objection = vec![u64::from(self.segment.is_none())];
                (self.stage, self.call) = (Stage::Voting, union(objection, self.call.signature, member));
                Formed::NotYet
            }
            (Stage::Voting, _) if is_zero => self.segment.take().map_or(Formed::Never, Formed::Everywhere),
            _ => Formed::Never,
        }
    }
}

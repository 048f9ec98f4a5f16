//! Byte streams between two peers. Each direction delivers its bytes in order and then its end. One that is not read
//! stops its own writer, and no other.

use super::ledger::contents;
use super::pair::Pair;
use crate::proto::Outgoing;
use crate::proto::RecvId;
use crate::proto::wire::context::{STREAM_CREDIT, STREAM_DATA, STREAM_OPEN};
use crate::services::stream::{END, MORE, STOP, Side, StreamState};

/// What a writer may be ahead of its reader, as `ByteStream` documents it.
const MOST_UNREAD_BYTES: usize = 256 << 10;

/// One side's handle on a stream.
struct Half {
    state: StreamState,
    data: Option<RecvId>,
    credit: Option<RecvId>,
    /// How many bytes it wants to write, has written, and has read.
    total: usize,
    written: usize,
    read: usize,
    longest_write: usize,
    /// If not, it leaves all that comes unread.
    reads: bool,
    is_shut_down: bool,
    has_read_all: bool,
    is_dropped: bool,
}

struct Streams {
    pair: Pair,
    /// By side and stream. Side 0 opens, and side 1 accepts.
    halves: [Vec<Half>; 2],
    accepting: Option<RecvId>,
}

impl Streams {
    fn add_half(&mut self, side: usize) {
        let conn = self.pair.conns[side];
        let state = StreamState::start(self.pair.engine(side), conn, [Side::Opener, Side::Acceptor][side]);
        let random = &mut self.pair.cluster.random;
        let (total, longest_write) = random.pick(&[(0, 1), (3000, 4), (50_000, 3000), (600_000, 1 << 20)]);
        let reads = !random.one_in(4);
        let (data, credit, written, read, is_shut_down, has_read_all, is_dropped) = Default::default();
        let half = Half {
            state,
            data,
            credit,
            total,
            written,
            read,
            longest_write,
            reads,
            is_shut_down,
            has_read_all,
            is_dropped,
        };
        self.halves[side].push(half);
    }

    fn open(&mut self) {
        self.add_half(0);
        self.pair.send(0, STREAM_OPEN, Outgoing::new(0, 0, Default::default()));
    }

    fn accept(&mut self) -> bool {
        self.pair.next(1, &mut self.accepting, STREAM_OPEN, 0).map(Result::unwrap).map(|_| self.add_half(1)).is_some()
    }

    /// Writes a piece, or the end. Says whether the writer got any further.
    fn write(&mut self, side: usize, stream: usize) -> bool {
        let read = self.halves[1 - side].get(stream).map_or(0, |reader| reader.read);
        let half = &mut self.halves[side][stream];
        let tag = half.state.outgoing_tag();
        if half.is_shut_down {
            return false;
        }
        if half.written == half.total || half.state.is_stopped() {
            half.is_shut_down = true;
            self.pair.send(side, STREAM_DATA, Outgoing::new(tag, END, Default::default()));
        } else if half.state.room() == 0 {
            let credit = self.pair.next(side, &mut half.credit, STREAM_CREDIT, half.state.incoming_tag());
            return credit.map(|credit| half.state.on_credit(credit.unwrap().aux)).is_some();
        } else {
            let wanted = 1 + self.pair.cluster.random.below(half.longest_write);
            let len = wanted.min(half.state.room()).min(half.total - half.written);
            let piece = contents(2 * stream + side, half.written + len).slice(half.written..);
            half.state.on_write(len);
            half.written += len;
            assert!(half.written - read <= MOST_UNREAD_BYTES, "a writer is too far ahead");
            self.pair.send(side, STREAM_DATA, Outgoing::new(tag, MORE, piece.into()));
        }
        true
    }

    /// Reads a piece, or the end, and says whether there was any.
    fn read(&mut self, side: usize, stream: usize) -> bool {
        let written = self.halves[1 - side].get(stream).map(|writer| (writer.written, writer.is_shut_down));
        let half = &mut self.halves[side][stream];
        if !half.reads || half.has_read_all || half.is_dropped {
            return false;
        }
        let Some(piece) = self.pair.next(side, &mut half.data, STREAM_DATA, half.state.incoming_tag()) else {
            return false;
        };
        let piece = piece.unwrap();
        let storage = piece.contents.into_storage();
        let bytes = storage.as_slice();
        assert!(*bytes == contents(2 * stream + 1 - side, half.read + bytes.len())[half.read..], "other bytes came");
        half.read += bytes.len();
        half.has_read_all = piece.aux == END;
        if half.has_read_all {
            assert_eq!(written, Some((half.read, true)), "a stream ended early");
        } else if let Some(credit) = half.state.on_read(bytes.len()) {
            self.pair.send(side, STREAM_CREDIT, Outgoing::new(half.state.outgoing_tag(), credit, Default::default()));
        }
        true
    }

    fn drop_half(&mut self, side: usize, stream: usize) {
        let (half, engine) = (&mut self.halves[side][stream], self.pair.engine(side));
        if std::mem::replace(&mut half.is_dropped, true) {
            return;
        }
        [half.data.take(), half.credit.take()].into_iter().flatten().for_each(|receive| engine.cancel_recv(receive));
        half.state.end(engine);
        if !std::mem::replace(&mut half.is_shut_down, true) {
            self.pair.send(side, STREAM_DATA, Outgoing::new(half.state.outgoing_tag(), END, Default::default()));
        }
        if !half.has_read_all {
            self.pair.send(side, STREAM_CREDIT, Outgoing::new(half.state.outgoing_tag(), STOP, Default::default()));
        }
    }

    fn all_halves(&self) -> Vec<(usize, usize)> {
        (0..2).flat_map(|side| (0..self.halves[side].len()).map(move |stream| (side, stream))).collect()
    }

    fn play(&mut self) {
        self.open();
        for _ in 0..200 {
            let all = self.all_halves();
            let random = &mut self.pair.cluster.random;
            let (side, stream) = random.pick(&all);
            match random.below(50) {
                0 => self.open(),
                1 if random.one_in(2) => self.drop_half(side, stream),
                2..6 => _ = self.accept(),
                6..30 => _ = self.write(side, stream),
                _ => _ = self.read(side, stream),
            }
            self.pair.stir();
        }
    }

    /// Goes on until nobody can. Only a writer whose reader does not read may be left waiting.
    fn complete(&mut self) {
        let mut busy = true;
        while busy {
            busy = self.accept();
            for (side, stream) in self.all_halves() {
                while self.write(side, stream) | self.read(side, stream) {
                    busy = true;
                }
            }
            busy |= self.pair.cluster.run_dry() > 0;
        }
        for (side, stream) in self.all_halves() {
            let (writer, reader) = (&self.halves[side][stream], &self.halves[1 - side][stream]);
            assert!(
                writer.is_shut_down || !(reader.reads || reader.is_dropped),
                "a writer of stream {stream} is stuck"
            );
            assert!(reader.has_read_all || reader.is_dropped || !reader.reads, "a reader of stream {stream} is stuck");
        }
    }
}

#[test]
fn byte_streams_deliver_in_order_and_an_unread_one_holds_up_no_other() {
    super::for_seeds(0..25, |seed| {
        let mut streams = Streams { pair: Pair::new(seed), halves: Default::default(), accepting: None };
        streams.play();
        streams.complete();
        streams.all_halves().into_iter().for_each(|(side, stream)| streams.drop_half(side, stream));
        streams.accepting.into_iter().for_each(|receive| streams.pair.engine(1).cancel_recv(receive));
        streams.pair.cluster.run_dry();
        for engine in streams.pair.cluster.nodes.iter().map(|node| &node.engine) {
            assert!(engine.unfinished().is_empty(), "dropped streams have left {:?}", engine.unfinished());
        }
        streams.pair.wind_down();
    });
}

//! The runs of bytes of one element. Regular patterns stay folded, so a vector of any length takes constant room.

use std::ops::ControlFlow;
use std::sync::Arc;

#[derive(Clone, Default)]
pub struct Layout {
    /// In the order of packing. None is empty.
    pieces: Vec<Piece>,
    size: u64,
}

/// `count` copies of `body`, of which the first is at `offset`.
#[derive(Clone)]
struct Piece {
    offset: i64,
    count: u64,
    stride: i64,
    body: Body,
}

#[derive(Clone)]
enum Body {
    Run(u64),
    Nested(Arc<Layout>),
}

impl Layout {
    pub fn run(len: u64) -> Layout {
        let mut layout = Layout { pieces: Vec::new(), size: len };
        if len > 0 {
            layout.push_run(0, len);
        }
        layout
    }

    /// In bytes, when packed.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Where the bytes begin, if they are one run.
    #[inline]
    pub fn single_run(&self) -> Option<i64> {
        if let [Piece { offset, count: 1, body: Body::Run(_), .. }] = self.pieces[..] { Some(offset) } else { None }
    }

    /// Appends `count` copies of `part`. The caller has checked that no size or offset overflows.
    pub fn add(&mut self, offset: i64, count: u64, stride: i64, part: &Arc<Layout>) {
        if count == 0 || part.size == 0 {
            return;
        }
        self.size += count * part.size;
        let (offset, body) = match part.single_run() {
            Some(start) if count == 1 || stride == part.size as i64 => {
                return self.push_run(offset + start, count * part.size);
            }
            Some(start) => (offset + start, Body::Run(part.size)),
            None => (offset, Body::Nested(part.clone())),
        };
        self.pieces.push(Piece { offset, count, stride, body });
    }

    fn push_run(&mut self, offset: i64, len: u64) {
        match self.pieces.last_mut() {
            Some(Piece { offset: start, count: 1, body: Body::Run(last), .. }) if *start + *last as i64 == offset => {
                *last += len;
            }
            _ => self.pieces.push(Piece { offset, count: 1, stride: 0, body: Body::Run(len) }),
        }
    }

    /// Visits each run's offset from `base` and its length, after passing over the first `skip` packed bytes.
    pub fn walk(
        &self,
        base: i64,
        skip: &mut u64,
        visit: &mut impl FnMut(i64, u64) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        for piece in &self.pieces {
            let each = match &piece.body {
                Body::Run(len) => *len,
                Body::Nested(layout) => layout.size,
            };
            let passed = if *skip == 0 { 0 } else { piece.count.min(*skip / each) };
            *skip -= passed * each;
            for copy in passed..piece.count {
                let start = base + piece.offset + copy as i64 * piece.stride;
                match &piece.body {
                    Body::Run(len) => {
                        let skipped = std::mem::take(skip);
                        visit(start + skipped as i64, len - skipped)?;
                    }
                    Body::Nested(layout) => layout.walk(start, skip, visit)?,
                }
            }
        }
        ControlFlow::Continue(())
    }
}

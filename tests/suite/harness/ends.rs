//! Two ends of a conversation, so that one test covers both a [`Peer`] and a [`Group`].

use tagwire::{
    CallFuture, Envelope, Error, ErrorKind, Group, Payload, Peer, RecvBuffer, RecvFuture, RecvIntoFuture,
    RequestStream, Result, SendFuture, TagFilter, Transport, Worker,
};

use super::{Job, Rank, assert_fails};

/// One of two processes' view of the other.
#[derive(Clone)]
pub enum End {
    Peer(Peer, Worker),
    /// A group of two.
    Group(Group),
}

/// Calls the method of that name on either kind of end.
macro_rules! forward {
    ($end:expr, $method:ident($($argument:expr),*) $(.$wait:tt)?) => {
        match $end {
            End::Peer(peer, _) => peer.$method($($argument),*)$(.$wait)?,
            End::Group(group) => group.$method(1 - group.rank(), $($argument),*)$(.$wait)?,
        }
    };
}

impl End {
    pub fn send(&self, tag: u64, payload: impl Into<Payload>) -> SendFuture {
        forward!(self, send(tag, payload))
    }

    pub fn send_sync(&self, tag: u64, payload: impl Into<Payload>) -> SendFuture {
        forward!(self, send_sync(tag, payload))
    }

    pub fn recv(&self, tag: impl Into<TagFilter>) -> RecvFuture {
        forward!(self, recv(tag))
    }

    pub fn recv_into<B: RecvBuffer>(&self, tag: impl Into<TagFilter>, buffer: B) -> RecvIntoFuture<B> {
        forward!(self, recv_into(tag, buffer))
    }

    pub async fn probe(&self, tag: impl Into<TagFilter>) -> Result<Envelope> {
        forward!(self, probe(tag).await)
    }

    pub fn try_probe(&self, tag: impl Into<TagFilter>) -> Option<Envelope> {
        forward!(self, try_probe(tag))
    }

    pub fn call(&self, method: u64, payload: impl Into<Payload>) -> CallFuture {
        forward!(self, call(method, payload))
    }

    pub fn requests(&self) -> RequestStream {
        match self {
            End::Peer(peer, _) => peer.requests(TagFilter::ANY),
            End::Group(group) => group.requests(TagFilter::ANY),
        }
    }

    pub async fn close(&self) -> Result<()> {
        match self {
            End::Peer(peer, _) => peer.close().await,
            End::Group(group) => group.close().await,
        }
    }

    pub fn worker(&self) -> &Worker {
        match self {
            End::Peer(_, worker) => worker,
            End::Group(group) => group.worker(),
        }
    }

    pub fn transport(&self) -> Option<Transport> {
        match self {
            End::Peer(peer, _) => Some(peer.transport()),
            End::Group(group) => group.transport(1 - group.rank()),
        }
    }

    /// The source that the other end's messages carry.
    pub fn other(&self) -> usize {
        match self {
            End::Peer(peer, _) => peer.id(),
            End::Group(group) => 1 - group.rank(),
        }
    }

    /// Asserts an error of `kind`, which in a group must name the other rank.
    #[track_caller]
    pub fn assert_blames_other<T>(&self, result: Result<T>, kind: ErrorKind) -> Error {
        let error = assert_fails(result, kind, &[]);
        if let End::Group(_) = self {
            assert_eq!(error.rank(), Some(self.other()), "{error}");
            assert!(error.to_string().contains(&format!("rank {}", self.other())), "{error}");
        }
        error
    }
}

impl Rank {
    /// Rank 0 listens and rank 1 connects.
    pub async fn connect_pair(&self, worker: &Worker) -> Peer {
        let note = format!("address-{}", self.pairs_connected.replace(self.pairs_connected.get() + 1));
        if self.rank == 0 {
            let listener = worker.listen("127.0.0.1:0").await.unwrap();
            self.post(&note, listener.local_addr());
            listener.accept().await.unwrap()
        } else {
            worker.connect(self.wait(&note).await).await.unwrap()
        }
    }
}

impl Job {
    /// Runs a job of two ranks twice: as a pair of peers, and as a group.
    pub fn run_ends(self, body: impl AsyncFn(Rank, End)) {
        self.clone().run(async |me| {
            let worker = Worker::new().unwrap();
            let peer = me.connect_pair(&worker).await;
            body(me, End::Peer(peer, worker)).await;
        });
        self.run(async |me| body(me, End::Group(tagwire::init().await.unwrap())).await);
    }

    /// Runs `body` at both ends of a connection between two ranks.
    pub fn run_peers(self, body: impl AsyncFnOnce(&Rank, &Peer)) {
        self.run(async |me| {
            let peer = me.connect_pair(&Worker::new().unwrap()).await;
            body(&me, &peer).await;
        });
    }

    /// Runs `body` between `init` and `close`.
    pub fn run_world(self, body: impl AsyncFnOnce(Rank, &Group)) {
        self.run(async |me| {
            let world = tagwire::init().await.unwrap();
            body(me, &world).await;
            world.close().await.unwrap();
        });
    }

    /// Like [`Job::run_ends`], and closes each end after `body`.
    pub fn run_ends_and_close(self, body: impl AsyncFn(&Rank, &End)) {
        self.run_ends(async |me, end| {
            body(&me, &end).await;
            end.close().await.unwrap();
        });
    }
}

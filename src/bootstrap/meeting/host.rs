//! Rank 0's side of the meeting.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};

use super::{Badge, Call, Reply, Response, Round, board::Board, lost};
use crate::{
    Error, ErrorKind, Result,
    bootstrap::root::{Root, Summons},
    setup::{
        Fault,
        door::{self, Visitor},
        greet::Greeting,
        network::Network,
        socket::{Address, Socket, random_name, require_same_user},
        thread::Task,
    },
};

/// How long a failed meeting stays open, so that ranks that are just starting or calling again learn why.
const LINGER: Duration = Duration::from_millis(500);

pub(super) struct Host {
    badge: Badge,
    desk: Arc<Desk>,
    door: Option<Task<()>>,
}

/// What the tasks that serve guests share.
struct Desk {
    board: watch::Sender<Board>,
    greeting: Greeting,
    /// The Unix socket to which TCP visitors are sent, if there is no secret.
    redirect: Option<String>,
    /// One for each connection that may be kept.
    seats: Semaphore,
}

impl Host {
    pub fn open(summons: Summons, badge: Badge, greeting: Greeting, network: &Network) -> Result<Host> {
        let Summons { size, root, mut listeners, .. } = summons;
        let has_secret = greeting.secret.is_some();
        if listeners.is_empty() {
            listeners = root.listen(network, has_secret)?;
        }
        let redirect = (!has_secret && !matches!(root, Root::Local(_))).then(random_name).transpose()?;
        let unix = redirect.iter().map(|name| Address::Local(name.clone()).listen());
        let listeners = listeners.into_iter().map(Ok).chain(unix).map(|listener| Socket::new(listener?));
        let listeners: Vec<_> = listeners.collect::<Result<_, _>>().map_err(|why| Error::io("cannot listen", why))?;

        let on_loopback = |listener: &Socket| {
            listener
                .raw()
                .local_addr()
                .is_ok_and(|address| address.as_socket().is_none_or(|tcp| tcp.ip().is_loopback()))
        };
        let board = watch::Sender::new(Board::new(size, listeners.iter().all(on_loopback), has_secret));
        // The other descriptors are for the door, this rank's own connections and the program.
        let seats = Semaphore::new((door::descriptor_limit().saturating_sub(64) / 2).min(size));
        let desk = Arc::new(Desk { board, greeting, redirect, seats });
        let doorman = desk.clone();
        let door = Task::spawn(async move {
            door::serve(&listeners, |visitor| doorman.clone().vet(visitor)).await;
            Ok(())
        });
        let host = Host { badge, desk, door: Some(door) };
        host.desk.update(|board| board.dismiss(0));
        Ok(host)
    }

    pub async fn exchange(&self, round: Round, part: Vec<u8>) -> Result<Vec<u8>> {
        // No guest can hold rank 0's number: a process that has it listens rather than calls.
        let _ = self.desk.update(|board| board.hear(self.badge, Call::Part((round, part))));
        self.desk.wait(|board| owned_outcome(board, round)).await
    }

    pub async fn failure(&self) -> Error {
        self.desk.wait(|board| board.failure.clone()).await
    }

    pub async fn fail(self, call: Call) -> Option<Error> {
        let _ = self.desk.update(|board| board.hear(self.badge, call));
        let failure = self.desk.board.borrow().failure.clone();
        self.adjourn(LINGER).await;
        failure
    }

    /// Waits until every guest has had the last word, and closes the door, so that the address is free again.
    pub async fn adjourn(mut self, patience: Duration) {
        let _ = timeout(patience, self.desk.wait(|board| board.all_dismissed().then_some(()))).await;
        if let Some(door) = self.door.take() {
            door.cancel().await;
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.desk.update(|board| board.fail(lost(0, "it stopped joining")));
    }
}

impl Desk {
    fn update<T>(&self, change: impl FnOnce(&mut Board) -> T) -> T {
        let mut result = None;
        // Waking every guest's task at every call would take quadratic time.
        self.board.send_if_modified(|board| {
            let before = board.progress();
            result = Some(change(board));
            board.progress() != before
        });
        result.expect("the closure has run")
    }

    async fn wait<T>(&self, look: impl Fn(&Board) -> Option<T>) -> T {
        let mut changes = self.board.subscribe();
        loop {
            if let Some(found) = look(&changes.borrow_and_update()) {
                return found;
            }
            let _ = changes.changed().await;
        }
    }

    async fn vet(self: Arc<Desk>, visitor: Visitor) -> Result<(), Fault> {
        let Visitor { socket, shortage } = visitor;
        let note = |why: &dyn std::fmt::Display| {
            self.update(|board| board.last_refusal = Some(format!("{}: {why}", socket.peer_name())));
        };
        self.greeting.as_acceptor(&socket).await.inspect_err(|fault| match fault {
            Fault::Refused(refusal) if !refusal.is_somebody_else() => note(refusal),
            _ => {}
        })?;
        let (badge, call) = socket.recv().await?;
        if self.greeting.secret.is_none() {
            if let Some(name) = self.redirect.clone().filter(|_| !socket.is_local()) {
                return Ok(socket.send(&(Reply::Redirect(name), false)).await?);
            }
            // The guest makes the same check, and words the error.
            require_same_user(socket.raw()).inspect_err(|error| note(error))?;
        }
        if let Some(error) = shortage {
            self.update(|board| board.fail(Error::new(ErrorKind::Io, format!("rank 0: {error}")).with_rank(0)));
        }
        tokio::spawn(async move { self.serve(socket, badge, call).await });
        Ok(())
    }

    /// Answers a guest's calls until its connection is given up.
    async fn serve(&self, socket: Socket, badge: Badge, mut call: Call) {
        let rank = badge.rank as usize;
        let seat = self.seats.try_acquire().ok();
        let fault = loop {
            let round = if let Call::Part((round, _)) = call { round } else { Round::Ready };
            if let Err(reply) = self.update(|board| board.hear(badge, call)) {
                let _ = socket.send(&(reply, false)).await;
                return;
            }
            match self.answer(&socket, round, seat.is_some()).await {
                Ok(Next::Call(next)) => call = next,
                Ok(Next::CallsAgain) => return,
                Ok(Next::Dismissed) => break None,
                Err(fault) => break Some(fault),
            }
        };
        self.update(|board| {
            fault.into_iter().for_each(|fault| board.fail(lost(rank, fault)));
            board.dismiss(rank);
        });
    }

    async fn answer(&self, socket: &Socket, round: Round, seated: bool) -> Result<Next, Fault> {
        let next_call = async || socket.recv().await.map(|(_, call): (Badge, Call)| Next::Call(call));
        let outcome = tokio::select! {
            biased;
            outcome = self.wait(|board| owned_outcome(board, round)) => outcome,
            () = socket.stirs(), if seated => return next_call().await,
            () = async {}, if !seated => {
                socket.send::<Response>(&(Reply::Later, false)).await?;
                return Ok(Next::CallsAgain);
            }
        };
        let last = outcome.is_err() || round == Round::Ready;
        socket.send::<Response>(&(outcome.map_or_else(Reply::Failed, Reply::Done), seated && !last)).await?;
        if last || !seated {
            return Ok(if last { Next::Dismissed } else { Next::CallsAgain });
        }
        tokio::select! {
            () = socket.stirs() => next_call().await,
            error = self.wait(|board| board.failure.clone()) => {
                socket.send::<Response>(&(Reply::Failed(error), false)).await?;
                Ok(Next::Dismissed)
            }
        }
    }
}

/// What follows an answer.
enum Next {
    Call(Call),
    CallsAgain,
    Dismissed,
}

fn owned_outcome(board: &Board, round: Round) -> Option<Result<Vec<u8>>> {
    board.outcome(round).map(|outcome| outcome.cloned().map_err(Error::clone))
}

//! Rank 0's side of the bootstrap.

use std::{sync::Arc, time::Duration};

use rustix::event::{EventfdFlags, eventfd};
use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};

use super::{
    Identity, Message, Reply, Response, Round, lost,
    state::{Reach, RootState},
};
use crate::{
    Error, ErrorKind, Result,
    bootstrap::{
        address::{JobSpec, RootAddress},
        ticket::Occasion,
    },
    setup::{
        Fault,
        accept::{self, PendingConnection},
        address::{Address, random_name},
        auth::Authenticator,
        network::Network,
        socket::Socket,
        thread::Task,
        users::require_same_user,
    },
};

/// How long a failed bootstrap waits for the ranks that have turned up to come and learn why. One that is not connected
/// comes only once its own dials have ended.
const LINGER_FOR_MEMBERS: Duration = Duration::from_secs(4);
/// How much longer it stays open for ranks that are just starting.
const LINGER: Duration = Duration::from_millis(500);

pub(super) struct Root {
    /// The port on which it listens, unless it uses only a Unix socket.
    pub port: Option<u16>,
    identity: Identity,
    shared: Arc<Shared>,
    accept_loop: Option<Task<()>>,
}

/// What the tasks that serve clients share.
struct Shared {
    state: watch::Sender<RootState>,
    authenticator: Authenticator,
    job: Option<[u8; 32]>,
    /// The Unix socket to which TCP clients are sent, if there is no secret.
    redirect: Option<String>,
    /// One permit for each client connection that may stay open between messages.
    slots: Semaphore,
}

impl Root {
    pub fn open(
        mut spec: JobSpec,
        identity: Identity,
        occasion: Occasion,
        authenticator: Authenticator,
        network: &Network,
    ) -> Result<Root> {
        if spec.listeners.is_empty() {
            spec.listeners = spec.listen(network)?;
        }
        let JobSpec { size, root, listeners, .. } = spec;
        let port = listeners.iter().find_map(|listener| Some(listener.local_addr().ok()?.as_socket()?.port()));
        let has_secret = authenticator.secret.is_some();
        let redirect = (!has_secret && !matches!(root, RootAddress::Local(_))).then(random_name).transpose()?;
        let unix = redirect.iter().map(|name| Address::Local(name.clone()).listen());
        let listeners = listeners.into_iter().map(Ok).chain(unix).map(|listener| Socket::new(listener?));
        let listeners: Vec<_> = listeners.collect::<Result<_, _>>().map_err(|why| Error::io("cannot listen", why))?;

        // With no descriptor left at all, the other ranks could not even be accepted and told so.
        eventfd(0, EventfdFlags::CLOEXEC).map_err(|why| Error::io("rank 0 cannot accept the other ranks", why))?;

        let on_loopback = |listener: &Socket| {
            listener
                .raw()
                .local_addr()
                .is_ok_and(|address| address.as_socket().is_none_or(|tcp| tcp.ip().is_loopback()))
        };
        let reach = match listeners.iter().all(on_loopback) {
            true if !has_secret && root.may_span_machines() => Reach::ThisMachineForLackOfSecret,
            true => Reach::ThisMachine,
            false => Reach::Network,
        };
        let state = watch::Sender::new(RootState::new(size, reach, occasion));
        // The other descriptors are for the accept loop, this rank's own connections and the program.
        let slots = Semaphore::new((accept::descriptor_limit().saturating_sub(64) / 2).min(size));
        let shared = Arc::new(Shared { state, authenticator, job: identity.job, redirect, slots });
        let acceptor = shared.clone();
        let accept_loop = Task::spawn(async move {
            accept::serve(&listeners, |pending| acceptor.clone().admit(pending)).await;
            Ok(())
        });
        let root = Root { port, identity, shared, accept_loop: Some(accept_loop) };
        root.shared.update(|state| state.release(0));
        Ok(root)
    }

    pub async fn exchange(&self, round: Round, part: Vec<u8>) -> Result<Vec<u8>> {
        // No client can hold rank 0's number: a process that has it listens rather than dials.
        let _ = self.shared.update(|state| state.record(self.identity, Message::Part((round, part))));
        self.shared.wait(|state| owned_outcome(state, round)).await
    }

    pub async fn failure(&self) -> Error {
        self.shared.wait(|state| state.failure.clone()).await
    }

    pub fn occasion(&self) -> Occasion {
        self.shared.state.borrow().next_occasion()
    }

    pub async fn fail(&mut self, message: Message) -> Option<Error> {
        let _ = self.shared.update(|state| state.record(self.identity, message));
        let failure = self.shared.state.borrow().failure.clone();
        let _ = timeout(LINGER_FOR_MEMBERS, self.shared.wait(|state| state.all_present_released().then_some(()))).await;
        let begins_again = failure.as_ref().is_some_and(|error| self.occasion().begins_again_after(error));
        self.finish(if begins_again { Duration::ZERO } else { LINGER }).await;
        failure
    }

    /// Waits until every client has had its final reply, and stops the accept loop, so that the address is free again.
    pub async fn finish(&mut self, patience: Duration) {
        let _ = timeout(patience, self.shared.wait(|state| state.all_released().then_some(()))).await;
        if let Some(accept_loop) = self.accept_loop.take() {
            accept_loop.cancel().await;
        }
    }
}

impl Drop for Root {
    fn drop(&mut self) {
        self.shared.update(|state| state.fail(lost(0, "it stopped joining")));
    }
}

impl Shared {
    fn update<T>(&self, change: impl FnOnce(&mut RootState) -> T) -> T {
        let mut result = None;
        // Waking every client's task at every message would take quadratic time.
        self.state.send_if_modified(|state| {
            let before = state.progress();
            result = Some(change(state));
            state.progress() != before
        });
        result.expect("the closure has run")
    }

    async fn wait<T>(&self, look: impl Fn(&RootState) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(found) = look(&changes.borrow_and_update()) {
                return found;
            }
            let _ = changes.changed().await;
        }
    }

    async fn admit(self: Arc<Shared>, pending: PendingConnection) -> Result<(), Fault> {
        let PendingConnection { socket, shortage } = pending;
        let note = |why: &dyn std::fmt::Display| {
            self.update(|state| state.last_refusal = Some(format!("{}: {why}", socket.peer_name())));
        };
        self.authenticator.as_acceptor(&socket).await.inspect_err(|fault| match fault {
            Fault::Refused(refusal) if !refusal.is_somebody_else() => note(refusal),
            _ => {}
        })?;
        let (identity, message): (Identity, Message) = socket.recv().await?;
        if identity.job.zip(self.job).is_some_and(|(theirs, ours)| theirs != ours) {
            note(&"it belongs to another job with the same TAGWIRE_ROOT");
            return Ok(socket.send(&(Reply::OtherJob, false)).await?);
        }
        if self.authenticator.secret.is_none() {
            if let Some(name) = self.redirect.clone().filter(|_| !socket.is_local()) {
                return Ok(socket.send(&(Reply::Redirect(name), false)).await?);
            }
            // The client makes the same check, and words the error.
            require_same_user(socket.raw()).inspect_err(|error| note(error))?;
        }
        if let Some(error) = shortage {
            self.update(|state| state.fail(Error::new(ErrorKind::Io, format!("rank 0: {error}")).with_rank(0)));
        }
        tokio::spawn(async move { self.serve(socket, identity, message).await });
        Ok(())
    }

    /// Answers a client's messages until its connection closes.
    async fn serve(&self, socket: Socket, mut identity: Identity, mut message: Message) {
        let rank = identity.rank as usize;
        let slot = self.slots.try_acquire().ok();
        let fault = loop {
            let round = if let Message::Part((round, _)) = message { round } else { Round::Ready };
            if let Err(reply) = self.update(|state| state.record(identity, message)) {
                let _ = socket.send(&(reply, false)).await;
                return;
            }
            self.update(|state| state.is_connected[rank] = slot.is_some());
            match self.answer(&socket, identity, round, slot.is_some()).await {
                Ok(Next::Message((sender, next))) => {
                    (identity.expects_restarts, message) = (sender.expects_restarts, next);
                }
                Ok(Next::Reconnects) => return,
                Ok(Next::Released) => break None,
                Err(fault) => break Some(fault),
            }
        };
        self.update(|state| {
            fault.into_iter().for_each(|fault| state.fail(lost(rank, fault)));
            state.release(rank);
        });
    }

    async fn answer(&self, socket: &Socket, client: Identity, round: Round, kept: bool) -> Result<Next, Fault> {
        let next_message = async || socket.recv().await.map(Next::Message);
        let must_be_told =
            |state: &RootState| (state.occasion.expects_restarts && !client.expects_restarts).then_some(());
        let outcome = tokio::select! {
            biased;
            () = self.wait(must_be_told) => {
                socket.send::<Response>(&(Reply::ExpectRestarts, kept)).await?;
                return if kept { next_message().await } else { Ok(Next::Reconnects) };
            }
            outcome = self.wait(|state| owned_outcome(state, round)) => outcome,
            () = socket.readable(), if kept => return next_message().await,
            () = async {}, if !kept => {
                socket.send::<Response>(&(Reply::Later, false)).await?;
                return Ok(Next::Reconnects);
            }
        };
        let last = outcome.is_err() || round == Round::Ready;
        socket.send::<Response>(&(outcome.map_or_else(Reply::Failed, Reply::Done), kept && !last)).await?;
        if last || !kept {
            return Ok(if last { Next::Released } else { Next::Reconnects });
        }
        tokio::select! {
            () = socket.readable() => next_message().await,
            error = self.wait(|state| state.failure.clone()) => {
                socket.send::<Response>(&(Reply::Failed(error), false)).await?;
                Ok(Next::Released)
            }
        }
    }
}

/// What follows an answer.
enum Next {
    Message((Identity, Message)),
    Reconnects,
    Released,
}

fn owned_outcome(state: &RootState, round: Round) -> Option<Result<Vec<u8>>> {
    state.outcome(round).map(|outcome| outcome.cloned().map_err(Error::clone))
}

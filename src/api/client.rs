//! A caller that connects when it must, and repeats the calls that are known not to have run.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Either, Shared, select};

use crate::setup::peers;
use crate::{Error, ErrorKind, Payload, Peer, Result, Worker};

/// The pause between two attempts to connect doubles from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(2), Duration::from_secs(1));
/// An attempt ends if no host has answered in this time, since the name may have moved.
const SILENCE: Duration = Duration::from_secs(2);

/// Calls a service at one address, across its restarts. Made by [`Worker::client`]. Clones share one connection.
///
/// It connects on first use and after a loss, and looks the name up anew each time. It repeats a call only if that
/// [cannot have run](Error::may_have_run), so no call runs twice. It is also a tower `Service<(u64, Bytes)>`.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    worker: Worker,
    address: String,
    state: Mutex<State>,
}

/// One attempt to connect, which goes on while nobody waits. A failure comes with its time.
type Attempt = Shared<BoxFuture<'static, Result<Peer, (Error, Instant)>>>;

#[derive(Default)]
struct State {
    peer: Option<Peer>,
    attempt: Option<Attempt>,
    /// When the last attempt began, and how long the next must wait from then. `None` once a server has been of use.
    backoff: Option<(Instant, Duration)>,
}

impl Worker {
    /// A client of the service at `host:port` or `unix:PATH`. It does not connect yet.
    pub fn client(&self, address: impl ToString) -> Client {
        Client(Arc::new(Inner { worker: self.clone(), address: address.to_string(), state: Mutex::default() }))
    }
}

impl Client {
    /// As [`Peer::call`]. While there is no connection it tries to make one, with pauses of up to a second, for up to the
    /// [peer timeout](crate::Builder::peer_timeout). Calls that wait for a connection, or are repeated, keep no order.
    ///
    /// # Errors
    /// Those of [`Worker::connect`] and [`Peer::call`]. One that waiting cannot mend, such as a wrong secret, comes at once.
    ///
    /// # Cancel safety
    /// As for [`Peer::call`].
    pub fn call(&self, method: u64, payload: impl Into<Payload>) -> BoxFuture<'static, Result<Bytes>> {
        let (client, payload) = (self.clone(), payload.into().into_bytes());
        let present = self.state().peer.clone();
        let first = present.map(|peer| (peer.call(method, payload.clone()), peer.id()));
        Box::pin(async move {
            if let Some((reply, peer)) = first
                && let Some(result) = client.unless_repeatable(reply.await, peer)
            {
                return result;
            }
            // Boxed apart, so that the common case allocates and moves little.
            Box::pin(client.connect_and_call(method, payload)).await
        })
    }

    async fn connect_and_call(&self, method: u64, payload: Bytes) -> Result<Bytes> {
        let mut waited = Duration::ZERO;
        loop {
            let since = Instant::now();
            let peer = self.connection(since, waited).await?;
            waited += since.elapsed();
            if let Some(result) = self.unless_repeatable(peer.call(method, payload.clone()).await, peer.id()) {
                self.state().backoff = None;
                return result;
            }
        }
    }

    /// The result of a call over the peer with this id; `None` if it should be repeated over another.
    fn unless_repeatable(&self, result: Result<Bytes>, peer: usize) -> Option<Result<Bytes>> {
        if !result.as_ref().is_err_and(|error| !error.may_have_run() && error.kind() != ErrorKind::TooLarge) {
            return Some(result);
        }
        self.forget(peer);
        None
    }

    /// The present connection, which is made first if there is none, as for a call.
    pub fn peer(&self) -> impl Future<Output = Result<Peer>> + Send + 'static + use<> {
        let client = self.clone();
        async move {
            let present = client.state().peer.clone();
            present.into_iter().filter(Peer::is_closed).for_each(|closed| client.forget(closed.id()));
            let peer = client.connection(Instant::now(), Duration::ZERO).await?;
            client.state().backoff = None;
            Ok(peer)
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes no more calls over the peer with this id. It closes once those that are under way have ended.
    fn forget(&self, id: usize) {
        let forgotten = self.state().peer.take_if(|peer| peer.id() == id);
        drop(forgotten);
    }

    /// A connection for a caller that has had none `since` then, and had `waited` so long for earlier ones.
    async fn connection(&self, since: Instant, waited: Duration) -> Result<Peer> {
        let Inner { worker, address, .. } = &*self.0;
        let (patience, mut last_failure) = (worker.reactor().config().peer_timeout, None);
        let deadline = since + patience.saturating_sub(waited);
        while Instant::now() < deadline {
            let attempt = match self.peer_or_attempt() {
                Either::Left(peer) => return Ok(peer),
                Either::Right(attempt) => attempt,
            };
            // The set-up thread has a timer, which the caller's executor may lack.
            let expiry = worker.setup().spawn(async move { tokio::time::sleep_until(deadline.into()).map(Ok).await });
            let outcome = match select(attempt.clone(), expiry).await {
                Either::Left((outcome, _)) => outcome,
                Either::Right((Ok(()), _)) => break,
                Either::Right((Err(error), _)) => return Err(error.before_running()),
            };
            let mut state = self.state();
            if state.attempt.take_if(|known| known.ptr_eq(&attempt)).is_some() {
                state.peer = outcome.clone().ok();
            }
            match outcome {
                Err((error, at)) if at >= since && is_lasting(&error) => return Err(error.before_running()),
                Err((error, _)) => last_failure = Some(error),
                Ok(_) => {}
            }
        }
        let silent =
            || Error::new(ErrorKind::TimedOut, format!("cannot connect to {address}: no server there takes calls"));
        let error = last_failure.unwrap_or_else(silent);
        Err(error.followed_by(format_args!("; gave up after {patience:?} (TAGWIRE_PEER_TIMEOUT)")).before_running())
    }

    fn peer_or_attempt(&self) -> Either<Peer, Attempt> {
        let State { peer, attempt, backoff } = &mut *self.state();
        if let Some(peer) = peer {
            return Either::Left(peer.clone());
        }
        let begin = || {
            let (now, worker, address) = (Instant::now(), self.0.worker.clone(), self.0.address.clone());
            let start = backoff.map_or(now, |(last, pause)| now.max(last + jittered(pause)));
            *backoff = Some((start, backoff.map_or(PAUSES.0, |(_, pause)| (2 * pause).min(PAUSES.1))));
            let reactor = worker.reactor().clone();
            let task = worker.setup().spawn(async move {
                // A timer rounds up to the next millisecond.
                if start > now {
                    tokio::time::sleep_until(start.into()).await;
                }
                Ok(peers::connect(reactor, address, Some(SILENCE)).await.map_err(|error| (error, Instant::now())))
            });
            let claim =
                async move { Ok(Peer::new(worker, task.await.map_err(|error| (error, Instant::now()))??.claim())) };
            claim.boxed().shared()
        };
        Either::Right(attempt.get_or_insert_with(begin).clone())
    }
}

/// Whether a later attempt to connect would fail in the same way.
fn is_lasting(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Config | ErrorKind::Denied | ErrorKind::Protocol)
}

/// From half of `pause` to all of it, so that the clients of a server that has restarted do not all come at once.
fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(1.0 - f64::from(getrandom::u32().unwrap_or(0)) / f64::from(u32::MAX) / 2.0)
}

impl tower_service::Service<(u64, Bytes)> for Client {
    type Response = Bytes;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Bytes>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (method, payload): (u64, Bytes)) -> Self::Future {
        Client::call(self, method, payload)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("address", &self.0.address).finish_non_exhaustive()
    }
}

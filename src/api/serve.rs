//! Runs a tower service for the calls of one peer, or of all that a listener accepts.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::{FutureExt, StreamExt};
use tokio::sync::{Semaphore, watch};
use tokio::task::{JoinError, JoinSet};
use tower_service::Service;

use super::request::{Cancelled, Duty};
use crate::proto::wire::Outcome;
use crate::{Error, ErrorKind, Listener, Peer, Request, Result, TagFilter};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A peer is served no further while it leaves this many error replies unread. The service's own limits end with its
/// futures, and so do not cover them.
const MOST_UNSENT_FAILURES: usize = 1024;

impl Listener {
    /// Serves the calls of every peer that connects, until `shutdown` resolves. It needs a tokio runtime.
    ///
    /// Each peer gets a clone of `service`, and each request a task of its own, once the service is ready for it. The
    /// service answers through the [`Request`]. If it returns an error without having answered, the caller gets
    /// [`Failed`](ErrorKind::Failed) with that error's text. A call that is [cancelled](Request::cancelled) is passed
    /// over, or has its future dropped.
    ///
    /// After `shutdown` it stops listening and [drains](Peer::drain) every peer. So no call is lost: it is either
    /// answered, or refused in a way that lets a [`Client`](crate::Client) repeat it at the next server.
    ///
    /// # Errors
    /// `Failed` if the service's `poll_ready` has failed, which ends serving as `shutdown` does. `TimedOut` if a peer was
    /// not drained within the [close timeout](crate::Builder::close_timeout). A peer that is lost is no error.
    ///
    /// # Cancel safety
    /// Dropping the future stops listening. Requests that have begun run on, and each peer closes behind its last.
    pub fn serve<S>(
        mut self,
        service: S,
        shutdown: impl Future<Output = ()> + Send + 'static,
    ) -> impl Future<Output = Result<()>> + Send + 'static
    where
        S: Service<Request, Response = ()> + Clone + Send + 'static,
        S::Future: Send + 'static,
        S::Error: Into<BoxError>,
    {
        let mut result = check(&service);
        async move {
            let ((stop, stopped), mut peers, mut shutdown) = (watch::channel(false), JoinSet::new(), pin!(shutdown));
            while result.is_ok() {
                tokio::select! {
                    biased;
                    () = &mut shutdown => break,
                    Some(ended) = peers.join_next() => result = verdict(ended, &mut peers),
                    accepted = self.accept() => {
                        result = accepted.map(|peer| _ = peers.spawn(serve_peer(peer, service.clone(), stopped.clone())));
                    }
                }
            }
            self.listening.stop();
            stop.send_replace(true);
            while let Ok(peer) = self.accept().await {
                peers.spawn(peer.drain().map(Ending::Drained));
            }
            while let Some(ended) = peers.join_next().await {
                result = result.and(verdict(ended, &mut peers));
            }
            result
        }
    }
}

impl Peer {
    /// As [`Listener::serve`], for this peer's calls, until either end closes. [`drain`](Peer::drain) ends it without loss.
    ///
    /// # Errors
    /// `Failed` if the service's `poll_ready` has failed; the peer is then drained. Otherwise the reason why the peer was
    /// lost.
    ///
    /// # Cancel safety
    /// Dropping the future leaves further calls waiting, and refuses one that the service was not ready for. Requests that
    /// have begun run on.
    pub fn serve<S>(&self, service: S) -> impl Future<Output = Result<()>> + Send + 'static + use<S>
    where
        S: Service<Request, Response = ()> + Clone + Send + 'static,
        S::Future: Send + 'static,
        S::Error: Into<BoxError>,
    {
        let (peer, checked) = (self.clone(), check(&service));
        async move {
            let (_never, stopped) = watch::channel(false);
            let ending = match checked {
                Ok(()) => serve_peer(peer, service, stopped).await,
                Err(error) => Ending::ServiceFailed(error, peer),
            };
            match ending {
                Ending::Gone(result) | Ending::Drained(result) => result,
                Ending::ServiceFailed(error, peer) => peer.drain().map(|_| Err(error)).await,
            }
        }
    }
}

/// Why a peer is no longer served.
enum Ending {
    Gone(Result<()>),
    Drained(Result<()>),
    /// The peer has yet to be drained.
    ServiceFailed(Error, Peer),
}

/// What the end of one peer's task means for the listener.
fn verdict(ended: Result<Ending, JoinError>, peers: &mut JoinSet<Ending>) -> Result<()> {
    match ended {
        Ok(Ending::Drained(Err(error))) if error.kind() == ErrorKind::TimedOut => Err(error),
        Ok(Ending::Gone(_) | Ending::Drained(_)) => Ok(()),
        Ok(Ending::ServiceFailed(error, peer)) => {
            peers.spawn(peer.drain().map(Ending::Drained));
            Err(error)
        }
        Err(panic) => Err(service_failed(panic)),
    }
}

fn service_failed(why: impl Into<BoxError>) -> Error {
    Error::new(ErrorKind::Failed, format!("the service has failed, and takes no more requests: {}", why.into()))
}

/// Finds a service that is broken from the start, without waiting for a request.
fn check<S: Service<Request, Error: Into<BoxError>> + Clone>(service: &S) -> Result<()> {
    let mut clone = service.clone();
    poll_fn(|cx| clone.poll_ready(cx)).now_or_never().transpose().map(drop).map_err(service_failed)
}

async fn serve_peer<S>(peer: Peer, service: S, mut stopped: watch::Receiver<bool>) -> Ending
where
    S: Service<Request, Response = (), Future: Send + 'static, Error: Into<BoxError>> + Clone + Send + 'static,
{
    tokio::select! {
        biased;
        () = stopped.wait_for(|&is_stopped| is_stopped).map(drop) => {}
        ending = take_requests(&peer, service) => {
            // Whatever has ended the requests, the replies that are due must still be delivered.
            if let Ending::Gone(_) = ending {
                let _ = peer.drain().await;
            }
            return ending;
        }
    }
    Ending::Drained(peer.drain().await)
}

/// A request that the service has not been given. Dropping it tells the caller so.
struct Waiting(Option<Request>);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Request::decline);
    }
}

async fn take_requests<S>(peer: &Peer, mut service: S) -> Ending
where
    S: Service<Request, Response = (), Future: Send + 'static, Error: Into<BoxError>> + Clone + Send + 'static,
{
    let (mut requests, failures) = (peer.requests(TagFilter::ANY), Arc::new(Semaphore::new(MOST_UNSENT_FAILURES)));
    // The request comes first. Readiness may reserve something, such as a permit, which an idle peer would keep from all.
    while let Some(request) = requests.next().await {
        let (duty, mut waiting) = match request {
            Ok(request) => (request.duty.clone(), Waiting(Some(request))),
            Err(error) => return Ending::Gone(Err(error)),
        };
        let mut watch = LateWatch::default();
        let readiness =
            poll_fn(|cx| watch.unless_cancelled(&duty, service.poll_ready(cx).map_err(service_failed), cx)).await;
        let mut is_cancelled = true;
        let has_backlog = requests.receives.look_ahead(|core| is_cancelled = duty.is_cancelled_in(core));
        match readiness {
            Some(Err(error)) => return Ending::ServiceFailed(error, peer.clone()),
            Some(Ok(())) if !is_cancelled => {
                let request = waiting.0.take().expect("it was just put there");
                // A panic costs only its own call, as it does in the request's task.
                if let Ok(handler) = catch_unwind(AssertUnwindSafe(|| Box::pin(service.call(request)))) {
                    tokio::spawn(run_handler(handler, duty, failures.clone()));
                }
            }
            // A clone gives up what was reserved.
            _ => (service, waiting.0) = (service.clone(), None),
        }
        if failures.available_permits() == 0 {
            drop(failures.acquire().await);
        } else if !has_backlog {
            // Waiting for the next request may spin, which would keep the thread from the tasks that it has just got.
            go_to_back_of_queue().await;
        }
    }
    Ending::Gone(Ok(()))
}

/// A request's task. The handler is boxed, since spawning copies a task several times.
async fn run_handler<E: Into<BoxError>>(
    mut handler: Pin<Box<impl Future<Output = Result<(), E>>>>,
    duty: Arc<Duty>,
    failures: Arc<Semaphore>,
) {
    let mut watch = LateWatch::default();
    let ended = poll_fn(|cx| watch.unless_cancelled(&duty, handler.as_mut().poll(cx), cx)).await;
    drop(handler);
    let failure = match ended {
        Some(Err(error)) => Some(duty.answer(Outcome::Failed, 0, error.into().to_string().into())),
        // The request may live on elsewhere.
        _ => Arc::into_inner(duty).and_then(|duty| duty.abandon()),
    };
    if let Some(failure) = failure {
        tokio::spawn(failures.acquire_owned().then(|counted| failure.map(|_| drop(counted))));
    }
}

/// Watches for a call's cancellation only once there is something to wait for, since most work ends at its first poll.
#[derive(Default)]
struct LateWatch(Option<Box<Cancelled>>);

impl LateWatch {
    /// What the work has come to, or `None` if it is pending and the call is cancelled.
    fn unless_cancelled<T>(&mut self, duty: &Duty, work: Poll<T>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        match work {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => self.0.get_or_insert_with(|| duty.cancelled().into()).poll_unpin(cx).map(|()| None),
        }
    }
}

/// Lets the tasks that are ready run. Unlike tokio's `yield_now`, it costs no system call.
async fn go_to_back_of_queue() {
    let mut has_waited = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

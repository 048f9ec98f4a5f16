//! Point-to-point communication: starting, completing and cancelling requests.

use super::count_of;
use crate::abi::{self, Status};
use crate::edge::{Array, In, InOut, Out, StatusOut, Statuses};
use crate::error::{Error, Result};
use crate::objects::request::{RequestHandle, Taken};
use crate::operation::Obstacle;
use crate::progress;

pub fn start(request: InOut<RequestHandle>) -> Result<()> {
    request.get().start()
}

pub fn startall(count: i32, requests: Array<RequestHandle>) -> Result<()> {
    (0..count_of(count)?).try_for_each(|index| start(requests.at(index)?))
}

pub fn cancel(request: InOut<RequestHandle>) -> Result<()> {
    request.get().cancel()
}

pub fn test_cancelled(status: In<Status>, flag: Out<bool>) -> Result<()> {
    flag.set(status.at(0)?.get().is_cancelled())
}

pub fn request_free(request: InOut<RequestHandle>) -> Result<()> {
    request.set(request.get().free()?)
}

/// What a call does with a request that is ready, to get its status.
trait Finish: Fn(Taken, InOut<RequestHandle>) -> Result<Status> + Copy {}

impl<F: Fn(Taken, InOut<RequestHandle>) -> Result<Status> + Copy> Finish for F {}

/// The request stays active.
fn inspect(mut taken: Taken, _: InOut<RequestHandle>) -> Result<Status> {
    taken.operation().wait()
}

#[inline(always)]
fn finish_one(request: Result<InOut<RequestHandle>>, finish: impl Finish) -> Option<Result<Status>> {
    let request = match request {
        Ok(request) => request,
        Err(error) => return Some(Err(error)),
    };
    match request.get().take() {
        Ok(taken) => Some(finish(taken?, request)),
        Err(error) => Some(Err(error)),
    }
}

fn is_ready(taken: &mut Taken) -> bool {
    taken.operation().is_ready()
}

pub fn wait(request: InOut<RequestHandle>, status: StatusOut) -> Result<()> {
    status.report_request(finish_one(Ok(request), Taken::complete))
}

/// If the request is ready, reports what `finish` makes of it.
fn test_one(
    request: RequestHandle,
    flag: Out<bool>,
    status: StatusOut,
    finish: impl FnOnce(Taken) -> Result<Status>,
) -> Result<()> {
    let mut taken = request.take()?;
    flag.set(progress::test(|| taken.as_mut().is_none_or(is_ready).then_some(()))?.is_some())?;
    if flag.get() { status.report_request(taken.map(finish)) } else { Ok(()) }
}

pub fn test(request: InOut<RequestHandle>, flag: Out<bool>, status: StatusOut) -> Result<()> {
    test_one(request.get(), flag, status, |taken| taken.complete(request))
}

pub fn request_get_status(request: RequestHandle, flag: Out<bool>, status: StatusOut) -> Result<()> {
    test_one(request, flag, status, |mut taken| taken.operation().wait())
}

/// Fills the statuses in turn. Their `MPI_ERROR` is set only if some request has failed.
#[inline(always)]
fn report_all(statuses: &Statuses, results: impl Iterator<Item = Option<Result<Status>>>) -> Result<()> {
    let (mut count, mut failures) = (0, Vec::<(usize, Error)>::new());
    for result in results {
        failures.extend(statuses.at(count)?.report_request(result).err().map(|error| (count, error)));
        count += 1;
    }
    let Some((place, first)) = failures.first() else { return Ok(()) };
    (0..count).try_for_each(|place| statuses.at(place)?.set_error(abi::SUCCESS))?;
    failures.iter().try_for_each(|(place, error)| statuses.at(*place)?.set_error(error.code("a request")))?;
    Err(error!(ERR_IN_STATUS, "the request of status {place} has failed: {}", first.text())
        .reported_by(first.reporter()))
}

#[inline(always)]
fn finish_all(count: i32, requests: Array<RequestHandle>, statuses: Statuses, finish: impl Finish) -> Result<()> {
    report_all(&statuses, (0..count_of(count)?).map(|index| finish_one(requests.at(index), finish)))
}

pub fn waitall(count: i32, requests: Array<RequestHandle>, statuses: Statuses) -> Result<()> {
    finish_all(count, requests, statuses, Taken::complete)
}

/// Requests that are ready, each with its index.
type Ready = Vec<(usize, Taken)>;

/// The active ones among some requests, each with its index.
struct Active(Vec<(usize, Taken)>);

impl Active {
    fn take(count: i32, requests: Array<RequestHandle>) -> Result<Active> {
        let take = |index| Ok(requests.at(index)?.get().take()?.map(|taken| (index, taken)));
        (0..count_of(count)?).filter_map(|index| take(index).transpose()).collect::<Result<_>>().map(Active)
    }

    /// Removes up to `most` that are ready; `None` if there are active ones, but none is.
    fn ready(&mut self, most: usize) -> Option<Ready> {
        let ready: Vec<_> = self.0.extract_if(.., |(_, taken)| is_ready(taken)).take(most).collect();
        (!ready.is_empty() || self.0.is_empty()).then_some(ready)
    }

    /// The same, after a look at what has arrived.
    fn test(mut self, most: usize) -> Result<Option<Ready>> {
        progress::test(|| self.ready(most))
    }

    /// The same, after waiting for one.
    fn wait(mut self, most: usize) -> Result<Ready> {
        loop {
            let seen = progress::signals();
            if let Some(ready) = self.ready(most) {
                return Ok(ready);
            }
            self.0.iter_mut().for_each(|(_, taken)| _ = taken.heed_cancel());
            let obstacles: Option<Vec<_>> = self.0.iter_mut().map(|(_, taken)| taken.operation().obstacle()).collect();
            if let Some(obstacles) = obstacles {
                let watch = |obstacle| if let Obstacle::Transfer(watch) = obstacle { Some(watch) } else { None };
                progress::wait_for_any(obstacles.into_iter().filter_map(watch).collect(), seen)?;
            }
        }
    }
}

fn test_all(
    count: i32,
    requests: Array<RequestHandle>,
    flag: Out<bool>,
    statuses: Statuses,
    finish: impl Finish,
) -> Result<()> {
    let mut active = Active::take(count, requests)?;
    flag.set(progress::test(|| active.0.iter_mut().all(|(_, taken)| is_ready(taken)).then_some(()))?.is_some())?;
    drop(active);
    if flag.get() { finish_all(count, requests, statuses, finish) } else { Ok(()) }
}

pub fn testall(count: i32, requests: Array<RequestHandle>, flag: Out<bool>, statuses: Statuses) -> Result<()> {
    test_all(count, requests, flag, statuses, Taken::complete)
}

pub fn request_get_status_all(
    count: i32,
    requests: In<RequestHandle>,
    flag: Out<bool>,
    statuses: Statuses,
) -> Result<()> {
    test_all(count, requests, flag, statuses, inspect)
}

fn finish_any(
    mut ready: Ready,
    requests: Array<RequestHandle>,
    index: Out<i32>,
    status: StatusOut,
    finish: impl Finish,
) -> Result<()> {
    let Some((place, taken)) = ready.pop() else {
        return index.set(abi::UNDEFINED).and(status.report_request(None));
    };
    index.set(place as i32).and(status.report(finish(taken, requests.at(place)?)))
}

pub fn waitany(count: i32, requests: Array<RequestHandle>, index: Out<i32>, status: StatusOut) -> Result<()> {
    finish_any(Active::take(count, requests)?.wait(1)?, requests, index, status, Taken::complete)
}

fn test_any(
    count: i32,
    requests: Array<RequestHandle>,
    index: Out<i32>,
    flag: Out<bool>,
    status: StatusOut,
    finish: impl Finish,
) -> Result<()> {
    let ready = Active::take(count, requests)?.test(1)?;
    flag.set(ready.is_some())?;
    ready.map_or_else(|| index.set(abi::UNDEFINED), |ready| finish_any(ready, requests, index, status, finish))
}

pub fn testany(
    count: i32,
    requests: Array<RequestHandle>,
    index: Out<i32>,
    flag: Out<bool>,
    status: StatusOut,
) -> Result<()> {
    test_any(count, requests, index, flag, status, Taken::complete)
}

pub fn request_get_status_any(
    count: i32,
    requests: In<RequestHandle>,
    index: Out<i32>,
    flag: Out<bool>,
    status: StatusOut,
) -> Result<()> {
    test_any(count, requests, index, flag, status, inspect)
}

/// `find` is [`Active::test`], or a wait.
fn finish_some(
    incount: i32,
    requests: Array<RequestHandle>,
    (outcount, indices, statuses): (Out<i32>, Array<i32>, Statuses),
    find: fn(Active, usize) -> Result<Option<Ready>>,
    finish: impl Finish,
) -> Result<()> {
    // So that all which can be reported are, and a busy sender starves no other.
    progress::poll_links()?;
    let Some(ready) = find(Active::take(incount, requests)?, usize::MAX)? else { return outcount.set(0) };
    outcount.set(if ready.is_empty() { abi::UNDEFINED } else { ready.len() as i32 })?;
    indices.write(ready.iter().map(|(index, _)| *index as i32))?;
    report_all(
        &statuses,
        ready.into_iter().map(|(index, taken)| Some(requests.at(index).and_then(|slot| finish(taken, slot)))),
    )
}

pub fn waitsome(
    incount: i32,
    requests: Array<RequestHandle>,
    outcount: Out<i32>,
    indices: Array<i32>,
    statuses: Statuses,
) -> Result<()> {
    finish_some(
        incount,
        requests,
        (outcount, indices, statuses),
        |active, most| active.wait(most).map(Some),
        Taken::complete,
    )
}

pub fn testsome(
    incount: i32,
    requests: Array<RequestHandle>,
    outcount: Out<i32>,
    indices: Array<i32>,
    statuses: Statuses,
) -> Result<()> {
    finish_some(incount, requests, (outcount, indices, statuses), Active::test, Taken::complete)
}

pub fn request_get_status_some(
    incount: i32,
    requests: In<RequestHandle>,
    outcount: Out<i32>,
    indices: Array<i32>,
    statuses: Statuses,
) -> Result<()> {
    finish_some(incount, requests, (outcount, indices, statuses), Active::test, inspect)
}

//! One process's join or rejoin, which may take several attempts.
//!
//! Where ranks are restarted, a death fails only the attempt. All ranks then begin again at the same root, until the join
//! timeout. A worker can be part of one job only, so a later attempt may need a new one, which the caller makes.

use std::sync::Arc;

use super::{
    Plan,
    address::{JobSpec, RootAddress},
    deadline::Deadline,
    identify::{Grounds, Identified, identify},
    launcher::Launch,
    orphan,
    rounds::Bootstrap,
    run_rounds, store, supervisor,
    ticket::{Occasion, Ticket},
};
use crate::{
    Error, ErrorKind, Result,
    config::Config,
    proto::GroupId,
    reactor::Reactor,
    setup::{dial::Backoff, network::Network},
};

/// This process's place in its job: all that it needs in order to rejoin.
#[derive(Default)]
pub(crate) struct Seat {
    /// `None` in a job of one.
    spec: Option<JobSpec>,
    /// Whether a process that is started anew can find the job.
    is_open_to_restarts: bool,
    launcher: Option<Arc<orphan::Launcher>>,
    plan: Plan,
}

impl Seat {
    pub fn generation(&self) -> u64 {
        self.plan.generation
    }

    /// The rejoin of those who have agreed that the ranks in `absent` are no survivors.
    pub fn rejoin(&self, config: &Config, absent: &[usize]) -> Result<Join> {
        if let (Some(&rank), false) = (absent.first(), self.is_open_to_restarts) {
            let text = format!(
                "rank {rank} is gone, and no restarted process could find this job; use shrink, or start the job with \
                 tagwire run --respawn or with TAGWIRE_ROOT set"
            );
            return Err(Error::new(ErrorKind::Unavailable, text).with_rank(rank));
        }
        let (spec, launcher) = (self.spec.as_ref().map(JobSpec::without_listeners), self.launcher.clone());
        let plan = Plan { generation: self.plan.generation + 1, ..self.plan };
        let ticket = Some(Ticket::new(&plan.job, plan.generation, spec.as_ref().map_or(1, |it| it.size), absent));
        let join = Join::new(Seat { spec, launcher, plan, ..*self }, Deadline::after(config.join_timeout));
        Ok(Join { ticket, occasion: Occasion { expects_restarts: true, valid: ticket }, ..join })
    }
}

pub(crate) struct Join {
    seat: Seat,
    ticket: Option<Ticket>,
    occasion: Occasion,
    deadline: Deadline,
    grounds: Grounds,
    backoff: Backoff,
    /// Why the last attempt failed.
    setback: Option<Error>,
}

impl Join {
    fn new(seat: Seat, deadline: Deadline) -> Join {
        let expects_restarts = seat.spec.as_ref().is_some_and(supervisor::restarts_ranks);
        let (occasion, (grounds, backoff)) = (Occasion { expects_restarts, valid: None }, Default::default());
        Join { seat, ticket: None, occasion, deadline, grounds, backoff, setback: None }
    }

    /// The join of the job that the environment describes. It must run on the set-up thread.
    pub async fn from_environment(config: &Config) -> Result<Join> {
        let Identified { launch, grounds, join_timeout, launcher } = identify(config)?;
        let (mut deadline, is_open_to_restarts) = (Deadline::after(join_timeout), matches!(launch, Launch::Direct(_)));
        let spec = match launch {
            Launch::Alone => None,
            Launch::Direct(spec) => Some(spec),
            Launch::Through(service) => {
                let network = Network::survey(config).map_err(|error| grounds.explain(error))?;
                store::through(service, config, network, &mut deadline).await.map_err(|error| grounds.explain(error))?
            }
        };
        let seat = Seat { spec, is_open_to_restarts, launcher: launcher.map(Arc::new), plan: Plan::default() };
        Ok(Join { grounds, ..Join::new(seat, deadline) })
    }

    /// The join of a job whose ranks are all in this process, and meet at the Unix socket `name`.
    pub fn within_process(config: &Config, rank: usize, size: usize, name: &str) -> Join {
        let (root, (label, job, secret, listeners)) = (RootAddress::Local(name.into()), Default::default());
        let spec = JobSpec { rank, size, root, root_is_derived: true, label, job, secret, listeners };
        Join::new(Seat { spec: (size > 1).then_some(spec), ..Seat::default() }, Deadline::after(config.join_timeout))
    }

    /// Whether the ranks must agree, after an attempt, that it has succeeded for all. Otherwise some might go on with
    /// the group while the rest begin again.
    pub fn needs_confirming(&self) -> bool {
        self.occasion.expects_restarts
    }

    /// Ends, with the error for ranks that do not confirm, when the join timeout has passed. It needs a tokio runtime.
    pub fn expiry(&self) -> impl Future<Output = Error> + use<> {
        let mut deadline = self.deadline.clone();
        async move {
            deadline.limit(std::future::pending::<()>()).await;
            timed_out(&deadline, "all ranks had turned up, but one has stopped since")
        }
    }

    /// Takes note of a failure that another attempt may mend, and returns any other.
    pub fn survive(&mut self, error: Error) -> Result<()> {
        match (self.ticket, &self.seat.spec) {
            (Some(own), Some(spec)) if self.ticket < self.occasion.valid => return Err(own.shut_out(spec.rank)),
            _ if !self.occasion.begins_again_after(&error) => return Err(self.grounds.explain(error)),
            _ => self.setback = Some(error),
        }
        Ok(())
    }

    pub fn into_seat(self) -> Seat {
        self.seat
    }

    /// Makes one attempt, on the set-up thread of the worker that has `reactor`. `None` means that another should follow.
    pub async fn attempt<G>(&mut self, reactor: &Arc<Reactor>, own: impl FnOnce(GroupId) -> G) -> Result<Option<G>> {
        if let Some(setback) = self.setback.take() {
            self.backoff.wait().await;
            if self.deadline.has_passed() {
                return Err(timed_out(&self.deadline, format_args!("at the last attempt, {setback}")));
            }
        }
        let Some(spec) = self.seat.spec.as_mut().map(JobSpec::for_attempt) else {
            supervisor::Link::open(reactor, None).await.into_iter().for_each(supervisor::Link::keep);
            return reactor.start_job(0, 1, Box::new(drop)).map(own).map(Some);
        };
        tracing::debug!(spec.rank, spec.size, root = %spec.root, "joining a job");
        let mut link = supervisor::Link::open(reactor, Some(&spec)).await;
        let joined = match &mut link {
            Some(link) if self.occasion.expects_restarts => tokio::select! {
                joined = self.bootstrap(spec, reactor, own) => joined,
                error = link.hopeless() => return Err(error),
            },
            _ => self.bootstrap(spec, reactor, own).await,
        };
        match joined {
            Ok(group) => {
                link.into_iter().for_each(supervisor::Link::keep);
                self.seat.launcher.iter().for_each(|it| _ = tokio::spawn(it.clone().watch(reactor.clone())));
                Ok(Some(group))
            }
            Err(error) => self.survive(error).map(|()| None),
        }
    }

    async fn bootstrap<G>(
        &mut self,
        spec: JobSpec,
        reactor: &Arc<Reactor>,
        own: impl FnOnce(GroupId) -> G,
    ) -> Result<G> {
        let (config, network) = (reactor.config(), Network::survey(reactor.config())?);
        let opened = Bootstrap::open(spec, (self.ticket, self.occasion), config, &network, self.deadline.clone());
        // The root's address has served before. A rank 0 that the job has left behind may hold it for the moment.
        let may_pass = |error: Error| Error::new(ErrorKind::PeerLost, error.to_string());
        let mut bootstrap = opened.map_err(|error| if self.ticket.is_some() { may_pass(error) } else { error })?;
        let joined = match run_rounds(&mut bootstrap, reactor, network, own).await {
            Ok((group, plan)) => {
                bootstrap.finish().await;
                self.seat.plan = plan;
                Ok(group)
            }
            Err(error) => Err(bootstrap.fail(error).await),
        };
        (self.occasion, self.deadline) = (bootstrap.occasion(), bootstrap.deadline);
        joined
    }
}

fn timed_out(deadline: &Deadline, detail: impl std::fmt::Display) -> Error {
    let text = format!("the job has not formed after {:?} (TAGWIRE_JOIN_TIMEOUT); {detail}", deadline.total);
    Error::new(ErrorKind::TimedOut, text)
}

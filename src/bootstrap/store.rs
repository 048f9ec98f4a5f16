//! Uses a launcher's key-value store to tell every rank where rank 0 listens, and the job's secret.

use std::sync::{Mutex, PoisonError};

use super::{
    address::{JobSpec, RootAddress},
    deadline::Deadline,
    launcher::Service,
    pmi::Pmi,
    pmix::Pmix,
};
use crate::{
    Error, ErrorKind, Result,
    config::{Config, Secret},
    setup::{
        address::random_name,
        codec::{Wire, malformed, wire},
        network::{Network, Place},
        random,
        thread::off_thread,
    },
};

/// What PMI and PMIx have in common. Every call blocks.
pub(super) trait Store {
    fn rank_and_size(&self) -> (usize, usize);
    /// `value` is short and hexadecimal.
    fn put(&mut self, key: &str, value: &str) -> Result<()>;
    /// Waits for all ranks, and makes what they have put visible.
    fn fence(&mut self) -> Result<()>;
    fn get(&mut self, rank: usize, key: &str) -> Result<String>;
    /// Finalizes the session with the launcher, which would otherwise treat this process's exit as a crash.
    fn finish(&mut self) -> Result<()>;
}

/// What rank 0 publishes.
#[derive(Clone)]
struct RootInfo {
    root: RootAddress,
    /// A fresh secret, unless the user has given one.
    key: Option<[u8; 32]>,
}
wire!(struct RootInfo { root, key });

/// The rank, size and info, kept for further workers: a launcher talks to each process only once.
static EXCHANGED: Mutex<Option<(usize, usize, RootInfo)>> = Mutex::new(None);

/// `None` means a job of one.
pub(super) async fn through(
    service: Service,
    config: &Config,
    network: Network,
    deadline: &mut Deadline,
) -> Result<Option<JobSpec>> {
    let secret = config.secret.clone();
    deadline.limit(off_thread(move || exchange(service, secret, &network))).await.ok_or_else(|| {
        let text = format!(
            "the launcher has not heard from all ranks after {:?} (TAGWIRE_JOIN_TIMEOUT); \
             some have ended or have not called tagwire::init yet",
            deadline.total
        );
        Error::new(ErrorKind::TimedOut, text)
    })??
}

fn exchange(service: Service, secret: Option<Secret>, network: &Network) -> Result<Option<JobSpec>> {
    let mut exchanged = EXCHANGED.lock().unwrap_or_else(PoisonError::into_inner);
    let mut listeners = Vec::new();
    let (rank, size, info) = match &*exchanged {
        Some(known) => known.clone(),
        None => {
            let mut store: Box<dyn Store> = match service {
                Service::Pmi { fd, rank, size } => Box::new(Pmi::open(fd, rank, size)?),
                Service::Pmix => Box::new(Pmix::open()?),
            };
            let (rank, size) = store.rank_and_size();
            let info = share_root_info(&mut *store, network, secret.is_some(), &mut listeners)?;
            store.finish()?;
            exchanged.insert((rank, size, info?)).clone()
        }
    };
    let secret = info.key.map(Secret::from_key).or(secret);
    // Only this job's ranks have learnt the root's address, so it needs neither a label nor the job's name.
    let (root, label, job) = (info.root, String::new(), None);
    Ok((size > 1).then_some(JobSpec { rank, size, root, root_is_derived: true, label, job, secret, listeners }))
}

/// The outer error is the launcher's; the inner one is rank 0's, which all ranks get.
fn share_root_info(
    store: &mut dyn Store,
    network: &Network,
    has_secret: bool,
    listeners: &mut Vec<socket2::Socket>,
) -> Result<Result<RootInfo>> {
    // The launcher's own count of nodes will not do: its ranks may be in containers with networks of their own.
    let ((rank, size), place) = (store.rank_and_size(), network.place());
    store.put("place", &to_hex(&place))?;
    store.fence()?;
    if rank != 0 {
        store.fence()?;
        return from_hex(&store.get(0, "note")?);
    }
    let mut one_machine = true;
    for other in 1..size {
        one_machine = one_machine && from_hex::<Place>(&store.get(other, "place")?)? == place;
    }
    let mut open = || {
        let root = if one_machine {
            RootAddress::Local(random_name()?)
        } else {
            let bound = network.open_to_others(None)?;
            *listeners = bound.listeners;
            RootAddress::Advertised((bound.addresses, bound.port))
        };
        Ok(RootInfo { root, key: (!has_secret).then(random).transpose()? })
    };
    // An error's text is cut to what the launcher can carry.
    let info = open().map_err(|error: Error| Error::new(error.kind(), format!("rank 0: {:.300}", error.to_string())));
    store.put("note", &to_hex(&info))?;
    store.fence()?;
    Ok(info)
}

fn to_hex(value: &impl Wire) -> String {
    value.encode().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn from_hex<T: Wire>(text: &str) -> Result<T> {
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
    T::decode(&text.as_bytes().chunks(2).map(byte).collect::<Option<Vec<u8>>>().ok_or_else(malformed)?)
}

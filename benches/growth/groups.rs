//! Whether a group that has been closed leaves anything behind.

use futures::future::try_join_all;
use tagwire::{Result, Worker};

use crate::process::{Role, resident_mib};
use crate::{Figures, GROUPS};

/// The number of ranks, and of the groups that they make.
pub const JOBS: [(usize, usize); 2] = [(2, 1_000_000), (8, 100_000)];
/// Groups that are open at once, so that ranks which share a core need not take turns for each.
const BATCH: usize = 50;
/// Less than two bytes for each of a million groups.
const MOST_GROWTH_MIB: f64 = 1.5;

pub fn figures((size, groups): (usize, usize)) -> Figures {
    let root = format!("@tagwire-growth-{}-{size}", std::process::id());
    let start = |rank: usize| Role::start(GROUPS, groups, &[rank.to_string(), size.to_string(), root.clone()]);
    let ranks: Vec<_> = (0..size).map(start).collect();
    let sizes = ranks.into_iter().map(Role::figures).collect::<Result<Vec<_>, _>>()?;
    let (early, late) =
        sizes.iter().map(|mib| (mib[0], mib[1])).max_by(|a, b| (a.1 - a.0).total_cmp(&(b.1 - b.0))).unwrap();
    let text = format!("{groups} on {size} ranks: {early:.1} MiB after a fifth, {late:.1} MiB after all");
    Ok((format!("{text}   goal: at most {MOST_GROWTH_MIB} MiB more"), late - early <= MOST_GROWTH_MIB))
}

/// Returns the resident memory after a fifth of the groups, and after all.
pub async fn be_rank(groups: usize, arguments: &[String]) -> Result<Vec<f64>> {
    let [rank, size, root] = arguments else { panic!("a rank takes its number, the job's size and its root") };
    let builder = Worker::builder().rank(rank.parse().unwrap()).size(size.parse().unwrap()).root(root).secret(root);
    let world = builder.build()?.join_job().await?;
    let mut resident = Vec::new();
    for count in [groups / 5, groups - groups / 5] {
        for _ in 0..count / BATCH {
            let batch = try_join_all((0..BATCH).map(|_| world.duplicate())).await?;
            try_join_all(batch.iter().map(|group| group.close())).await?;
        }
        world.barrier().await?;
        resident.push(resident_mib());
    }
    world.close().await.map(|()| resident)
}

//! Jobs that are large for their descriptor limit.

use rustix::process::Resource;
use tagwire::ErrorKind;

use super::{greet_all, open_sockets, own_descriptors};
use crate::harness::{Job, assert_fails};

#[test]
fn job_of_256_starts_within_1024_descriptors_and_no_rank_holds_one_for_each_other() {
    Job::new(256).each(|process| process.unprivileged().limit(Resource::Nofile, 1024)).run(async |me| {
        let world = tagwire::init().await.unwrap();
        // Fifteen ranks are a power of two away, and there is a listener.
        assert!(open_sockets() <= 24, "{:?}", own_descriptors());
        world.barrier().await.unwrap();
        assert_eq!(world.rank(), me.rank);
        world.close().await.unwrap();
    });
}

#[test]
fn job_may_have_more_ranks_than_rank_0_has_descriptors() {
    Job::new(64).rank(0, |process| process.unprivileged().limit(Resource::Nofile, 60)).run(async |_| {
        let world = tagwire::init().await.unwrap();
        world.barrier().await.unwrap();
        world.close().await.unwrap();
    });
}

#[test]
fn crossed_dials_leave_one_connection_for_each_pair() {
    for transport in ["shm", "tcp"] {
        Job::new(16).env("TAGWIRE_TRANSPORTS", transport).run(async |me| {
            let before = open_sockets();
            let world = tagwire::init().await.unwrap();
            greet_all(&world).await;
            // The dials that lost take a moment to go. Fifteen connections and a listener must remain.
            while open_sockets() - before != 16 {
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
            me.meet().await;
            world.close().await.unwrap();
        });
    }
}

#[test]
fn first_contact_with_a_rank_that_has_no_descriptor_left_names_the_limit() {
    Job::new(6).rank(3, |process| process.unprivileged().limit(Resource::Nofile, 48)).run(async |me| {
        let world = tagwire::init().await.unwrap();
        // Unlike a note, a folder takes no descriptor to make or to look for.
        let reach = async |stage| {
            while !me.folder.join(stage).exists() {
                tokio::time::sleep(std::time::Duration::from_millis(5)).await;
            }
        };
        me.meet().await;
        let mut hoard = Vec::new();
        if me.rank == 3 {
            hoard.extend(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
            std::fs::create_dir(me.folder.join("used-up")).unwrap();
        } else if me.rank == 0 {
            reach("used-up").await;
            let error = assert_fails(world.send(3, 0, "hello").await, ErrorKind::Io, &["ulimit -n"]);
            assert_eq!(error.rank(), Some(3));
            std::fs::create_dir(me.folder.join("told")).unwrap();
        }
        reach("told").await;
    });
}

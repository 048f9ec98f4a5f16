//! The ways in which a message can travel, and the macros that repeat a test over them.

use tagwire::Transport;

use super::left_out;

/// A transport with its I/O driver.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Shm,
    Uring,
    Epoll,
    /// TCP through epoll, encrypted.
    Tls,
    #[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
    Verbs,
}

/// A link, and whether every message is forced through the rendezvous protocol.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Variant {
    pub link: Link,
    pub rendezvous: bool,
}

impl Variant {
    pub const SHM: Variant = Variant { link: Link::Shm, rendezvous: false };
    pub const URING: Variant = Variant { link: Link::Uring, rendezvous: false };
    pub const EPOLL: Variant = Variant { link: Link::Epoll, rendezvous: false };
    pub const TLS: Variant = Variant { link: Link::Tls, rendezvous: false };
    #[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
    pub const VERBS: Variant = Variant { link: Link::Verbs, rendezvous: false };

    pub const fn with_rendezvous(self) -> Variant {
        Variant { rendezvous: true, ..self }
    }

    pub fn transport(self) -> Transport {
        match self.link {
            Link::Shm => Transport::Shm,
            Link::Uring | Link::Epoll | Link::Tls => Transport::Tcp,
            #[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
            Link::Verbs => Transport::Verbs,
        }
    }

    pub(super) fn settings(self) -> Vec<(&'static str, &'static str)> {
        let mut settings = match self.link {
            Link::Shm => vec![("TAGWIRE_TRANSPORTS", "shm")],
            Link::Uring => vec![("TAGWIRE_TRANSPORTS", "tcp"), ("TAGWIRE_IO", "uring")],
            Link::Epoll => vec![("TAGWIRE_TRANSPORTS", "tcp"), ("TAGWIRE_IO", "epoll")],
            Link::Tls => vec![("TAGWIRE_TRANSPORTS", "tcp"), ("TAGWIRE_IO", "epoll"), ("TAGWIRE_ENCRYPT", "on")],
            #[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
            Link::Verbs => {
                // By default the two variants differ in this too, so that every topic runs with either kind of queue.
                let is_shared = std::env::var("TEST_SHARED_RECEIVE_QUEUE").map_or(!self.rendezvous, |it| it == "1");
                let queue = if is_shared { "shared-receive-queue=on" } else { "shared-receive-queue=off" };
                vec![("TAGWIRE_TRANSPORTS", "verbs"), ("TAGWIRE_RDMA", queue)]
            }
        };
        if self.rendezvous {
            settings.push(("TAGWIRE_EAGER_LIMIT", "0"));
        }
        settings
    }

    /// Whether this machine can run the variant; if not, the test is reported as left out.
    pub fn is_available(self) -> bool {
        let missing = match self.link {
            Link::Uring => io_uring::IoUring::new(2).err().map(|error| format!("io_uring ({error})")),
            Link::Shm | Link::Epoll | Link::Tls => None,
            #[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
            Link::Verbs => {
                let worker = tagwire::Worker::builder().transports([Transport::Verbs]).build();
                worker.err().map(|error| format!("an RDMA device, as scripts/test-rdma gives it ({error})"))
            }
        };
        missing.inspect(|needs| left_out(needs)).is_none()
    }
}

/// Makes a module named after `fn $test(Variant)`, with one test for each listed variant.
macro_rules! variant_tests {
    ($test:ident: $($(#[$attribute:meta])* $name:ident = $variant:expr),+ $(,)?) => {
        mod $test {
            use $crate::harness::Variant;
            $(
                #[test]
                $(#[$attribute])*
                fn $name() {
                    super::$test($variant);
                }
            )+
        }
    };
}

/// Runs each `fn(Variant)` on every link, with the default eager limit.
macro_rules! over_transports {
    ($($test:ident),+ $(,)?) => {$(
        $crate::harness::variant_tests!($test:
            shm = Variant::SHM,
            uring = Variant::URING,
            epoll = Variant::EPOLL,
            tls = Variant::TLS,
            #[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
            verbs = Variant::VERBS,
        );
    )+};
}

/// Runs each `fn(Variant)` on every link, both with the default eager limit and, unless it is encrypted, with rendezvous
/// forced.
macro_rules! over_variants {
    ($($test:ident),+ $(,)?) => {$(
        $crate::harness::variant_tests!($test:
            shm = Variant::SHM,
            shm_rendezvous = Variant::SHM.with_rendezvous(),
            uring = Variant::URING,
            uring_rendezvous = Variant::URING.with_rendezvous(),
            epoll = Variant::EPOLL,
            epoll_rendezvous = Variant::EPOLL.with_rendezvous(),
            tls = Variant::TLS,
            #[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
            verbs = Variant::VERBS,
            #[cfg(any(feature = "verbs", feature = "verbs-bundled"))]
            verbs_rendezvous = Variant::VERBS.with_rendezvous(),
        );
    )+};
}

pub(crate) use {over_transports, over_variants, variant_tests};

//! TLS, with a secret or with certificates, as a relay between the two ends sees it.

use std::time::Duration;

use futures::StreamExt;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use tagwire::{Builder, CertificateDer, ErrorKind, Listener, Peer, PrivateKeyDer, Result, Transport, Worker};

use super::relay::{Meddling, Relay, TO_CLIENT, TO_SERVER};
use super::until;
use crate::harness::{Job, MIB, Rank, assert_fails, assert_pattern, pattern};

const TEXT: &[u8] = b"for nobody else to read";

/// One process with no secret of its own, and only TCP.
fn over_tcp(body: impl AsyncFnOnce(Rank)) {
    Job::new(1)
        .env("TAGWIRE_TRANSPORTS", "tcp")
        .each(|rank| rank.unset("TAGWIRE_SECRET"))
        .patience_times(2.0)
        .run(body);
}

fn with_secret() -> Builder {
    Worker::builder().secret("c2VjcmV0IGVub3VnaCBmb3IgYSB0ZXN0").encrypt(true)
}

struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new(name: &str) -> Authority {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, name);
        Authority(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    fn roots(&self) -> Vec<CertificateDer<'static>> {
        vec![self.0.der().clone()]
    }

    fn issue(&self, params: CertificateParams) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        let key = KeyPair::generate().unwrap();
        (vec![params.signed_by(&key, &self.0).unwrap().into()], key.serialize_der().try_into().unwrap())
    }

    /// A worker with a certificate for `host`.
    fn member(&self, host: &str) -> Builder {
        let (chain, key) = self.issue(CertificateParams::new([host.to_owned()]).unwrap());
        Worker::builder().tls_identity(chain, key)
    }
}

async fn listening(builder: Builder) -> (Worker, Listener) {
    let worker = builder.build().unwrap();
    let listener = worker.listen("127.0.0.1:0").await.unwrap();
    (worker, listener)
}

/// Connects, and sends `TEXT` there and back `count` times. Whatever arrives must be right.
async fn talk(client: &Worker, relay: &Relay, listener: &Listener, count: usize) -> Result<[Peer; 2]> {
    let near = client.connect(relay.address).await?;
    let far = listener.accept().await?;
    for [from, to] in [[&near, &far], [&far, &near]].into_iter().cycle().take(2 * count) {
        from.send(7, TEXT).await?;
        assert_eq!(&*to.recv(7).await?, TEXT);
    }
    Ok([near, far])
}

#[test]
fn a_relay_sees_no_clear_text_in_any_mode() {
    over_tcp(async |_| {
        let authority = Authority::new("ours");
        let (trusting, server) = (Worker::builder().tls_trust(authority.roots()), authority.member("127.0.0.1"));
        let mutual = [authority.member("client"), server.clone()].map(|end| end.tls_trust(authority.roots()));
        for (ends, is_clear, certificates) in [
            ([Worker::builder(), Worker::builder()], true, [0, 0]),
            ([with_secret(), with_secret()], false, [0, 0]),
            ([trusting, server.clone()], false, [1, 0]),
            (mutual, false, [1, 1]),
            ([Worker::builder().secret("both").encrypt(true), server.secret("both")], false, [0, 0]),
        ] {
            let [client, server] = ends;
            let ((_, listener), client) = (listening(server).await, client.build().unwrap());
            let relay = Relay::to(listener.local_addr()).await;
            let [near, far] = talk(&client, &relay, &listener, 1).await.unwrap();
            assert_eq!([&near, &far].map(|end| end.certificates().len()), certificates);
            let ((), long) = tokio::try_join!(near.send(0, TEXT.repeat(MIB / 8)), far.recv(0)).unwrap();
            assert!(*long == TEXT.repeat(MIB / 8));
            for seen in [TO_SERVER, TO_CLIENT].map(|direction| relay.seen(direction)) {
                let shows = |text: &[u8]| seen.windows(text.len()).take(100_000).any(|window| window == text);
                assert_eq!([shows(TEXT), shows(b"TAGWIRE_TRANSPORTS")], [is_clear; 2]);
            }
        }
    });
}

/// Where each TLS record of an undisturbed direction starts, and where the last ends.
fn record_starts(seen: &[u8]) -> Vec<usize> {
    const HELLO_BYTES: usize = 64;
    let next = |&at: &usize| Some(at + 5 + usize::from(u16::from_be_bytes(*seen.get(at + 3..)?.first_chunk()?)));
    std::iter::successors(Some(HELLO_BYTES), next).collect()
}

#[test]
fn any_changed_dropped_or_replayed_byte_ends_the_connection_with_an_error() {
    over_tcp(async |_| {
        // Where a length has grown, an end waits for bytes that never come. The two timeouts end that.
        let hasty = with_secret().heartbeat(Duration::from_millis(300)).peer_timeout(Duration::from_secs(1));
        let ((server, listener), client) = (listening(with_secret()).await, with_secret().build().unwrap());
        let undisturbed = Relay::to(listener.local_addr()).await;
        let _open = talk(&client, &undisturbed, &listener, 2).await.unwrap();
        let mut cases = Vec::new();
        for direction in [TO_SERVER, TO_CLIENT] {
            let starts = record_starts(&undisturbed.seen(direction));
            let [.., first_message, _, _] = starts[..] else { panic!("{starts:?}") };
            // All of the hello and of a message, each header, and a sample of the rest.
            let near_start = |offset: &usize| starts.iter().any(|start| (*start..start + 6).contains(offset));
            let chosen = |offset: &usize| {
                *offset < 64 || *offset >= first_message || near_start(offset) || offset.is_multiple_of(97)
            };
            let offsets = (0..starts[starts.len() - 2]).filter(chosen);
            cases.extend(
                offsets.flat_map(|offset| [Meddling::Change(offset), Meddling::Drop(offset)]).map(|it| (direction, it)),
            );
            // TLS itself passes over a repeat of its one record that means nothing, which has a single byte.
            let records = starts.windows(2).filter(|record| record[1] - record[0] > 6);
            cases.extend(records.map(|record| (direction, Meddling::Replay(record[0], record[1]))));
        }
        assert!(cases.len() > 700, "{}", cases.len());
        let (server, client) = (&server, &hasty.build().unwrap());
        let attempt = async |(direction, meddling)| {
            let listener = server.listen("127.0.0.1:0").await.unwrap();
            let relay = Relay::to(listener.local_addr()).await;
            relay.meddle(direction, meddling);
            let talked = talk(client, &relay, &listener, 3).await;
            assert!(
                talked.is_err_and(|error| error.kind() != ErrorKind::Closed),
                "{meddling:?} in direction {direction}"
            );
        };
        futures::stream::iter(cases).for_each_concurrent(64, attempt).await;
    });
}

#[test]
fn a_changed_message_is_reported_as_that() {
    over_tcp(async |_| {
        let ((_, listener), client) = (listening(with_secret()).await, with_secret().build().unwrap());
        let relay = Relay::to(listener.local_addr()).await;
        let [near, far] = talk(&client, &relay, &listener, 1).await.unwrap();
        relay.meddle(TO_SERVER, Meddling::Change(relay.seen(TO_SERVER).len() + 40));
        near.send(0, TEXT).await.unwrap();
        assert_fails(far.recv(0).await, ErrorKind::PeerLost, &["changed on the way", "127.0.0.1"]);
        assert_eq!(near.closed().await.kind(), ErrorKind::PeerLost);
    });
}

#[test]
fn a_wrong_secret_or_certificate_and_a_peer_without_encryption_are_refused_with_the_reason() {
    over_tcp(async |_| {
        let (ours, other) = (Authority::new("ours"), Authority::new("other"));
        let (trusting, good) = (Worker::builder().tls_trust(ours.roots()), ours.member("127.0.0.1"));
        let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        params.not_after = rcgen::date_time_ymd(2001, 1, 1);
        let ((chain, key), demanding) = (ours.issue(params), good.clone().tls_trust(ours.roots()));
        for (client, server, reason) in [
            (with_secret().secret("wrong"), with_secret(), "different secrets"),
            (with_secret().encrypt(false), with_secret(), "the other end asks for encryption"),
            (with_secret(), with_secret().encrypt(false), "this end asks for encryption"),
            (trusting.clone(), Worker::builder(), "this end asks for encryption"),
            (trusting.clone(), with_secret(), "this end demands a certificate"),
            (trusting.clone(), other.member("127.0.0.1"), "UnknownIssuer"),
            (trusting.clone(), ours.member("elsewhere.example"), "elsewhere.example"),
            (trusting.clone(), Worker::builder().tls_identity(chain, key), "expired"),
            (trusting.clone().secret("wrong"), good.secret("right"), "different secrets"),
            (trusting, demanding.clone(), "the other end demands a certificate"),
            (other.member("client").tls_trust(ours.roots()), demanding, "refused this end's certificate"),
        ] {
            let (server, listener) = listening(server).await;
            assert_fails(client.build().unwrap().connect(listener.local_addr()).await, ErrorKind::Denied, &[reason]);
            until(|| server.stats().refused_connections == 1).await;
            assert_eq!(server.stats().connections, 0);
        }
    });
}

#[test]
fn encryption_that_could_not_tell_who_the_other_end_is_or_has_bad_keys_is_a_config_error() {
    over_tcp(async |_| {
        let authority = Authority::new("ours");
        let (_, listener) = listening(with_secret()).await;
        for builder in [Worker::builder().encrypt(true), Worker::builder().tls_trust(authority.roots())] {
            assert_fails(builder.build().unwrap().listen("127.0.0.1:0").await, ErrorKind::Config, &["TAGWIRE_SECRET"]);
        }
        for builder in [Worker::builder().encrypt(true), authority.member("client")] {
            let connecting = builder.build().unwrap().connect(listener.local_addr());
            assert_fails(connecting.await, ErrorKind::Config, &["TAGWIRE_SECRET", "tls_trust"]);
        }
        let [(chain, _), (_, key)] = [(); 2].map(|()| authority.issue(CertificateParams::default()));
        assert_fails(Worker::builder().tls_identity(chain, key).build(), ErrorKind::Config, &["tls_identity"]);
        for roots in [vec![], vec![CertificateDer::from(b"-----BEGIN CERTIFICATE-----".to_vec())]] {
            assert_fails(Worker::builder().tls_trust(roots).build(), ErrorKind::Config, &["tls_trust"]);
        }
        assert_fails(with_secret().transports([Transport::Verbs]).build(), ErrorKind::Unavailable, &["encrypted"]);
    });
}

#[test]
fn ends_that_encrypt_still_share_memory_and_know_each_others_certificates() {
    Job::new(1).run(async |me| {
        let authority = Authority::new("ours");
        let (chain, key) = authority.issue(CertificateParams::new(["localhost".to_owned()]).unwrap());
        let worker = Worker::builder().tls_identity(chain.clone(), key).tls_trust(authority.roots()).build().unwrap();
        let path = format!("unix:{}/socket", me.folder.display());
        let (tcp, unix) = tokio::try_join!(worker.listen("localhost:0"), worker.listen(&path)).unwrap();
        for (address, listener) in [(format!("localhost:{}", tcp.local_addr().port()), tcp), (path, unix)] {
            let (near, far) = tokio::try_join!(worker.connect(address), listener.accept()).unwrap();
            assert_eq!((near.transport(), near.certificates(), far.certificates()), (Transport::Shm, &*chain, &*chain));
            let ((), message) = tokio::try_join!(near.send(0, pattern(1, MIB)), far.recv(0)).unwrap();
            assert_pattern(&message, 1, MIB);
        }
    });
}

#[test]
fn a_stalled_relay_is_a_loss_at_both_ends_and_an_idle_one_is_not() {
    over_tcp(async |_| {
        const HEARTBEAT: Duration = Duration::from_millis(600);
        let builder = with_secret().heartbeat(HEARTBEAT);
        let ((_, listener), client) = (listening(builder.clone()).await, builder.build().unwrap());
        let relay = Relay::to(listener.local_addr()).await;
        let ends = talk(&client, &relay, &listener, 1).await.unwrap();
        tokio::time::sleep(3 * HEARTBEAT).await;
        assert!(!ends.iter().any(Peer::is_closed));
        [TO_SERVER, TO_CLIENT].into_iter().for_each(|direction| relay.meddle(direction, Meddling::Stall));
        for end in ends {
            assert_fails(end.call(0, "").await, ErrorKind::PeerLost, &["TAGWIRE_HEARTBEAT"]);
        }
    });
}

#[test]
fn a_job_in_which_only_some_ranks_encrypt_does_not_start() {
    Job::new(2).env("TAGWIRE_JOIN_TIMEOUT", "2s").rank(0, |rank| rank.env("TAGWIRE_ENCRYPT", "on")).run(async |me| {
        let kind = [ErrorKind::TimedOut, ErrorKind::Denied][me.rank];
        assert_fails(tagwire::init().await, kind, &["asks for encryption"]);
    });
}

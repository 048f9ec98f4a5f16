//! The first bytes on every connection: who is speaking, in which version, and proof of the secret.
//!
//! ```text
//! dialer    hello ------------->          proof ------------->
//! acceptor         <------------- hello          <------------- proof, or zeros
//!
//! hello = "tagwire\0", oldest version u16, newest version u16, body length u16, body
//! body  = service [16], has a secret u8, nonce [32], encryption u8 if it asks for that, whatever later versions add
//! ```
//!
//! The hello keeps this layout in every version, so any two ends can find the newest version that they share, or name
//! both if there is none. A proof is a keyed hash of the prover's role and both hellos: it cannot be replayed, reflected
//! or moved to another service or version. The dialer proves first, so connecting yields nothing to guess a secret from.
//!
//! Between ends that encrypt, a TLS handshake follows the hellos. The proofs travel inside the session and cover its
//! exported key too, so they cannot be passed on to another session.

use std::{fmt, ops::RangeInclusive};

use super::wire::Version;
use crate::tls::{Certificates, ExportedKey};
use crate::{ErrorKind, config::Secret};

const MAGIC: &[u8; 8] = b"tagwire\0";
const PREFIX_LEN: usize = 14;
const BODY_LEN: usize = 49;
const MAX_BODY_LEN: usize = 1024;
/// The bits of the hello's byte about encryption.
const ENCRYPTS: u8 = 1;
const SHOWS_CERTIFICATE: u8 = 2;
const DEMANDS_CERTIFICATE: u8 = 4;

pub(crate) type Nonce = [u8; 32];
pub(crate) type Proof = [u8; 32];

/// What an acceptor answers to a wrong proof.
pub(crate) const NO_PROOF: Proof = [0; 32];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Dialer,
    Acceptor,
}

/// Whom a dialer means to reach: a listener, the meeting place of some job, or one rank of one job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Service([u8; 16]);

impl Service {
    pub const LISTENER: Service = Service([0; 16]);

    /// The wire versions that this build speaks to the service, oldest first. They cover set-up and frames alike. The
    /// ranks of a job must all have the newest.
    fn versions(self) -> &'static [Version] {
        if self == Service::LISTENER { &[Version::V1, Version::V2] } else { &[Version::V2] }
    }

    fn version_range(self) -> RangeInclusive<u16> {
        self.versions()[0] as u16..=self.versions()[self.versions().len() - 1] as u16
    }

    /// The service with this name, which the result does not reveal.
    pub fn named(name: &[u8]) -> Service {
        let hash = blake3::derive_key("tagwire 1 service", name);
        Service(std::array::from_fn(|index| hash[index]))
    }
}

/// Why two ends cannot talk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    NotTagwire,
    Version { ours: RangeInclusive<u16>, theirs: RangeInclusive<u16> },
    OtherService,
    SecretOnlyHere,
    SecretOnlyThere,
    WrongSecret,
    EncryptionOnlyHere,
    EncryptionOnlyThere,
    NoCertificateHere,
    NoCertificateThere,
}

impl Refusal {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Refusal::NotTagwire | Refusal::Version { .. } | Refusal::OtherService => ErrorKind::Protocol,
            _ => ErrorKind::Denied,
        }
    }

    /// Whether the other end is not the one that was meant at all.
    pub fn is_somebody_else(&self) -> bool {
        matches!(self, Refusal::NotTagwire | Refusal::OtherService)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let show = |versions: &RangeInclusive<u16>| match (versions.start(), versions.end()) {
            (oldest, newest) if oldest == newest => format!("version {newest}"),
            (oldest, newest) => format!("versions {oldest} to {newest}"),
        };
        let same_secret = "give both the same TAGWIRE_SECRET";
        let encrypt = "give both TAGWIRE_ENCRYPT=on, or certificates";
        let identity = "give it one with Builder::tls_identity";
        match self {
            Refusal::NotTagwire => write!(f, "the other end does not speak tagwire's protocol"),
            Refusal::Version { ours, theirs } => {
                let (ours, theirs) = (show(ours), show(theirs));
                write!(f, "this end speaks wire {ours} and the other {theirs}; upgrade the older tagwire")
            }
            Refusal::OtherService => write!(f, "the other end is another job, rank or listener than the one meant"),
            Refusal::SecretOnlyHere => write!(f, "this end has a secret and the other has none; {same_secret}"),
            Refusal::SecretOnlyThere => write!(f, "the other end has a secret and this one has none; {same_secret}"),
            Refusal::WrongSecret => write!(f, "the two ends hold different secrets; {same_secret}"),
            Refusal::EncryptionOnlyHere => write!(f, "this end asks for encryption and the other does not; {encrypt}"),
            Refusal::EncryptionOnlyThere => {
                write!(f, "the other end asks for encryption and this one does not; {encrypt}")
            }
            Refusal::NoCertificateHere => {
                write!(f, "the other end demands a certificate and this one has none; {identity}")
            }
            Refusal::NoCertificateThere => {
                write!(f, "this end demands a certificate and the other has none; {identity}")
            }
        }
    }
}

/// One end of a handshake, before it has seen the other's hello.
pub(crate) struct Handshake {
    role: Role,
    service: Service,
    secret: Option<Secret>,
    encryption: Option<Certificates>,
    hello: Vec<u8>,
}

impl Handshake {
    /// `nonce` must be fresh and unpredictable.
    pub fn new(role: Role, service: Service, secret: Option<&Secret>, nonce: Nonce) -> Handshake {
        let versions = service.version_range();
        let numbers = [*versions.start(), *versions.end(), BODY_LEN as u16].map(u16::to_le_bytes);
        let hello = [MAGIC, numbers.as_flattened(), &service.0, &[secret.is_some().into()], &nonce].concat();
        Handshake { role, service, secret: secret.cloned(), encryption: None, hello }
    }

    /// The same end, asking for encryption.
    pub fn encrypted(mut self, certificates: Certificates) -> Handshake {
        let Certificates { shows_one, demands_one } = certificates;
        self.hello
            .push(ENCRYPTS | (u8::from(shows_one) * SHOWS_CERTIFICATE) | (u8::from(demands_one) * DEMANDS_CERTIFICATE));
        self.hello[PREFIX_LEN - 2..PREFIX_LEN].copy_from_slice(&(BODY_LEN as u16 + 1).to_le_bytes());
        Handshake { encryption: Some(certificates), ..self }
    }

    pub fn hello(&self) -> &[u8] {
        &self.hello
    }

    /// How many more bytes may be read, given the start of the other's hello; 0 once it is whole. Junk is refused at
    /// its first wrong byte.
    pub fn bytes_wanted(received: &[u8]) -> Result<usize, Refusal> {
        if received.iter().zip(MAGIC).any(|(theirs, ours)| theirs != ours) {
            return Err(Refusal::NotTagwire);
        }
        let body_len = if received.len() < PREFIX_LEN { 0 } else { usize::from(number_at(received, 12)) };
        (PREFIX_LEN + body_len)
            .checked_sub(received.len())
            .filter(|_| body_len <= MAX_BODY_LEN)
            .ok_or(Refusal::NotTagwire)
    }

    /// Judges the other end's whole hello.
    pub fn meet(&self, theirs: &[u8]) -> Result<Proofs, Refusal> {
        if Handshake::bytes_wanted(theirs)? != 0 {
            return Err(Refusal::NotTagwire);
        }
        let versions = number_at(theirs, 8)..=number_at(theirs, 10);
        let Some(&version) = self.service.versions().iter().rfind(|&&ours| versions.contains(&(ours as u16))) else {
            return Err(Refusal::Version { ours: self.service.version_range(), theirs: versions });
        };
        let body = theirs[PREFIX_LEN..].get(..BODY_LEN).ok_or(Refusal::NotTagwire)?;
        if body[..16] != self.service.0 {
            return Err(Refusal::OtherService);
        }
        let says = |bit: u8| theirs.get(PREFIX_LEN + BODY_LEN).is_some_and(|byte| byte & bit != 0);
        match (self.encryption, says(ENCRYPTS)) {
            (Some(_), false) => return Err(Refusal::EncryptionOnlyHere),
            (None, true) => return Err(Refusal::EncryptionOnlyThere),
            (Some(ours), _) if ours.demands_one && !says(SHOWS_CERTIFICATE) => return Err(Refusal::NoCertificateThere),
            (Some(ours), _) if !ours.shows_one && says(DEMANDS_CERTIFICATE) => return Err(Refusal::NoCertificateHere),
            _ => {}
        }
        let key = match (&self.secret, body[16] != 0) {
            (Some(secret), true) => secret.key(),
            (None, false) => &[0; 32],
            (Some(_), false) => return Err(Refusal::SecretOnlyHere),
            (None, true) => return Err(Refusal::SecretOnlyThere),
        };
        let (first, second, other) = match self.role {
            Role::Dialer => (self.hello(), theirs, Role::Acceptor),
            Role::Acceptor => (theirs, self.hello(), Role::Dialer),
        };
        Ok(Proofs { version, key: *key, roles: [self.role, other], transcript: [first, second].concat() })
    }
}

/// What each end must show.
pub(crate) struct Proofs {
    /// The newest that both ends speak.
    pub version: Version,
    key: [u8; 32],
    /// This end's, and the other's.
    roles: [Role; 2],
    transcript: Vec<u8>,
}

impl Proofs {
    /// Makes both proofs hold for one TLS session only.
    pub fn bind_to(&mut self, key: &ExportedKey) {
        self.transcript.extend(key);
    }

    /// A `Hash`, since that compares in constant time.
    fn of(&self, role: Role) -> blake3::Hash {
        blake3::Hasher::new_keyed(&self.key).update(&[role as u8]).update(&self.transcript).finalize()
    }

    pub fn ours(&self) -> Proof {
        self.of(self.roles[0]).into()
    }

    pub fn check(&self, theirs: &Proof) -> Result<(), Refusal> {
        if self.of(self.roles[1]) == *theirs { Ok(()) } else { Err(Refusal::WrongSecret) }
    }
}

fn number_at(hello: &[u8], offset: usize) -> u16 {
    u16::from_le_bytes([hello[offset], hello[offset + 1]])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn end(role: Role, secret: Option<&str>, nonce: u8) -> Handshake {
        let secret = secret.map(|text| Secret::from_text(text.as_bytes()));
        Handshake::new(role, Service::LISTENER, secret.as_ref(), [nonce; 32])
    }

    /// The dialer's verdict and the acceptor's.
    fn shake(dialer: &Handshake, acceptor: &Handshake) -> [Result<(), Refusal>; 2] {
        match (dialer.meet(acceptor.hello()), acceptor.meet(dialer.hello())) {
            (Ok(dialer), Ok(acceptor)) => [dialer.check(&acceptor.ours()), acceptor.check(&dialer.ours())],
            (dialer, acceptor) => [dialer.map(drop), acceptor.map(drop)],
        }
    }

    #[test]
    fn ends_agree_only_if_their_secrets_do() {
        let shake = |ours, theirs| shake(&end(Role::Dialer, ours, 1), &end(Role::Acceptor, theirs, 2));
        assert_eq!(shake(None, None), [Ok(()), Ok(())]);
        assert_eq!(shake(Some("a"), Some("a")), [Ok(()), Ok(())]);
        assert_eq!(shake(Some("a"), Some("A")), [Err(Refusal::WrongSecret), Err(Refusal::WrongSecret)]);
        assert_eq!(shake(Some("a"), None), [Err(Refusal::SecretOnlyHere), Err(Refusal::SecretOnlyThere)]);
    }

    #[test]
    fn replayed_or_reflected_proof_is_refused() {
        let dialer = end(Role::Dialer, Some("a"), 1);
        let recorded = dialer.meet(end(Role::Acceptor, Some("a"), 2).hello()).unwrap().ours();
        let later = end(Role::Acceptor, Some("a"), 3).meet(dialer.hello()).unwrap();
        assert_eq!(later.check(&recorded), Err(Refusal::WrongSecret));

        let echoed = dialer.meet(dialer.hello()).unwrap();
        assert_eq!(echoed.check(&echoed.ours()), Err(Refusal::WrongSecret));
    }

    #[test]
    fn a_proof_from_one_tls_session_fails_in_another() {
        let [dialer, acceptor] =
            [Role::Dialer, Role::Acceptor].map(|role| end(role, Some("a"), 1).encrypted(Certificates::default()));
        let verdict = |keys: [u8; 2]| {
            let (mut near, mut far) = (dialer.meet(acceptor.hello()).unwrap(), acceptor.meet(dialer.hello()).unwrap());
            near.bind_to(&[keys[0]; 32]);
            far.bind_to(&[keys[1]; 32]);
            far.check(&near.ours())
        };
        assert_eq!([verdict([5, 5]), verdict([5, 6])], [Ok(()), Err(Refusal::WrongSecret)]);
    }

    #[test]
    fn another_service_is_told_from_a_wrong_secret() {
        let acceptor = Handshake::new(Role::Acceptor, Service::named(b"rank 3"), None, [2; 32]);
        assert_eq!(shake(&end(Role::Dialer, Some("a"), 1), &acceptor)[0], Err(Refusal::OtherService));
    }

    #[test]
    fn ends_with_no_version_in_common_name_both() {
        let refusal = end(Role::Acceptor, None, 1).meet(b"tagwire\0\x07\0\x09\0\0\0").err().unwrap();
        assert!(refusal.to_string().contains("wire versions 1 to 2 and the other versions 7 to 9"), "{refusal}");
    }

    #[test]
    fn later_version_with_a_longer_hello_still_meets_this_one() {
        let mut newer = end(Role::Dialer, Some("a"), 1);
        newer.hello[10] = 5;
        newer.hello[12] += 3;
        newer.hello.extend(b"new");
        assert_eq!(shake(&newer, &end(Role::Acceptor, Some("a"), 2)), [Ok(()), Ok(())]);
    }

    #[test]
    fn junk_and_huge_lengths_are_refused_before_more_is_read() {
        assert_eq!(Handshake::bytes_wanted(b"G"), Err(Refusal::NotTagwire));
        assert_eq!(Handshake::bytes_wanted(b"tagwire\0\x01\0\x01\0\xff\xff"), Err(Refusal::NotTagwire));
        assert_eq!(Handshake::bytes_wanted(b"tag"), Ok(11));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_change_to_a_hello_fails_the_handshake(index in 0..PREFIX_LEN + BODY_LEN, flip in 1u8.., cut: bool) {
            let (dialer, acceptor) = (end(Role::Dialer, Some("a"), 1), end(Role::Acceptor, Some("a"), 2));
            let mut changed = dialer.hello().to_vec();
            if cut { changed.truncate(index) } else { changed[index] ^= flip }
            let proof = dialer.meet(acceptor.hello()).unwrap().ours();
            prop_assert!(acceptor.meet(&changed).and_then(|proofs| proofs.check(&proof)).is_err());
        }
    }
}

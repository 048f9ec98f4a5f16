//! What the targets in `fuzz/` run: each function feeds arbitrary bytes to one parser, and panics if a check fails.
//!
//! `cargo test` runs them on seeded noise, so that they keep compiling and keep passing.

mod frames;
#[cfg(test)]
mod hostile;
mod link;
mod user;
mod victim;

pub use frames::frames;

pub use crate::bootstrap::fuzz::pmi;
use crate::config::{Builder, Config, Secret};
use crate::proto::handshake::{Handshake, Role, Service};
use crate::setup::codec::Wire;
use crate::setup::directory::{Directory, RankAddress};
pub use crate::shm::fuzz::ring;
use crate::{ErrorKind, Result};

/// Reads choices off the front of the fuzzer's bytes; zeros once they run out.
#[derive(Debug)]
pub(crate) struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn take(&mut self, count: usize) -> &'a [u8] {
        self.0.split_off(..count.min(self.0.len())).unwrap_or_default()
    }

    pub fn byte(&mut self) -> u8 {
        self.take(1).first().copied().unwrap_or(0)
    }

    /// A length of any order of magnitude, up to `most`.
    pub fn len(&mut self, most: usize) -> usize {
        let (digits, scale) = (usize::from(self.byte()), self.byte());
        (digits << (scale % 32).saturating_sub(16)).min(most)
    }
}

/// A stranger's hello and proof never pass for a secret that it does not hold; set-up messages decode or are refused.
pub fn handshake(data: &[u8]) {
    let secret = Secret::from_text(b"not known to the fuzzer");
    let acceptor = Handshake::new(Role::Acceptor, Service::LISTENER, Some(&secret), [7; 32]);
    let (mut input, mut hello) = (Input(data), Vec::new());
    while let Ok(wanted @ 1..) = Handshake::bytes_wanted(&hello) {
        assert!(hello.len() + wanted < 2048, "a stranger is given much room");
        if input.0.is_empty() {
            break;
        }
        hello.extend(input.take(wanted));
    }
    match acceptor.meet(&hello) {
        Ok(proofs) => assert!(proofs.check(&std::array::from_fn(|_| input.byte())).is_err()),
        Err(refusal) => assert!(!refusal.to_string().is_empty()),
    }

    if let Ok(directory) = Directory::decode(data) {
        assert!(directory.size() <= data.len() && directory.look_up(directory.size()).is_none());
        assert!(data.len() >= directory.encode().len());
    }
    if let Ok(Err(error)) = Result::<RankAddress>::decode(data) {
        assert!(!error.to_string().contains(char::is_control));
    }
}

/// Any text for any setting is taken, or refused with an error that names the variable.
pub fn settings(data: &[u8]) {
    let (mut input, known) = (Input(data), Config::default().describe());
    let variable = known[usize::from(input.byte()) % known.len()].variable;
    let text = String::from_utf8_lossy(input.0);
    let environment = [(variable.to_owned(), text.to_string()), (format!("TAGWIRE_?{text:.30}"), String::new())];
    match Builder::default().resolve_with(environment) {
        Ok(config) => assert!(config.describe().len() == known.len() && config.warnings.len() == 1),
        Err(error) => assert!(error.kind() == ErrorKind::Config && error.to_string().contains(variable), "{error}"),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::proto::seeded(200))]

        #[test]
        fn noise_breaks_no_parser(noise in prop::collection::vec(any::<u8>(), 0..300)) {
            for target in [super::frames, super::handshake, super::ring, super::pmi, super::settings] {
                target(&noise);
            }
        }
    }
}

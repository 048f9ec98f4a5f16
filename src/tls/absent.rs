//! What stands in for TLS in a build without it.

use super::{Certificates, ExportedKey};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Debug)]
pub enum Certificate {}

#[derive(Clone, Debug, Default)]
pub struct Credentials {}

impl Credentials {
    pub fn into_encryption(self, is_asked_for: bool) -> Result<Option<Encryption>> {
        let text = "TAGWIRE_ENCRYPT is on, but this build of tagwire cannot encrypt; turn on its feature `tls`";
        if is_asked_for { Err(Error::new(ErrorKind::Config, text)) } else { Ok(None) }
    }
}

#[derive(Clone, Debug)]
pub enum Encryption {}

impl Encryption {
    pub fn without_certificates(&self) -> Encryption {
        match *self {}
    }

    pub fn certificates(&self) -> Certificates {
        match *self {}
    }

    pub fn dial(&self, _host: &str) -> Result<Session> {
        match *self {}
    }

    pub fn accept(&self) -> Result<Session> {
        match *self {}
    }
}

#[derive(Debug)]
pub enum Session {}

impl Session {
    pub fn is_handshaking(&self) -> bool {
        match *self {}
    }

    pub fn exported_key(&self) -> Result<ExportedKey, String> {
        match *self {}
    }

    pub fn verified_chain(&self) -> Vec<Certificate> {
        match *self {}
    }

    pub fn bytes_wanted(&self) -> usize {
        match *self {}
    }

    pub fn encrypt(&mut self, _runs: &[&[u8]], _into: &mut impl std::io::Write) -> Result<(), String> {
        match *self {}
    }

    pub fn decrypt(&mut self, _bytes: &[u8], _take: impl FnMut(&[u8])) -> Result<(), String> {
        match *self {}
    }
}

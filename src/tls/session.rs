//! One end of a TLS session. It turns bytes into records and back, and does no I/O.

use std::io::{BufRead, IoSlice, Write};

use rustls::{AlertDescription, Connection};

use super::{Certificate, ExportedKey};

/// A record starts with its type, a version and the length of the rest.
const HEADER_BYTES: usize = 5;
/// How every encrypted record starts. rustls does not insist on that, so a change there would pass unnoticed.
const ENCRYPTED: [u8; 3] = [23, 3, 3];
const EXPORTER_LABEL: &[u8] = b"EXPORTER-tagwire-proof";

#[derive(Debug)]
pub struct Session {
    /// Boxed, since a session passes through many futures, which every pending connection has.
    connection: Box<Connection>,
    /// The other end's certificate is held against roots.
    is_verified: bool,
    /// Of the incoming record: its header, how much of that has come, and how much of its body has not.
    header: [u8; HEADER_BYTES],
    header_len: usize,
    body_left: usize,
}

impl Session {
    pub(super) fn new(mut connection: Connection, is_verified: bool) -> Session {
        // The caller bounds what it encrypts at a time.
        connection.set_buffer_limit(None);
        Session { connection: connection.into(), is_verified, header: [0; HEADER_BYTES], header_len: 0, body_left: 0 }
    }

    pub fn is_handshaking(&self) -> bool {
        self.connection.is_handshaking()
    }

    pub fn exported_key(&self) -> Result<ExportedKey, String> {
        self.connection.export_keying_material(ExportedKey::default(), EXPORTER_LABEL, None).map_err(explain)
    }

    /// The other end's certificate and its issuers, if they were checked.
    pub fn verified_chain(&self) -> Vec<Certificate> {
        self.connection.peer_certificates().filter(|_| self.is_verified).unwrap_or_default().to_vec()
    }

    /// How many bytes can be read without passing the end of a record; at least one.
    pub fn bytes_wanted(&self) -> usize {
        if self.body_left > 0 { self.body_left } else { HEADER_BYTES - self.header_len }
    }

    /// Writes to `into`, which must take all, whatever TLS itself has to say, and records that hold `runs`, of which there are at most three.
    pub fn encrypt(&mut self, runs: &[&[u8]], into: &mut impl Write) -> Result<(), String> {
        let slices: [_; 3] = std::array::from_fn(|at| IoSlice::new(runs.get(at).copied().unwrap_or_default()));
        let len: usize = runs.iter().map(|run| run.len()).sum();
        if len > 0 && self.connection.writer().write_vectored(&slices).ok() != Some(len) {
            return Err("its TLS session can encrypt no more".to_owned());
        }
        while self.connection.wants_write() {
            self.connection.write_tls(into).map_err(|cause| cause.to_string())?;
        }
        Ok(())
    }

    /// Takes the next bytes that have arrived, and shows `take` the contents of each record that they complete.
    pub fn decrypt(&mut self, mut bytes: &[u8], mut take: impl FnMut(&[u8])) -> Result<(), String> {
        self.check_headers(bytes)?;
        while !bytes.is_empty() {
            if self.connection.read_tls(&mut bytes).map_err(|cause| cause.to_string())? == 0 {
                return Err("it has ended its TLS session".to_owned());
            }
            self.connection.process_new_packets().map_err(explain)?;
            let mut reader = self.connection.reader();
            while let Ok(contents @ [_, ..]) = reader.fill_buf() {
                let len = contents.len();
                take(contents);
                reader.consume(len);
            }
        }
        Ok(())
    }

    /// Follows the records through `bytes`.
    fn check_headers(&mut self, mut bytes: &[u8]) -> Result<(), String> {
        loop {
            let in_body = self.body_left.min(bytes.len());
            let in_header = (HEADER_BYTES - self.header_len).min(bytes.len() - in_body);
            self.header[self.header_len..][..in_header].copy_from_slice(&bytes[in_body..][..in_header]);
            (self.body_left, self.header_len) = (self.body_left - in_body, self.header_len + in_header);
            bytes = &bytes[in_body + in_header..];
            if self.header_len < HEADER_BYTES {
                return Ok(());
            }
            let [kind, major, minor, high, low] = self.header;
            let is_handshake = self.is_handshaking() && matches!([kind, major, minor], [20..=22, 3, 1 | 3]);
            if [kind, major, minor] != ENCRYPTED && !is_handshake {
                return Err(format!("{CHANGED}: a TLS record has a wrong header"));
            }
            (self.header_len, self.body_left) = (0, u16::from_be_bytes([high, low]).into());
        }
    }
}

const CHANGED: &str = "its traffic was changed on the way";

/// Completes "cannot connect to …: " and "… was lost: ".
fn explain(error: rustls::Error) -> String {
    use AlertDescription::*;
    match error {
        rustls::Error::InvalidCertificate(why) => format!("its certificate is refused here: {why}"),
        rustls::Error::AlertReceived(
            why @ (BadCertificate
            | UnsupportedCertificate
            | CertificateExpired
            | CertificateUnknown
            | UnknownCA
            | CertificateRequired
            | DecryptError),
        ) => format!("it has refused this end's certificate: {why:?}"),
        rustls::Error::DecryptError | rustls::Error::InvalidMessage(_) => format!("{CHANGED}: {error}"),
        error => format!("TLS has failed: {error}"),
    }
}

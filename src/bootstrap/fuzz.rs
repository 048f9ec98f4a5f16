//! A PMI server that says anything.

use std::io::Write;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use super::pmi::Pmi;
use super::store::Store;
use crate::ErrorKind;

/// Plays `data` as the launcher's replies. A value comes only from a whole line, and errors are about the launcher.
pub fn pmi(data: &[u8]) {
    let data = &data[..data.len().min(16 << 10)];
    let (ours, mut launcher) = UnixStream::pair().unwrap();
    launcher.write_all(data).unwrap();
    launcher.shutdown(Shutdown::Write).unwrap();
    let converse = || {
        let mut pmi = Pmi::open(ours.as_raw_fd(), 0, 2)?;
        pmi.put("key", "00")?;
        pmi.fence()?;
        let value = pmi.get(1, "key")?;
        let line = data.split_inclusive(|&byte| byte == b'\n').nth(4).unwrap();
        assert!(line.ends_with(b"\n") && String::from_utf8_lossy(line).contains(&format!("value={value}")));
        pmi.finish()
    };
    assert!(converse().err().is_none_or(|error| error.kind() == ErrorKind::Config));
}

#[test]
fn a_reply_that_is_cut_short_gives_no_value() {
    pmi(
        b"cmd=response_to_init rc=0\ncmd=my_kvsname kvsname=k\ncmd=put_result\ncmd=barrier_out\ncmd=get_result value=0",
    );
}

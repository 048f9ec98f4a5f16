//! Reads and writes another process's memory, with `process_vm_readv` and `process_vm_writev`.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use libc::iovec;

/// A word that only the right process has at this address. Once a process has died, another may get its id.
#[derive(Clone, Copy, Debug)]
pub struct Proof {
    pub address: u64,
    pub word: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Process(libc::pid_t);

fn range(address: u64, len: usize) -> iovec {
    iovec { iov_base: address as *mut _, iov_len: len }
}

fn expect_whole(moved: isize, len: usize) -> io::Result<()> {
    match usize::try_from(moved) {
        Ok(moved) if moved == len => Ok(()),
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

impl Process {
    pub fn own() -> Process {
        Process::with_id(std::process::id().into())
    }

    pub fn with_id(id: u64) -> Process {
        Process(id as libc::pid_t)
    }

    /// The one at the other end, unless it is in a process namespace that this one cannot see.
    pub fn behind(socket: &UnixStream) -> Option<Process> {
        let (mut peer, mut len) = (libc::ucred { pid: 0, uid: 0, gid: 0 }, size_of::<libc::ucred>() as libc::socklen_t);
        // SAFETY: the call writes at most `len` bytes to `peer`, and leaves it alone if it fails.
        unsafe {
            libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
        };
        (peer.pid > 0).then_some(Process(peer.pid))
    }

    /// Fills `into` from `address`. The same call reads the proof last, so the bytes were there while it held.
    pub fn read(self, address: u64, into: &mut [MaybeUninit<u8>], proof: Proof) -> io::Result<()> {
        let mut word = 0u64;
        let local = [
            range(into.as_mut_ptr().expose_provenance() as u64, into.len()),
            range((&raw mut word).expose_provenance() as u64, 8),
        ];
        let remote = [range(address, into.len()), range(proof.address, 8)];
        // SAFETY: the call writes only to `into` and `word`.
        let count = unsafe { libc::process_vm_readv(self.0, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        expect_whole(count, into.len() + 8)?;
        if word == proof.word && word != 0 { Ok(()) } else { Err(io::Error::other("it has let go of the connection")) }
    }

    /// Writes `from` to `address`, if the proof holds.
    ///
    /// # Safety
    /// The process, which may be this one, has set that range aside.
    pub unsafe fn write(self, address: u64, from: &[u8], proof: Proof) -> io::Result<()> {
        self.read(0, &mut [], proof)?;
        let (local, remote) = (range(from.as_ptr().expose_provenance() as u64, from.len()), range(address, from.len()));
        // SAFETY: the call reads `from`, and writes what the caller has vouched for.
        expect_whole(unsafe { libc::process_vm_writev(self.0, &local, 1, &remote, 1, 0) }, from.len())
    }
}

#[test]
fn nothing_is_read_or_written_without_the_proof() {
    let (secret, mut target) = (7u64, [1u8; 4]);
    let right = Proof { address: (&raw const secret).expose_provenance() as u64, word: 7 };
    let (wrong, address) = (Proof { word: 8, ..right }, target.as_mut_ptr().expose_provenance() as u64);
    assert!(Process::own().read(address, &mut [MaybeUninit::uninit(); 4], wrong).is_err());
    // SAFETY: `target` is that long, and is not borrowed.
    let written =
        unsafe { [Process::own().write(address, &[2; 2], right), Process::own().write(address, &[3; 4], wrong)] };
    assert_eq!((written.map(|it| it.is_ok()), std::hint::black_box(target)), ([true, false], [2, 2, 1, 1]));
}

//! Where a socket listens.

use std::{
    ffi::OsStr,
    fmt, fs, io,
    net::SocketAddr,
    os::unix::{ffi::OsStrExt, fs::FileTypeExt},
    path::PathBuf,
};

use socket2::{SockAddr, Type};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Address {
    Tcp(SocketAddr),
    /// An abstract Unix socket: it leaves no file, and is seen only within one network namespace.
    Local(String),
    /// A Unix socket with a file.
    Path(PathBuf),
}

impl Address {
    /// A new socket of the right family, and the address as the system takes it.
    pub(super) fn socket(&self) -> io::Result<(socket2::Socket, SockAddr)> {
        let address = match self {
            Address::Tcp(address) => (*address).into(),
            Address::Local(name) => SockAddr::unix(OsStr::from_bytes(format!("\0tagwire/{name}").as_bytes()))?,
            Address::Path(path) => SockAddr::unix(path)?,
        };
        Ok((socket2::Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?, address))
    }

    /// A non-blocking socket that listens here. It needs no runtime.
    pub fn listen(&self) -> io::Result<socket2::Socket> {
        let (socket, address) = self.socket()?;
        if !address.is_unix() {
            socket.set_reuse_address(true)?;
        }
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        if let Address::Path(path) = self
            && self.is_stale()
        {
            fs::remove_file(path)?;
        }
        socket.bind(&address)?;
        // The kernel cuts this to its own limit.
        socket.listen(i32::MAX)?;
        Ok(socket)
    }

    /// Whether it is the file of a socket that nobody listens on any more.
    fn is_stale(&self) -> bool {
        let is_socket =
            matches!(self, Address::Path(path) if path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket()));
        let connect = || self.socket().and_then(|(socket, address)| socket.connect(&address));
        is_socket && connect().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Address::Tcp(address) => address.fmt(f),
            Address::Local(name) => write!(f, "@{name}"),
            Address::Path(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// A name for an [`Address::Local`] that nobody can take in advance.
pub(crate) fn random_name() -> crate::Result<String> {
    Ok(format!("{:032x}", u128::from_le_bytes(super::random()?)))
}

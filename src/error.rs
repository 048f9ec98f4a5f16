//! The library's one error type.

use std::{fmt, io, sync::Arc};

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a form that a program can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// This end or the other was closed in good order.
    Closed,
    /// The other process died, its host fell silent, or it dropped its group without closing it.
    PeerLost,
    /// The ranks' collective calls differ, or a message does not fit the buffer's element type.
    Mismatch,
    /// A message exceeds the size limit, or there is no memory for it.
    TooLarge,
    /// An argument is wrong, such as a rank out of range.
    InvalidInput,
    /// A setting is wrong or missing.
    Config,
    /// No permitted transport, device or address can be used, or the other end dropped a call's request.
    Unavailable,
    /// One end could not prove that it holds the secret.
    Denied,
    /// The other end broke the wire protocol, or speaks another version of it.
    Protocol,
    /// A deadline passed.
    TimedOut,
    /// The operating system refused something.
    Io,
    /// Some rank has [revoked](crate::Group::revoke) the group.
    Revoked,
    /// The other end has answered a call with an error, which has a [code](Error::code); or a service has failed.
    Failed,
}

/// An error whose text says what was tried, why it failed and, where there is one, the remedy.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    rank: Option<usize>,
    text: String,
    io_kind: Option<io::ErrorKind>,
    code: Option<u32>,
    may_have_run: bool,
}

impl Details {
    fn new(kind: ErrorKind, text: String) -> Details {
        Details { kind, rank: None, text, io_kind: None, code: None, may_have_run: true }
    }
}

/// What to write behind `cause` if it comes from a resource limit; otherwise nothing.
pub fn remedy(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EMFILE) => "; raise the limit on open files (ulimit -n)",
        Some(libc::ENOMEM) => "; free memory or raise the address-space limit (ulimit -v)",
        _ => "",
    }
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Error {
        Error(Arc::new(Details::new(kind, text.into())))
    }

    /// An `Io` error that reads "`doing`: `cause`", and names the resource limit that it ran into, if any.
    #[cold]
    pub(crate) fn io(doing: impl fmt::Display, cause: impl Into<io::Error>) -> Error {
        let cause = cause.into();
        let text = format!("{doing}: {cause}{}", remedy(&cause));
        Error(Arc::new(Details { io_kind: Some(cause.kind()), ..Details::new(ErrorKind::Io, text) }))
    }

    /// A `Failed` error.
    #[cold]
    pub(crate) fn failed(code: u32, text: String) -> Error {
        Error(Arc::new(Details { code: Some(code), ..Details::new(ErrorKind::Failed, text) }))
    }

    /// The same error, for a call that is known not to have been taken.
    #[cold]
    pub(crate) fn before_running(&self) -> Error {
        Error(Arc::new(Details { may_have_run: false, text: self.0.text.clone(), ..*self.0 }))
    }

    /// The same error, about `rank`.
    #[cold]
    pub(crate) fn with_rank(&self, rank: usize) -> Error {
        Error(Arc::new(Details { rank: Some(rank), text: self.0.text.clone(), ..*self.0 }))
    }

    /// The same error, with `more` behind its text.
    #[cold]
    pub(crate) fn followed_by(&self, more: impl fmt::Display) -> Error {
        Error(Arc::new(Details { text: format!("{self}{more}"), ..*self.0 }))
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank that the error is about, counted in the group whose call failed.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank
    }

    /// For a call that ended with [`Failed`](ErrorKind::Failed): the code that was given to
    /// [`Request::fail`](crate::Request::fail), or 0 if the service returned an error instead.
    pub fn code(&self) -> Option<u32> {
        self.0.code
    }

    /// For the error of a call: whether the other end may have acted on the request. This is false only if the request
    /// never left, or the other end said that it had not taken it. Such a call is safe to repeat.
    pub fn may_have_run(&self) -> bool {
        self.0.may_have_run
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.text)
    }
}

/// Readable, since this is what `fn main() -> Result<()>` prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.text)
    }
}

impl std::error::Error for Error {}

impl From<Error> for io::Error {
    fn from(error: Error) -> io::Error {
        let kind = error.0.io_kind.unwrap_or(match error.kind() {
            ErrorKind::Closed => io::ErrorKind::BrokenPipe,
            ErrorKind::PeerLost => io::ErrorKind::ConnectionReset,
            ErrorKind::Mismatch | ErrorKind::Protocol => io::ErrorKind::InvalidData,
            ErrorKind::TooLarge | ErrorKind::InvalidInput | ErrorKind::Config => io::ErrorKind::InvalidInput,
            ErrorKind::Unavailable => io::ErrorKind::Unsupported,
            ErrorKind::Denied => io::ErrorKind::PermissionDenied,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Io | ErrorKind::Failed => io::ErrorKind::Other,
            ErrorKind::Revoked => io::ErrorKind::ConnectionAborted,
        });
        io::Error::new(kind, error)
    }
}

impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Error {
        cause.downcast().unwrap_or_else(|cause| Error::io("I/O failed", cause))
    }
}

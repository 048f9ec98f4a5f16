//! Errors, and the codes and texts by which a program knows them.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Mutex;

use tagwire::ErrorKind;

use crate::abi::{self, Status};
use crate::lock;
use crate::objects::errhandler::Reporter;

pub type Result<T> = std::result::Result<T, Error>;

/// An error of the class `abi::$class`, with a text as for `format!`.
macro_rules! error {
    ($class:ident, $($text:tt)+) => {
        $crate::error::Error::new($crate::abi::$class, format!($($text)+))
    };
}

/// Returns such an error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            return Err(error!($($error)+));
        }
    };
}

#[derive(Clone, Debug)]
pub struct Error(Box<Details>);

#[derive(Clone, Debug)]
struct Details {
    class: i32,
    /// `None` if `class` is a code that the program has given, and is passed on as it is.
    text: Option<String>,
    reporter: Option<Reporter>,
    status: Status,
}

impl Error {
    #[cold]
    pub fn new(class: i32, text: String) -> Error {
        Error(Box::new(Details { class, text: Some(text), reporter: None, status: Status::EMPTY }))
    }

    /// The outcome of a program's callback that has returned `code`.
    pub fn check(code: i32) -> Result<()> {
        if code == abi::SUCCESS { Ok(()) } else { Err(Error::of_code(code)) }
    }

    pub fn of_code(code: i32) -> Error {
        Error(Box::new(Details { class: code, text: None, reporter: None, status: Status::EMPTY }))
    }

    pub fn io(doing: String, cause: io::Error) -> Error {
        let class = match cause.kind() {
            io::ErrorKind::NotFound => abi::ERR_NO_SUCH_FILE,
            io::ErrorKind::PermissionDenied => abi::ERR_ACCESS,
            io::ErrorKind::AlreadyExists => abi::ERR_FILE_EXISTS,
            io::ErrorKind::ReadOnlyFilesystem => abi::ERR_READ_ONLY,
            io::ErrorKind::StorageFull => abi::ERR_NO_SPACE,
            io::ErrorKind::QuotaExceeded => abi::ERR_QUOTA,
            io::ErrorKind::InvalidFilename | io::ErrorKind::IsADirectory | io::ErrorKind::NotADirectory => {
                abi::ERR_BAD_FILE
            }
            _ => abi::ERR_IO,
        };
        Error::new(class, format!("{doing}: {cause}"))
    }

    /// The same error, for the handler of an object that is not among the call's arguments.
    pub fn reported_by(mut self, reporter: Option<Reporter>) -> Error {
        self.0.reporter = reporter;
        self
    }

    pub fn reporter(&self) -> Option<Reporter> {
        self.0.reporter
    }

    /// The same error, of a receive that has matched a message.
    pub fn with_status(mut self, status: Status) -> Error {
        self.0.status = status;
        self
    }

    pub fn status(&self) -> Status {
        self.0.status
    }

    pub fn class(&self) -> i32 {
        self.0.class
    }

    pub fn text(&self) -> String {
        self.0.text.clone().or_else(|| describe(self.0.class)).unwrap_or_default()
    }

    /// A code from which the program can get the class, and for a while the text, of this error in `function`.
    pub fn code(&self, function: &str) -> i32 {
        let Some(text) = &self.0.text else { return self.0.class };
        let mut codes = lock(&CODES);
        codes.serial = codes.serial % (abi::ERR_LASTCODE >> CLASS_BITS >> 1) + 1;
        let code = codes.serial << CLASS_BITS | self.0.class;
        codes.recent.truncate(KEPT_TEXTS - 1);
        codes.recent.push_front((code, format!("{function}: {text}")));
        code
    }
}

impl From<tagwire::Error> for Error {
    #[cold]
    fn from(error: tagwire::Error) -> Error {
        let class = match error.kind() {
            ErrorKind::PeerLost => abi::ERR_PROC_ABORTED,
            ErrorKind::Mismatch => abi::ERR_NOT_SAME,
            ErrorKind::TooLarge => abi::ERR_NO_MEM,
            _ => abi::ERR_OTHER,
        };
        Error::new(class, error.to_string())
    }
}

/// The library's codes have their class in these low bits, and a serial number above.
const CLASS_BITS: u32 = 8;
const KEPT_TEXTS: usize = 256;

struct Codes {
    serial: i32,
    recent: VecDeque<(i32, String)>,
    /// The program's own classes and codes, which lie above `MPI_ERR_LASTCODE`, each with its class and text.
    added: BTreeMap<i32, (i32, String)>,
}

static CODES: Mutex<Codes> = Mutex::new(Codes { serial: 0, recent: VecDeque::new(), added: BTreeMap::new() });

/// `None` if there is no such code.
pub fn class_of(code: i32) -> Option<i32> {
    match code {
        abi::ERR_LASTCODE => Some(code),
        0..abi::ERR_LASTCODE => Some(code % (1 << CLASS_BITS)),
        _ => lock(&CODES).added.get(&code).map(|added| added.0),
    }
}

pub fn describe(code: i32) -> Option<String> {
    let (class, codes) = (class_of(code)?, lock(&CODES));
    let own = codes.recent.iter().find(|it| it.0 == code).or(codes.added.get(&code));
    Some(own.map_or_else(|| class_text(class).into(), |it| it.1.clone()))
}

/// Adds a code to `class`, or else a class.
pub fn add_code(class: Option<i32>) -> i32 {
    let added = &mut lock(&CODES).added;
    let code = added.last_key_value().map_or(abi::ERR_LASTCODE, |last| *last.0) + 1;
    added.insert(code, (class.unwrap_or(code), String::new()));
    code
}

pub fn set_text(code: i32, text: String) -> Result<()> {
    let mut codes = lock(&CODES);
    codes.added.get_mut(&code).ok_or_else(|| error!(ERR_ARG, "the program has not added the code {code}"))?.1 = text;
    Ok(())
}

pub fn remove_code(code: i32) -> Result<()> {
    let added = &mut lock(&CODES).added;
    let (_, text) = added.get(&code).ok_or_else(|| error!(ERR_ARG, "the program has not added the code {code}"))?;
    let has_codes = added.iter().any(|(&other, &(class, _))| class == code && other != code);
    ensure!(text.is_empty() && !has_codes, ERR_OTHER, "{code} still has a string or codes; remove those first");
    added.remove(&code);
    Ok(())
}

pub fn last_class() -> i32 {
    lock(&CODES).added.values().map(|added| added.0).fold(abi::ERR_LASTCODE, i32::max)
}

pub fn class_text(class: i32) -> &'static str {
    macro_rules! texts {
        ($($class:ident $text:literal)*) => {
            match class {
                $(abi::$class => concat!("MPI_", stringify!($class), ": ", $text),)*
                _ => "an error of an unknown class",
            }
        };
    }
    texts! {
        SUCCESS "no error"
        ERR_ACCESS "permission denied"
        ERR_AMODE "invalid access mode"
        ERR_ARG "invalid argument"
        ERR_ASSERT "invalid assertion"
        ERR_BAD_FILE "invalid file name"
        ERR_BASE "invalid base address"
        ERR_BUFFER "invalid buffer"
        ERR_COMM "invalid communicator"
        ERR_CONVERSION "a data conversion failed"
        ERR_COUNT "invalid count"
        ERR_DIMS "invalid dimensions"
        ERR_DISP "invalid displacement"
        ERR_DUP_DATAREP "the data representation is registered already"
        ERR_FILE "invalid file handle"
        ERR_FILE_EXISTS "the file exists"
        ERR_FILE_IN_USE "the file is in use"
        ERR_GROUP "invalid group"
        ERR_INFO "invalid info object"
        ERR_INFO_KEY "invalid info key"
        ERR_INFO_NOKEY "no such info key"
        ERR_INFO_VALUE "invalid info value"
        ERR_INTERN "internal error"
        ERR_IN_STATUS "the error codes are in the statuses"
        ERR_IO "input or output failed"
        ERR_KEYVAL "invalid attribute key"
        ERR_LASTCODE "the last predefined code"
        ERR_LOCKTYPE "invalid lock type"
        ERR_NAME "no such service name"
        ERR_NOT_SAME "the ranks' collective calls differ"
        ERR_NO_MEM "out of memory"
        ERR_NO_SPACE "no space is left"
        ERR_NO_SUCH_FILE "no such file"
        ERR_OP "invalid operator"
        ERR_OTHER "an error of no other class"
        ERR_PENDING "the request is pending"
        ERR_PORT "invalid port name"
        ERR_PROC_ABORTED "a rank is lost"
        ERR_QUOTA "the quota is exceeded"
        ERR_RANK "invalid rank"
        ERR_READ_ONLY "the file is read-only"
        ERR_REQUEST "invalid request"
        ERR_RMA_ATTACH "the memory cannot be attached"
        ERR_RMA_CONFLICT "conflicting accesses to a window"
        ERR_RMA_FLAVOR "wrong kind of window"
        ERR_RMA_RANGE "an access outside the window"
        ERR_RMA_SHARED "the memory cannot be shared"
        ERR_RMA_SYNC "wrong synchronisation of a window"
        ERR_ROOT "invalid root"
        ERR_SERVICE "invalid service name"
        ERR_SESSION "invalid session"
        ERR_SIZE "invalid size"
        ERR_SPAWN "processes cannot be spawned"
        ERR_TAG "invalid tag"
        ERR_TOPOLOGY "invalid topology"
        ERR_TRUNCATE "a message was truncated"
        ERR_TYPE "invalid datatype"
        ERR_UNKNOWN "unknown error"
        ERR_UNSUPPORTED_DATAREP "unsupported data representation"
        ERR_UNSUPPORTED_OPERATION "unsupported operation"
        ERR_VALUE_TOO_LARGE "a value is too large for its parameter"
        ERR_WIN "invalid window"
    }
}

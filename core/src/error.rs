//! The one error type.

use std::fmt::Display;
use std::path::Path;

/// A result whose error is tare's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a program can tell failures apart by. The message is for people, and may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Shapes or element types that do not go together.
    Shape,
    /// An argument that is out of range, or a call that is not allowed at this point.
    Invalid,
    /// A device, the host or a memory limit has no room.
    OutOfMemory,
    /// No plan meets the memory budget.
    Budget,
    /// A device or one of its libraries is missing or has failed.
    Device,
    /// A file or a sample holds something that cannot be used.
    Data,
    /// A file could not be read or written.
    Io,
    /// The loss is no longer a finite number.
    Diverged,
}

/// A failure, with a message that names its cause.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    names_layer: bool,
}

impl Error {
    /// An error of your own, for a layer, a loss or a data source to return.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), names_layer: false }
    }

    /// A failure to read or write `path`.
    pub fn io(path: impl AsRef<Path>, cause: impl Display) -> Self {
        Self::new(ErrorKind::Io, format!("{}: {cause}", path.as_ref().display()))
    }

    /// The same error with `place` before its message.
    #[must_use]
    pub fn context(self, place: impl Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    pub(crate) fn in_layer(self, name: &str, kind: &str) -> Self {
        if self.names_layer {
            self
        } else {
            Self { names_layer: true, ..self.context(format!("layer {name} ({kind})")) }
        }
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl std::error::Error for Error {}

impl Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

/// The message alone, because this is what a `main` that returns an error prints.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Display::fmt(self, f)
    }
}

/// Builds an [`Error`] from the name of an [`ErrorKind`] and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`error!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error!($($error)+));
        }
    };
}

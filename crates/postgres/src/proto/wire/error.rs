//! The ErrorResponse message. A NoticeResponse has the same fields.

use std::fmt;

use farspan_model::codec::Malformed;
use farspan_model::printable;

use super::{FieldReader, put, sqlstate, tag};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ErrorResponse {
    /// The SQLSTATE.
    pub code: String,
    pub message: String,
    /// Whether the session ends with this error.
    pub is_fatal: bool,
    /// The server's function that raises the error, by which some drivers recognize it.
    pub routine: Option<&'static str>,
}

impl ErrorResponse {
    pub fn new(code: &str, message: impl fmt::Display) -> Self {
        let message = printable(&message.to_string());
        Self { code: code.into(), message, is_fatal: false, routine: None }
    }

    pub fn fatal(code: &str, message: impl fmt::Display) -> Self {
        Self { is_fatal: true, ..Self::new(code, message) }
    }

    pub fn decode(body: &[u8]) -> Self {
        let field = |kind| {
            let mut fields = FieldReader(body);
            let found = std::iter::from_fn(|| fields.cstr().ok())
                .find_map(|field| field.strip_prefix(&[kind]));
            String::from_utf8_lossy(found.unwrap_or_default())
        };
        Self {
            is_fatal: matches!(&*field(b'V'), "FATAL" | "PANIC"),
            ..Self::new(&printable(&field(b'C')), field(b'M'))
        }
    }

    pub fn put(&self, out: &mut Vec<u8>) {
        let severity = if self.is_fatal { "FATAL" } else { "ERROR" };
        let routine = self.routine.map(|name| format!("R{name}\0")).unwrap_or_default();
        let Self { code, message, .. } = self;
        let fields = format!("S{severity}\0V{severity}\0C{code}\0M{message}\0{routine}\0");
        put(out, tag::ERROR, &[fields.as_bytes()]);
    }
}

impl From<Malformed> for ErrorResponse {
    fn from(Malformed(why): Malformed) -> Self {
        Self::fatal(sqlstate::PROTOCOL_VIOLATION, why)
    }
}

impl fmt::Display for ErrorResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.message, self.code)
    }
}

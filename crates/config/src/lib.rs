//! Reading a configuration file: typed access to TOML, errors that point at their place in the file
//! and hide secrets, and the files and variables that a document names. Each feature reads its own
//! keys with these.

mod diagnostic;
pub mod keys;
pub mod locate;
pub mod reader;
mod redact;
pub mod references;
mod secret;

use std::io::Read;
use std::path::Path;

pub use diagnostic::{ConfigError, SpannedError};
pub use references::{References, resolves_within};
pub use secret::Secret;

/// Room for fifty thousand services. Parsing can take a hundred times a file's size.
const MAX_FILE: u64 = 4 << 20;

/// `text` as a TOML string.
pub fn quote(text: &str) -> String {
    toml::Value::from(text).to_string()
}

/// The text of a file that an operator has written, or why it cannot be read.
pub fn read_text(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    match farspan_sandbox::open(path)
        .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
    {
        Ok(length) if length as u64 > MAX_FILE => Err("it is larger than 4 MiB".into()),
        Ok(_) => decode(bytes),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            Err("it does not exist".into())
        }
        Err(error) => Err(error.to_string()),
    }
}

/// TOML is UTF-8, but Windows tools also save UTF-16, and mark it as such.
pub fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            return String::from_utf8(bytes).map_err(|error| {
                let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
                format!(
                    "line {} is not UTF-8; save the file as UTF-8",
                    valid.split(|&byte| byte == b'\n').count()
                )
            });
        }
    };
    let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    String::from_utf16(&units).map_err(|_| "it is not valid text; save it as UTF-8".into())
}

//! The configuration file: where it is, what it may say, and the [`Config`] that it compiles to.
//! Every error points at its place in the file and says what to write there.

mod diagnostic;
pub mod locate;
mod named;
mod plan;
mod reader;
mod redact;
pub mod revision;
mod schema;
mod secret;
mod service;
mod site;
#[cfg(test)]
mod tests;

use std::io::Read;
use std::path::{Path, PathBuf};

pub use diagnostic::ConfigError;
pub use named::{References, resolves_within};
pub use plan::*;
pub use schema::PortMap;
pub use secret::Secret;
pub use service::*;
pub use site::*;

/// Room for fifty thousand services. Parsing can take a hundred times a file's size.
const MAX_FILE: u64 = 4 << 20;

/// Reads and compiles the file at `path`.
pub fn load(path: &Path) -> Result<Config, ConfigError> {
    let fail = |why: &dyn std::fmt::Display| {
        ConfigError::new(format!("cannot read {}: {why}", path.display()))
    };
    let text = read_text(path).map_err(|why| fail(&why))?;
    parse(&text, &std::path::absolute(path).map_err(|error| fail(&error))?)
}

/// Compiles `text` as if it stood at `path`.
pub fn parse(text: &str, path: &Path) -> Result<Config, ConfigError> {
    let text = text.trim_start_matches('\u{feff}');
    schema::compile(text, path).map_err(|problem| problem.render(text, path))
}

/// As [`parse`], for the bytes of a file.
pub fn parse_bytes(bytes: Vec<u8>, path: &Path) -> Result<Config, ConfigError> {
    let unreadable = |why| ConfigError::new(format!("cannot read {}: {why}", path.display()));
    parse(&decode(bytes).map_err(unreadable)?, path)
}

/// The state folder that the file at `path` names, whatever else is wrong with it. Commands can thus
/// reach a node whose file has been edited badly.
pub fn state_dir_in(path: &Path) -> Option<PathBuf> {
    let text = read_text(path).ok()?;
    let path = std::path::absolute(path).ok()?;
    schema::state_dir(&text, path.parent()?)
}

/// What the file at `path` names, whatever else is wrong with it. It may be for a later version.
pub fn references_in(path: &Path) -> References {
    let text = read_text(path).unwrap_or_default();
    References::in_document(&reader::parse_lenient(&text), path.parent().unwrap_or(Path::new(".")))
}

/// `text` as a TOML string.
pub fn quote(text: &str) -> String {
    toml::Value::from(text).to_string()
}

fn read_text(path: &Path) -> Result<String, String> {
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
fn decode(bytes: Vec<u8>) -> Result<String, String> {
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

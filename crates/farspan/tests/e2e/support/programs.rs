//! The checkout, and curl.

use std::path::{Path, PathBuf};

use super::*;

pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().into()
}

/// The body at `url`, unless the request fails.
pub fn fetch(url: &str) -> Option<String> {
    Some(run(tool("curl").args(["-sf", url])))
        .filter(|output| output.code == Some(0))
        .map(|output| output.stdout)
}

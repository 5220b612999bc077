//! Files that commands write outside the state folder. Each appears whole or not at all.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::NamedTempFile;

/// A file beside `path` that has all of `content` on disk, for the caller to move there.
pub fn write_temp(path: &Path, content: &[u8], mode: u32) -> io::Result<NamedTempFile> {
    let path = std::path::absolute(path)?;
    let mut file = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    file.write_all(content)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.as_file().sync_all()?;
    Ok(file)
}

//! The default locations of the configuration file and the state folder.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::ConfigError;

pub const SYSTEM_FILE: &str = "/etc/farspan/farspan.toml";

/// The file that the user has asked for, by `-c` or `$FARSPAN_CONFIG`.
pub fn explicit_file(flag: Option<&Path>) -> Option<PathBuf> {
    flag.map(PathBuf::from).or_else(|| env_path("FARSPAN_CONFIG"))
}

/// The paths that are searched, in order, when the user names no file.
pub fn candidates() -> Vec<PathBuf> {
    [Some("farspan.toml".into()), user_config_file(), Some(SYSTEM_FILE.into())]
        .into_iter()
        .flatten()
        .collect()
}

/// Returns the first of the [`candidates`] that exists. A file decides what a command writes and
/// runs, so one that another user could have planted is refused. `user` runs the command.
pub fn find(user: u32) -> Result<Option<PathBuf>, ConfigError> {
    let Some(file) = candidates().into_iter().find(|path| path.exists()) else { return Ok(None) };
    if file == Path::new(SYSTEM_FILE) {
        return Ok(Some(file));
    }
    let sudo_caller = env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok());
    let trusted = [Some(0), Some(user), sudo_caller.filter(|_| user == 0)];
    let path = std::path::absolute(&file).unwrap_or_else(|_| file.clone());
    // Whoever owns the folder or a link can replace the file before the next reload.
    let folder = path.parent().unwrap_or(&path);
    for (part, metadata) in [
        ("it", path.metadata()),
        ("that link", path.symlink_metadata()),
        ("its folder", folder.metadata()),
    ] {
        let owner = metadata.ok().map(|metadata| metadata.uid());
        if let Some(owner) = owner.filter(|&owner| !trusted.contains(&Some(owner))) {
            return Err(ConfigError::new(format!(
                "found {}, but {part} belongs to the user with ID {owner}; if you trust that file, name it with -c",
                path.display()
            )));
        }
    }
    Ok(Some(file))
}

/// Whether the system file may exist, but this user cannot read it.
pub fn is_system_file_hidden() -> bool {
    std::fs::File::open(SYSTEM_FILE)
        .is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied)
}

/// Where a starter file is written when the user names no file.
pub fn default_file() -> PathBuf {
    user_config_file().unwrap_or(SYSTEM_FILE.into())
}

/// The state folder for a new file at `path`. A file in an unusual place gets a folder beside it,
/// so that several nodes can live on one machine.
pub fn state_dir_for(path: &Path) -> PathBuf {
    if path == Path::new(SYSTEM_FILE) || Some(path) == user_config_file().as_deref() {
        default_state_dir()
    } else {
        path.with_extension("state")
    }
}

pub fn default_state_dir() -> PathBuf {
    env_path("STATE_DIRECTORY")
        .or_else(|| Some(xdg("XDG_STATE_HOME", ".local/state")?.join("farspan")))
        .unwrap_or("/var/lib/farspan".into())
}

fn user_config_file() -> Option<PathBuf> {
    xdg("XDG_CONFIG_HOME", ".config").map(|folder| folder.join("farspan/farspan.toml"))
}

/// The folder in the variable `name`, or its default by the XDG Base Directory Specification.
pub fn xdg(name: &str, under_home: &str) -> Option<PathBuf> {
    env_path(name)
        .filter(|path| path.is_absolute())
        .or_else(|| Some(env_path("HOME")?.join(under_home)))
}

fn env_path(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

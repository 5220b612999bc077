//! `farspan backup` and `restore`: the configuration, the files that it names, and the state folder
//! without its flow records. A restore only adds files, so it can never lose one.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use farspan_node::config::Config;
use farspan_node::membership::Membership;
use farspan_node::text::{join, plural};
use farspan_node::worker::merge_last_good;
use farspan_node::{files, state_dir};
use farspan_sandbox::as_owner_of;

use super::CommandContext;
use crate::archive;
use crate::archive::{BackupFile, BackupRole, MAX_SIZE};
use crate::output::{eprint, print};

/// The file that tells one node's state from another's.
const NODE_KEY: &str = "node.key";

pub fn save(context: &CommandContext, destination: &Path) -> Result<()> {
    let (file, config) = context.required_config()?;
    let file = std::path::absolute(file)?;
    let config = merge_last_good(&config, &Membership::of(&config)?.name)?;
    ensure_replaceable(destination)?;

    let mut saved = vec![read(BackupRole::Configuration, &file, &file)?];
    let folder = file.parent().unwrap_or(&file);
    for path in &config.references.files {
        if path.try_exists().with_context(|| format!("cannot read {}", path.display()))? {
            saved.push(read(BackupRole::Named, path, path.strip_prefix(folder).unwrap_or(path))?);
        } else {
            eprint(format_args!("Left out {}, which does not exist.", path.display()));
        }
    }
    saved.extend(read_state(&config.node.state_dir)?);

    let archive = archive::pack(&saved)?;
    ensure!(archive.len() as u64 <= MAX_SIZE, "the node's files come to more than 4 GiB");
    files::write_temp(destination, &archive, 0o600)
        .and_then(|temp| Ok(temp.persist(destination)?))
        .with_context(|| format!("cannot write {}", destination.display()))?;
    if !config.references.env_vars.is_empty() {
        eprint(format_args!("Left out the variables {}.", join(&config.references.env_vars)));
    }
    print(format_args!(
        "saved {} file{} in {}; it has the node's keys, so keep it secret",
        saved.len(),
        plural(saved.len() as u64),
        destination.display()
    ))
}

pub fn restore(context: &CommandContext, source: &Path) -> Result<()> {
    let saved = archive::unpack(&read(BackupRole::Named, source, source)?.content, source)?;
    let configuration = saved.iter().find(|file| file.role == BackupRole::Configuration);
    let configuration = configuration.context("the backup has no configuration file")?;
    let file = std::path::absolute(context.file.as_ref().unwrap_or(&configuration.path))?;
    let config = farspan_node::config::parse_bytes(configuration.content.clone(), &file)?;
    // An existing configuration file is kept, so it decides where the state belongs.
    let state_dir = match file.exists() {
        true => {
            farspan_node::config::state_dir_in(&file).unwrap_or(Config::default().node.state_dir)
        }
        false => config.node.state_dir.clone(),
    };
    ensure!(
        !state_dir::is_locked(&state_dir),
        "a node is running with the state folder {}; stop it first",
        state_dir.display()
    );

    let paths = saved.iter().map(|entry| restore_path(entry, &file, &config, &state_dir));
    let paths = paths.collect::<Result<Vec<_>>>()?;
    let key = saved
        .iter()
        .find(|file| file.role == BackupRole::State && file.path == Path::new(NODE_KEY));
    if let Ok(own) = fs::read(state_dir.join(NODE_KEY))
        && key.is_none_or(|key| key.content != own)
    {
        bail!(
            "{} holds the key of another node than the backup's; move that folder away first",
            state_dir.display()
        );
    }

    let _lock = farspan_state::lock(&state_dir)?;
    let mut restored = 0;
    let mut differing = Vec::new();
    for (saved, path) in saved.iter().zip(&paths) {
        let outcome = match saved.role {
            BackupRole::State => as_owner_of(&state_dir, || add(path, saved, 0o700)),
            _ => add(path, saved, 0o755),
        };
        match outcome.with_context(|| format!("cannot write {}", path.display()))? {
            RestoreOutcome::Added => restored += 1,
            RestoreOutcome::Same => {}
            RestoreOutcome::Differs => differing.push(path.display()),
        }
    }
    print(format_args!(
        "restored {restored} file{}, for {} and {}",
        plural(restored),
        file.display(),
        state_dir.display()
    ))?;
    ensure!(
        differing.is_empty(),
        "these differ from the backup, and were kept: {}; to get one back, move it away and restore again",
        join(differing)
    );
    Ok(())
}

enum RestoreOutcome {
    Added,
    Same,
    Differs,
}

/// Fails if `path` holds anything but an earlier backup.
fn ensure_replaceable(path: &Path) -> Result<()> {
    let mut start = Vec::new();
    match fs::File::open(path).and_then(|file| file.take(512).read_to_end(&mut start)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        outcome => outcome.with_context(|| format!("cannot use {}", path.display()))?,
    };
    ensure!(
        archive::is_backup(&start) || start.is_empty() && path.is_file(),
        "{} exists and is not a backup; choose another name",
        path.display()
    );
    Ok(())
}

fn read(role: BackupRole, path: &Path, name: &Path) -> Result<BackupFile> {
    let read = || {
        let file = fs::File::open(path)?;
        let mode = file.metadata()?.mode() & 0o777;
        let mut content = Vec::new();
        if file.take(MAX_SIZE + 1).read_to_end(&mut content)? as u64 > MAX_SIZE {
            return Err(io::Error::other("it is larger than 4 GiB"));
        }
        Ok(BackupFile { role, path: name.into(), mode, content })
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Reads the state folder. Root reads as the folder's owner, so that a link which a worker has put
/// there cannot lead to one of root's files.
fn read_state(state_dir: &Path) -> Result<Vec<BackupFile>> {
    if !state_dir.try_exists().with_context(|| format!("cannot read {}", state_dir.display()))? {
        return Ok(Vec::new());
    }
    let read_all = || {
        let mut files = Vec::new();
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(state_dir.join(&folder))? {
                let entry = entry?;
                let name = folder.join(entry.file_name());
                if !state_dir::is_backed_up(&name) {
                    continue;
                }
                // The operator may link an entry at the top elsewhere. Deeper links could be a worker's.
                let kind = match folder.as_os_str().is_empty() {
                    true => fs::metadata(entry.path())
                        .with_context(|| format!("cannot read {}", entry.path().display()))?
                        .file_type(),
                    false => entry.file_type()?,
                };
                if kind.is_symlink() {
                    bail!(
                        "{} is a link, which a backup does not follow; put the file itself there",
                        entry.path().display()
                    );
                } else if kind.is_dir() {
                    folders.push(name);
                } else if kind.is_file() {
                    files.push(read(BackupRole::State, &entry.path(), &name)?);
                }
            }
        }
        Ok(files)
    };
    // The lock keeps the keys and the roster consistent with each other.
    let _lock = farspan_state::lock(state_dir)?;
    as_owner_of(state_dir, || Ok(read_all()))?
}

/// Returns where `saved` belongs. A backup can write nothing that its own configuration does not name.
fn restore_path(
    saved: &BackupFile,
    file: &Path,
    config: &Config,
    state_dir: &Path,
) -> Result<PathBuf> {
    let (path, is_allowed) = match saved.role {
        BackupRole::Configuration => (file.into(), true),
        BackupRole::Named => {
            let path = file.parent().unwrap_or(file).join(&saved.path);
            let is_named = config.references.files.contains(&path)
                || config.references.tree_of(&path).is_some();
            (path, is_named)
        }
        BackupRole::State => {
            let is_inside =
                saved.path.components().all(|part| matches!(part, Component::Normal(_)));
            (state_dir.join(&saved.path), is_inside)
        }
    };
    ensure!(
        is_allowed,
        "the backup has {}, which its configuration does not name when it stands at {}; restore it with -c and its earlier path",
        path.display(),
        file.display()
    );
    Ok(path)
}

fn add(path: &Path, saved: &BackupFile, folder_mode: u32) -> io::Result<RestoreOutcome> {
    match fs::read(path) {
        Ok(content) if content == saved.content => return Ok(RestoreOutcome::Same),
        Ok(_) => return Ok(RestoreOutcome::Differs),
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    DirBuilder::new().recursive(true).mode(folder_mode).create(path.parent().unwrap_or(path))?;
    files::write_temp(path, &saved.content, saved.mode)?.persist_noclobber(path)?;
    Ok(RestoreOutcome::Added)
}

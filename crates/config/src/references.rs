//! The files, folders, sockets and variables that a document names. The sandbox, the limits on a fleet's
//! revisions and the detection of changed services all rely on this. Only keys are looked at, so a
//! supervisor can read a file that is written for a later worker.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use farspan_model::{RelayUrl, Target, WithPortRange};
use toml::de::DeTable;

use crate::reader::Value;

#[derive(Debug, Clone, Default)]
pub struct References {
    pub files: BTreeSet<PathBuf>,
    /// The folders that sites serve.
    pub dirs: BTreeSet<PathBuf>,
    /// `allow_files` in `[fleet]`.
    pub trees: BTreeSet<PathBuf>,
    pub env_vars: BTreeSet<String>,
}

pub enum Reference {
    File(PathBuf),
    Dir(PathBuf),
    Tree(PathBuf),
    Socket(PathBuf),
    EnvVar(String),
    /// A secret that is written out in the document.
    Secret,
}

impl References {
    pub fn in_document(document: &DeTable<'_>, folder: &Path) -> Self {
        let mut all = Self::default();
        for (_, reference) in Value::all_in(document).flat_map(|value| references(value, folder)) {
            match reference {
                Reference::File(path) => all.files.insert(path),
                Reference::Dir(path) => all.dirs.insert(path),
                Reference::Tree(path) => all.trees.insert(path),
                Reference::EnvVar(name) => all.env_vars.insert(name),
                Reference::Socket(_) | Reference::Secret => false,
            };
        }
        all
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().chain(&self.dirs).chain(&self.trees)
    }

    /// The widest of `trees` that contains `path`, and the rest of the path below it.
    pub fn tree_of<'a>(&self, path: &'a Path) -> Option<(&Path, &'a Path)> {
        let tree = self.trees.iter().find(|&tree| is_within(path, [tree]))?;
        Some((tree, path.strip_prefix(tree).ok()?))
    }

    pub fn has_dir(&self, path: &Path) -> bool {
        self.dirs.contains(path) || is_within(path, &self.trees)
    }

    pub fn extend(&mut self, other: Self) {
        self.files.extend(other.files);
        self.dirs.extend(other.dirs);
        self.trees.extend(other.trees);
        self.env_vars.extend(other.env_vars);
    }
}

/// Whether `path` is `folder` or beneath it, or passes through it, as it is written or by links.
pub fn resolves_within(path: &Path, folder: &Path) -> bool {
    let is_inside = |real: PathBuf| {
        path.ancestors().any(|step| step.canonicalize().is_ok_and(|step| step.starts_with(&real)))
    };
    path.starts_with(folder) || folder.canonicalize().is_ok_and(is_inside)
}

/// Whether `path`, as it is written, is beneath one of `trees`. Links are not followed.
pub fn is_within<'a>(path: &Path, trees: impl IntoIterator<Item = &'a PathBuf>) -> bool {
    let mut remainders = trees.into_iter().filter_map(|tree| path.strip_prefix(tree).ok());
    remainders.any(|rest| rest.components().all(|part| part != Component::ParentDir))
}

/// Everything that is named in `value`, however deep. The parser of TOML limits the depth.
pub fn references<'a>(value: Value<'a>, folder: &Path) -> Vec<(Value<'a>, Reference)> {
    let Ok(text) = value.text() else {
        // The keys of a table of headers are the names of HTTP fields, whatever they look like.
        let is_headers =
            |inner: &Value<'_>| value.key() == "modules" && inner.key().ends_with("_headers");
        return value
            .children()
            .filter(|inner| !is_headers(inner))
            .flat_map(|inner| references(inner, folder))
            .collect();
    };
    reference(value.key(), text.trim(), folder)
        .map(|reference| (value, reference))
        .into_iter()
        .collect()
}

pub fn reference(key: &str, text: &str, folder: &Path) -> Option<Reference> {
    Some(match key {
        "ca" | "cert" | "deny_files" | "error_page" | "file" | "key" => {
            Reference::File(folder.join(text))
        }
        "files" => Reference::Dir(folder.join(text)),
        "allow_files" => Reference::Tree(folder.join(text)),
        "env" => Reference::EnvVar(text.into()),
        "secret" | "target_secret" => Reference::Secret,
        "url" => text.parse::<RelayUrl>().ok()?.password.map(|_| Reference::Secret)?,
        "to" | "target" => match text.parse::<WithPortRange<Target>>().ok()?.first {
            Target::Unix(path) => Reference::Socket(folder.join(path)),
            _ => return None,
        },
        _ => return None,
    })
}

//! What a document names on the machine. The sandbox and the limits on a fleet's revisions both
//! rest on it. It goes by keys alone, so a supervisor can read a file that is for a later worker.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use farspan_model::{RelayUrl, Target, WithPortRange};
use toml::de::DeTable;

use crate::reader::Value;

#[derive(Debug, Clone, Default)]
pub struct References {
    pub files: BTreeSet<PathBuf>,
    /// Those that sites serve.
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
    /// One that is written out.
    Secret,
}

impl References {
    pub fn in_document(document: &DeTable<'_>, folder: &Path) -> Self {
        let mut named = Self::default();
        for (_, mention) in Value::all_in(document).flat_map(|value| references(value, folder)) {
            match mention {
                Reference::File(path) => named.files.insert(path),
                Reference::Dir(path) => named.dirs.insert(path),
                Reference::Tree(path) => named.trees.insert(path),
                Reference::EnvVar(name) => named.env_vars.insert(name),
                Reference::Socket(_) | Reference::Secret => false,
            };
        }
        named
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().chain(&self.dirs).chain(&self.trees)
    }

    /// The widest of `trees` that has `path`, and the rest of the way.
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

/// Whether `path` is `folder` or beneath it, or passes through it, by the letter or by links.
pub fn resolves_within(path: &Path, folder: &Path) -> bool {
    let is_inside = |real: PathBuf| {
        path.ancestors().any(|step| step.canonicalize().is_ok_and(|step| step.starts_with(&real)))
    };
    path.starts_with(folder) || folder.canonicalize().is_ok_and(is_inside)
}

/// By the letter.
pub fn is_within<'a>(path: &Path, trees: impl IntoIterator<Item = &'a PathBuf>) -> bool {
    let mut rests = trees.into_iter().filter_map(|tree| path.strip_prefix(tree).ok());
    rests.any(|rest| rest.components().all(|part| part != Component::ParentDir))
}

/// All that is named in `value`, however deep. The parser of TOML limits the depth.
pub fn references<'a>(value: Value<'a>, folder: &Path) -> Vec<(Value<'a>, Reference)> {
    let Ok(text) = value.text() else {
        // The keys there are the names of HTTP fields.
        let is_users =
            |inner: &Value<'_>| value.key() == "modules" && inner.key().ends_with("_headers");
        return value
            .children()
            .filter(|inner| !is_users(inner))
            .flat_map(|inner| references(inner, folder))
            .collect();
    };
    reference(value.key(), text.trim(), folder)
        .map(|mention| (value, mention))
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

//! What a document names on the machine. The sandbox and the limits on a fleet's revisions both
//! rest on it. It goes by keys alone, so a supervisor can read a file that is for a later worker.

use std::collections::BTreeSet;
use std::path::{Component, Path, PathBuf};

use farspan_model::{Ranged, RelayUrl, Target};
use toml::de::DeTable;

use crate::reader::Value;

#[derive(Debug, Clone, Default)]
pub struct Named {
    pub files: BTreeSet<PathBuf>,
    /// Those that sites serve.
    pub folders: BTreeSet<PathBuf>,
    /// `allow_files` in `[fleet]`.
    pub trees: BTreeSet<PathBuf>,
    pub variables: BTreeSet<String>,
}

pub(crate) enum Mention {
    File(PathBuf),
    Folder(PathBuf),
    Tree(PathBuf),
    Socket(PathBuf),
    Variable(String),
    /// One that is written out.
    Secret,
}

impl Named {
    pub(crate) fn in_document(document: &DeTable<'_>, folder: &Path) -> Self {
        let mut named = Self::default();
        for (_, mention) in Value::all_in(document).flat_map(|value| mentions(value, folder)) {
            match mention {
                Mention::File(path) => named.files.insert(path),
                Mention::Folder(path) => named.folders.insert(path),
                Mention::Tree(path) => named.trees.insert(path),
                Mention::Variable(name) => named.variables.insert(name),
                Mention::Socket(_) | Mention::Secret => false,
            };
        }
        named
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.files.iter().chain(&self.folders).chain(&self.trees)
    }

    /// The widest of `trees` that has `path`, and the rest of the way.
    pub fn tree_of<'a>(&self, path: &'a Path) -> Option<(&Path, &'a Path)> {
        let tree = self.trees.iter().find(|&tree| is_within(path, [tree]))?;
        Some((tree, path.strip_prefix(tree).ok()?))
    }

    pub fn has_folder(&self, path: &Path) -> bool {
        self.folders.contains(path) || is_within(path, &self.trees)
    }

    pub fn extend(&mut self, other: Self) {
        self.files.extend(other.files);
        self.folders.extend(other.folders);
        self.trees.extend(other.trees);
        self.variables.extend(other.variables);
    }
}

/// Whether `path` is `folder` or beneath it, or passes through it, by the letter or by links.
pub fn lies_in(path: &Path, folder: &Path) -> bool {
    let is_inside = |real: PathBuf| {
        path.ancestors().any(|step| step.canonicalize().is_ok_and(|step| step.starts_with(&real)))
    };
    path.starts_with(folder) || folder.canonicalize().is_ok_and(is_inside)
}

/// By the letter.
pub(crate) fn is_within<'a>(path: &Path, trees: impl IntoIterator<Item = &'a PathBuf>) -> bool {
    let mut rests = trees.into_iter().filter_map(|tree| path.strip_prefix(tree).ok());
    rests.any(|rest| rest.components().all(|part| part != Component::ParentDir))
}

/// All that is named in `value`, however deep. The parser of TOML limits the depth.
pub(crate) fn mentions<'a>(value: Value<'a>, folder: &Path) -> Vec<(Value<'a>, Mention)> {
    let Ok(text) = value.text() else {
        // The keys there are the names of HTTP fields.
        let is_users =
            |inner: &Value<'_>| value.key() == "modules" && inner.key().ends_with("_headers");
        return value
            .children()
            .filter(|inner| !is_users(inner))
            .flat_map(|inner| mentions(inner, folder))
            .collect();
    };
    mention(value.key(), text.trim(), folder).map(|mention| (value, mention)).into_iter().collect()
}

pub(crate) fn mention(key: &str, text: &str, folder: &Path) -> Option<Mention> {
    Some(match key {
        "ca" | "cert" | "deny_files" | "error_page" | "file" | "key" => {
            Mention::File(folder.join(text))
        }
        "files" => Mention::Folder(folder.join(text)),
        "allow_files" => Mention::Tree(folder.join(text)),
        "env" => Mention::Variable(text.into()),
        "secret" | "target_secret" => Mention::Secret,
        "url" => text.parse::<RelayUrl>().ok()?.password.map(|_| Mention::Secret)?,
        "to" | "target" => match text.parse::<Ranged<Target>>().ok()?.first {
            Target::Unix(path) => Mention::Socket(folder.join(path)),
            _ => return None,
        },
        _ => return None,
    })
}

//! Tells whether a service has changed, without knowing its kind.
//!
//! A service is made of its table, the tables of its relays, and the files that those name. The sandbox
//! finds the files in the same way, so a kind cannot read one that is missed here.

use std::collections::BTreeSet;
use std::fmt;
use std::hash::{BuildHasher, Hash, RandomState};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use farspan_config::reader::Value;
use farspan_config::references::{Reference, references};

/// No secret, certificate or error page may be larger.
const MAX_FILE: u64 = 4 << 20;

/// A hash under a key that only this process has, so it tells nothing of the secrets that it covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Fingerprint(u64);

/// What a service's settings were read from.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Definition {
    settings: Fingerprint,
    files: BTreeSet<PathBuf>,
}

impl Fingerprint {
    fn of(value: impl Hash) -> Self {
        static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        Self(KEY.hash_one(value))
    }

    /// A pipe or a device has no fingerprint, since reading it would take its contents away.
    fn of_file(path: &Path) -> Option<Self> {
        farspan_sandbox::metadata(path).ok().filter(|metadata| metadata.is_file())?;
        let mut contents = Vec::new();
        farspan_sandbox::open(path).ok()?.take(MAX_FILE + 1).read_to_end(&mut contents).ok()?;
        (contents.len() as u64 <= MAX_FILE).then(|| Self::of(contents))
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Fingerprint(..)")
    }
}

impl Definition {
    /// For settings that name no file, and follow from `source` alone.
    pub fn new(source: impl Hash) -> Self {
        Self { settings: Fingerprint::of(source), files: BTreeSet::new() }
    }

    /// For settings that were read from `tables`, whose relative paths start at `folder`.
    pub fn from_tables(tables: &[Value<'_>], folder: &Path) -> Self {
        let named = tables.iter().flat_map(|&table| references(table, folder));
        let files = named.filter_map(|(_, reference)| match reference {
            Reference::File(path) => Some(path),
            _ => None,
        });
        Self { settings: Fingerprint::of((tables, folder)), files: files.collect() }
    }

    /// Reads the files. Without a fingerprint for each, the service counts as changed.
    pub(crate) fn fingerprint_files(&self) -> Option<Vec<Fingerprint>> {
        self.files.iter().map(|path| Fingerprint::of_file(path)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use farspan_config::reader::document;

    use super::*;

    fn definition(text: &str, folder: &Path) -> Definition {
        let document = document(text).unwrap();
        Definition::from_tables(&Vec::from_iter(Value::all_in(document.get_ref())), folder)
    }

    #[test]
    fn layout_comments_and_the_order_of_keys_are_no_change() {
        let [plain, restyled] = [
            "[[site]]\nname = 'a'\nroutes = [{ to = 'b:1', strip = true }]",
            "# Shop\n[[site]]\nname=\"a\"\n\n[[site.routes]]\nstrip = true # why\nto = 'b:1'",
        ]
        .map(|text| definition(text, Path::new("/")));
        assert_eq!(plain, restyled);
    }

    #[test]
    fn any_other_value_order_nesting_or_folder_is_a_change() {
        let texts = [
            "a = { to = ['b', 'c'] }",
            "a = { to = ['c', 'b'] }",
            "a = { to = ['bc'] }",
            "a = { ot = ['b', 'c'] }",
            "a = { b = {}, c = 1 }",
            "a = { b = { c = 1 } }",
            "a = { b = { c = 10 } }",
            "a = { b = { c = 0x10 } }",
            "a = { b = { c = '1' } }",
            "a = { b = { c = true } }",
            "a = { b = { c = false } }",
        ];
        let mut all = Vec::from(texts.map(|text| definition(text, Path::new("/"))));
        all.push(definition(texts[0], Path::new("/etc")));
        for (index, one) in all.iter().enumerate() {
            assert!(!all[..index].contains(one), "number {index} equals an earlier one");
        }
    }

    #[test]
    fn the_contents_of_each_named_file_count() {
        let folder = tempfile::tempdir().unwrap();
        let names = ["secret", "cert", "key", "ca", "page"];
        let write = |name, contents| fs::write(folder.path().join(name), contents).unwrap();
        names.into_iter().for_each(|name| write(name, "old"));
        let text = "[site]\ntls = { cert = 'cert', key = 'key' }\nroutes = { target_tls.ca = 'ca' }\n\
                    modules = [{ error_page = 'page' }, { auth.users.secret.file = 'secret' }]";
        let definition = definition(text, folder.path());
        let before = definition.fingerprint_files().unwrap();
        for name in names {
            write(name, "new");
            assert_ne!(definition.fingerprint_files().unwrap(), before, "{name}");
            write(name, "old");
            assert_eq!(definition.fingerprint_files().unwrap(), before, "{name}");
        }
    }

    #[test]
    fn a_missing_file_or_a_device_has_no_fingerprint() {
        for text in ["ca = '/no/such/file'", "secret.file = '/dev/null'"] {
            assert_eq!(definition(text, Path::new("/")).fingerprint_files(), None, "{text}");
        }
    }
}

//! Opens files for a sandboxed worker. The worker is not trusted, so it gets only the files that
//! the configuration names.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use farspan_config::{References, resolves_within};
use farspan_sandbox::{OpenRequest, RESOLVER_FILES, SystemUser};
use farspan_sys::Errno;
use farspan_sys::file::{IoMode, O_NOCTTY, O_NONBLOCK, RootDir, descriptor_path};

#[derive(Clone)]
pub(super) struct FileBroker {
    config_file: PathBuf,
    state_dir: PathBuf,
    user: Option<SystemUser>,
    /// The paths in every version of the configuration that this worker may be running. The set
    /// only grows, because a reload can be refused.
    references: References,
}

impl FileBroker {
    pub fn new(file: &Path, state_dir: &Path, user: Option<SystemUser>) -> Self {
        Self {
            config_file: file.into(),
            state_dir: state_dir.into(),
            user,
            references: References::default(),
        }
    }

    pub fn load_references(&mut self) {
        self.references.extend(crate::config::references_in(&self.config_file));
    }

    pub fn open(&mut self, request: &OpenRequest) -> io::Result<File> {
        if !self.allows(request) {
            self.load_references();
            self.allows(request).then_some(()).ok_or(Errno::ACCESS)?;
        }
        match request {
            OpenRequest::File(path) => {
                if *path == self.config_file {
                    self.load_references();
                }
                let file = self.ensure_outside_state(self.open_file(path.as_ref())?)?;
                if file.metadata()?.is_file() { Ok(file) } else { Err(Errno::ACCESS.into()) }
            }
            // Clients must not get a file that the node's user cannot read.
            OpenRequest::Beneath { root, path } => {
                let file = self.as_user(|| {
                    RootDir::open(root.as_ref(), IoMode::Blocking)?.open_file(path.as_ref())
                })?;
                self.ensure_outside_state(file)
            }
            OpenRequest::Tun => farspan_sys::tun::open_unattached(),
        }
    }

    /// Other users may write in a tree of `allow_files`, so a link that leaves such a tree is
    /// followed without privileges.
    fn open_file(&self, path: &Path) -> io::Result<File> {
        let open = || File::options().read(true).custom_flags(O_NONBLOCK | O_NOCTTY).open(path);
        match self
            .references
            .tree_of(path)
            .filter(|(tree, _)| *tree != path && !self.is_referenced(path))
        {
            Some((tree, rest)) => RootDir::open(tree, IoMode::Blocking)?
                .open_file(rest)
                .or_else(|_| self.as_user(open)),
            None => open(),
        }
    }

    /// A folder that the worker may read can contain the state folder, and so the CA's key.
    fn ensure_outside_state(&self, file: File) -> io::Result<File> {
        let real = std::fs::read_link(descriptor_path(&file))?;
        let is_inside = self.state_dir.canonicalize().is_ok_and(|state| real.starts_with(state));
        if is_inside { Err(Errno::ACCESS.into()) } else { Ok(file) }
    }

    fn as_user(&self, open: impl Fn() -> io::Result<File>) -> io::Result<File> {
        self.user.as_ref().map_or_else(&open, |user| user.impersonate(&open)?)
    }

    fn is_referenced(&self, path: &Path) -> bool {
        path == self.config_file
            || self.references.files.contains(path)
            || RESOLVER_FILES.iter().any(|resolver_file| path == *resolver_file)
    }

    fn allows(&self, request: &OpenRequest) -> bool {
        // The worker could put a link in the state folder, and can open its own files there.
        let is_outside = |path: &Path| !resolves_within(path, &self.state_dir);
        match request {
            OpenRequest::File(path) => {
                is_outside(path.as_ref())
                    && (self.is_referenced(path.as_ref())
                        || self.references.tree_of(path.as_ref()).is_some())
            }
            OpenRequest::Beneath { root, .. } => {
                is_outside(root.as_ref()) && self.references.has_dir(root.as_ref())
            }
            // An unattached TUN device is useless without CAP_NET_ADMIN.
            OpenRequest::Tun => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_paths_that_the_configuration_names_are_opened() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        for name in ["key.pem", "later.pem", "other", "www/page", "state/key", "certs/a"] {
            fs::create_dir_all(at(name).parent().unwrap()).unwrap();
            fs::write(at(name), "").unwrap();
        }
        std::os::unix::fs::symlink("../state", at("certs/link")).unwrap();
        let text = "of_a_later_version = 1\nfleet.allow_files = 'certs'\n\
            [[site]]\ntls = { key = 'key.pem', cert = 'state/key' }\nroutes = [{ path = '/', files = 'www' }]\n";
        fs::write(at("farspan.toml"), text).unwrap();
        let mut broker = FileBroker::new(&at("farspan.toml"), &at("state"), None);
        let file = |name| OpenRequest::File(at(name).into());
        let beneath =
            |root, path: &str| OpenRequest::Beneath { root: at(root).into(), path: path.into() };
        for request in [
            file("farspan.toml"),
            file("key.pem"),
            file("certs/a"),
            beneath("www", "page"),
            beneath("certs", "a"),
        ] {
            assert!(broker.open(&request).is_ok(), "{request:?}");
        }
        for request in [
            file("later.pem"),
            file("other"),
            file("www/page"),
            file("certs"),
            file("certs/../other"),
            file("state/key"),
            file("certs/link/key"),
            beneath("www", "../other"),
            beneath("", "other"),
            beneath("/", "etc/passwd"),
            beneath("certs/..", "other"),
        ] {
            assert!(broker.open(&request).is_err(), "{request:?}");
        }
        fs::write(at("farspan.toml"), text.replace("key.pem", "later.pem")).unwrap();
        assert!(broker.open(&file("later.pem")).is_ok() && broker.open(&file("key.pem")).is_ok());
    }
}

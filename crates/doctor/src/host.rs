//! What the kernel shows in its files. Whatever cannot be read is absent.

use std::fs;
use std::path::PathBuf;

pub(crate) struct HostFiles {
    root: PathBuf,
    /// The major and minor number.
    pub kernel: (u32, u32),
}

impl HostFiles {
    pub fn local() -> Self {
        Self { root: "/".into(), kernel: farspan_sys::host::kernel_version() }
    }

    /// One that has only these files. A name with no slash is that of a sysctl.
    #[cfg(test)]
    pub fn with(kernel: (u32, u32), files: &[(&str, &str)]) -> (Self, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = folder.path().join(if name.contains('/') {
                name.to_string()
            } else {
                sysctl_path(name)
            });
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        (Self { root: folder.path().into(), kernel }, folder)
    }

    /// `path` has no leading slash.
    pub fn read(&self, path: &str) -> Option<String> {
        Some(String::from_utf8_lossy(&fs::read(self.path(path)).ok()?).trim().into())
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path)
    }

    pub fn list(&self, folder: &str) -> impl Iterator<Item = String> + use<> {
        fs::read_dir(self.path(folder))
            .into_iter()
            .flatten()
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
    }

    pub fn processes(&self) -> impl Iterator<Item = u32> {
        self.list("proc").filter_map(|name| name.parse().ok())
    }

    /// As users know it: `name (pid)`.
    pub fn process_name(&self, pid: u32) -> String {
        format!(
            "{} ({pid})",
            farspan_model::printable(&self.read(&format!("proc/{pid}/comm")).unwrap_or_default())
        )
    }

    pub fn sysctl(&self, name: &str) -> Option<String> {
        self.read(&sysctl_path(name))
    }

    pub fn sysctl_int(&self, name: &str) -> Option<i64> {
        self.sysctl_ints(name).map(|[number]| number)
    }

    pub fn sysctl_ints<const N: usize>(&self, name: &str) -> Option<[i64; N]> {
        let all: Option<Vec<_>> =
            self.sysctl(name)?.split_whitespace().map(|word| word.parse().ok()).collect();
        all?.try_into().ok()
    }
}

fn sysctl_path(name: &str) -> String {
    format!("proc/sys/{}", name.replace('.', "/"))
}

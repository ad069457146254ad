//! Reads what Linux says about devices in sysfs and procfs.

use std::fs;
use std::path::{Path, PathBuf};

/// The text of the file `name` in `folder`, without the space around it.
pub(crate) fn attribute(folder: &Path, name: &str) -> Option<String> {
    let bytes = fs::read(folder.join(name)).ok()?;
    Some(String::from_utf8_lossy(&bytes).trim().to_owned())
}

/// What `folder` holds, in order; nothing if it cannot be read.
pub(crate) fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// The last part of `path`.
pub(crate) fn name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

/// The name of what the link `link` in `folder` points to.
pub(crate) fn link_name(folder: &Path, link: &str) -> Option<String> {
    fs::read_link(folder.join(link))
        .ok()
        .map(|target| name(&target))
}

/// A folder that stands in for the root of a machine.
#[cfg(test)]
pub(crate) struct Fake(tempfile::TempDir);

#[cfg(test)]
impl Fake {
    pub(crate) fn new(files: &[(&str, &str)]) -> Self {
        let fake = Self(tempfile::tempdir().unwrap());
        files.iter().for_each(|(path, text)| fake.write(path, text));
        fake
    }

    pub(crate) fn root(&self) -> &Path {
        self.0.path()
    }

    pub(crate) fn path(&self, path: &str) -> PathBuf {
        self.root().join(path)
    }

    /// Makes or replaces a file, or a link if `text` is `-> TARGET`.
    pub(crate) fn write(&self, path: &str, text: &str) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        match text.strip_prefix("-> ") {
            Some(target) => std::os::unix::fs::symlink(target, path),
            None => fs::write(path, format!("{text}\n")),
        }
        .unwrap();
    }
}

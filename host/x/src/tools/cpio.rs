//! Writes the `newc` archives that Linux unpacks as its first file system.

use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const FOLDER: u32 = 0o040_755;
const REGULAR: u32 = 0o100_000;
const HEADER_BYTES: usize = 110;

pub(crate) struct Archive<W>(W);

impl<W: Write> Archive<W> {
    pub(crate) fn new(output: W) -> Self {
        Self(output)
    }

    /// Adds a file, and the folders above it that `name` mentions.
    pub(crate) fn file(&mut self, name: &Path, permissions: u32, data: &[u8]) -> io::Result<()> {
        let folders: Vec<_> = name.ancestors().skip(1).collect();
        for folder in folders.iter().rev().skip(1) {
            self.entry(folder, FOLDER, &[])?;
        }
        self.entry(name, REGULAR | permissions & 0o777, data)
    }

    /// Adds everything in `root`'s folder `under`, except what `keep` refuses.
    pub(crate) fn tree(
        &mut self,
        root: &Path,
        under: &Path,
        keep: &dyn Fn(&Path) -> bool,
    ) -> io::Result<()> {
        for entry in fs::read_dir(root.join(under))? {
            let entry = entry?;
            let (name, about) = (under.join(entry.file_name()), entry.metadata()?);
            if !keep(&name) {
                continue;
            }
            if about.is_dir() {
                self.entry(&name, about.mode(), &[])?;
                self.tree(root, &name, keep)?;
            } else if about.is_symlink() {
                let target = fs::read_link(entry.path())?;
                self.entry(&name, about.mode(), target.as_os_str().as_bytes())?;
            } else {
                self.entry(&name, about.mode(), &fs::read(entry.path())?)?;
            }
        }
        Ok(())
    }

    pub(crate) fn finish(mut self) -> io::Result<()> {
        self.entry(Path::new("TRAILER!!!"), 0, &[])?;
        self.0.flush()
    }

    fn entry(&mut self, name: &Path, mode: u32, data: &[u8]) -> io::Result<()> {
        let name = [name.as_os_str().as_bytes(), &[0]].concat();
        let size = u32::try_from(data.len()).map_err(|_| io::ErrorKind::FileTooLarge)?;
        // Inode, mode, owner, group, links, time, size, four device numbers, name size, checksum.
        let fields = [0, mode, 0, 0, 1, 0, size, 0, 0, 0, 0, name.len() as u32, 0];
        self.0.write_all(b"070701")?;
        for field in fields {
            write!(self.0, "{field:08x}")?;
        }
        for (bytes, before) in [(&name[..], HEADER_BYTES), (data, 0)] {
            let end = before + bytes.len();
            self.0.write_all(bytes)?;
            self.0.write_all(&[0; 3][..end.next_multiple_of(4) - end])?;
        }
        Ok(())
    }
}

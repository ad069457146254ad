//! A Linux guest assembled from Debian's packages, all unmodified: a kernel and an initramfs.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use ironband_model::Family;

use super::cache;
use super::debian::{self, Depends, LIBRARIES};
use super::initramfs::{self, Archive, Size};
use super::kernel::{Choice, Kernel};
use super::packages::{BUSYBOX, Base};
use crate::process;

const INIT: &str = include_str!("init.sh");
const SETTLE: &str = include_str!("settle.sh");
/// Loaded at boot, in this order, after the card's driver.
const MODULES: [&str; 4] = ["ib_umad", "ib_uverbs", "rdma_ucm", "ib_ipoib"];
/// What is mounted on these hides whatever they hold.
const MOUNT_POINTS: [&str; 3] = ["dev", "proc", "sys"];
const FOLDERS: [&str; 5] = ["root", "run", "var/cache/opensm", "var/lib/misc", "var/log"];
/// What the packages' installers would have written.
const FILES: [(&str, &str); 3] = [
    (
        "etc/passwd",
        "root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    ),
    ("etc/group", "root:x:0:\ndip:x:30:\nnogroup:x:65534:\n"),
    ("etc/hosts", "127.0.0.1 localhost\n::1 localhost\n"),
];

/// What a guest has beyond the standard packages.
pub(crate) struct Recipe<'a> {
    pub kernel: &'a Choice,
    pub driver: &'a str,
    /// Without one, the kernel may lack the driver.
    pub has_card: bool,
    pub packages: &'a [String],
    /// Ready for `modprobe`.
    pub modules: &'a [String],
    /// The host's files and folders, each after its path from the guest's root.
    pub files: &'a [(PathBuf, PathBuf)],
}

/// The module that drives a family's cards, with those that it depends on.
pub(crate) fn driver(family: Family) -> &'static str {
    match family {
        Family::Mlx4 => "mlx4_ib",
        Family::Mlx5 => "mlx5_ib",
        Family::Mthca => "ib_mthca",
    }
}

/// Writes the guest's initramfs to `output`. Returns its size, after the kernel that goes with it.
pub(crate) fn assemble(recipe: &Recipe<'_>, output: &Path) -> Result<(PathBuf, Size)> {
    let (kernel, base) = (Kernel::find(recipe.kernel)?, Base::find()?);
    let optional = [&MODULES[..], &[recipe.driver]].concat();
    let driver = recipe.has_card.then_some(recipe.driver);
    let modules = kernel.modules(&base, driver, recipe.modules, &optional)?;
    let mut layers = base.layers_with(recipe.packages)?;
    layers.extend(modules);
    let mut archive = Archive::create(output, &layers)?;
    furnish(&mut archive, recipe.driver)?;
    for (inside, source) in recipe.files {
        add(&mut archive, &base, inside, source)?;
    }
    Ok((kernel.image, archive.finish()?))
}

/// Adds the folders, files and links that make the packages a system.
fn furnish(archive: &mut Archive, driver: &str) -> Result<()> {
    for folder in MOUNT_POINTS.iter().chain(&FOLDERS) {
        archive.folder(folder, 0o755)?;
    }
    archive.folder("tmp", 0o1777)?;
    archive.link("var/run", "../run")?;
    for (name, text) in FILES {
        archive.file(name, 0o644, text)?;
    }
    // Not on the kernel's command line, which a lab's `qemu` flags may replace.
    archive.file("etc/card-driver", 0o644, &format!("{driver}\n"))?;
    let loaded = format!("{driver}\n{}\n", MODULES.join("\n"));
    archive.file("etc/modules", 0o644, &loaded)?;
    archive.file("usr/bin/settle", 0o755, SETTLE)?;
    archive.file("init", 0o755, INIT)
}

/// Adds a file, or a folder with all that it holds.
fn add(archive: &mut Archive, base: &Base, inside: &Path, source: &Path) -> Result<()> {
    let about =
        fs::metadata(source).with_context(|| format!("cannot read {}", source.display()))?;
    let mut entries = Vec::new();
    if inside != "" {
        entries.push((inside.to_owned(), source.to_owned(), about.clone()));
    }
    if about.is_dir() {
        let held = initramfs::walk(source, |_| true)?.into_iter();
        entries.extend(held.map(|(name, about)| (inside.join(&name), source.join(name), about)));
    }
    let mut files = entries.iter().filter(|(.., about)| !about.is_dir());
    let lost = files.find_map(|(name, source, about)| Some((obstacle(base, name, about)?, source)));
    if let Some((cause, source)) = lost {
        let source = source.display();
        eprintln!("warning: {cause}; give {source} another path in `files`");
    }
    let mut entries = entries.iter();
    entries.try_for_each(|(name, source, about)| archive.copy(name, source, about))
}

/// Why the guest will not find a file or a link at `name`, if it will not.
fn obstacle(base: &Base, name: &Path, about: &Metadata) -> Option<String> {
    let there = base.root().path(initramfs::resolved(name, about.is_file()));
    let shown = name.display();
    if there.symlink_metadata().is_ok_and(|there| there.is_dir()) {
        return Some(format!("/{shown} is a folder in the guest"));
    }
    let is_hidden = MOUNT_POINTS.iter().any(|point| name.starts_with(point));
    is_hidden.then(|| format!("a mounted file system hides /{shown}"))
}

/// The least that runs `script` with `ib0` present: BusyBox, the card's driver and IPoIB.
pub(crate) fn bare_initramfs(family: Family, script: &str) -> Result<PathBuf> {
    let names = [driver(family), "ib_ipoib"];
    let init = format!(
        "#!/{BUSYBOX} sh
        busybox() {{ /{BUSYBOX} \"$@\"; }}
        busybox mkdir -p /proc /sys; busybox mount -t proc proc /proc
        mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
        exec > /dev/ttyS1 2>&1
        modprobe -a {}
        echo '[lab ready]'
        {script}
        exec sleep 1000d",
        names.join(" ")
    );
    let (kernel, base) = (Kernel::find(&Choice::default())?, Base::find()?);
    let folder = cache::entry("linux-bare", (&init, kernel.image.file_name()), |folder| {
        let modules = kernel.modules(&base, None, &names.map(str::to_owned), &[])?;
        let mut archive = Archive::create(&folder.join("initramfs"), modules.as_slice())?;
        let busybox = base.root().path(BUSYBOX);
        archive.copy(Path::new(BUSYBOX), &busybox, &fs::metadata(&busybox)?)?;
        archive.link("lib", "usr/lib")?;
        archive.file("init", 0o755, &init)?;
        archive.finish().map(drop)
    })?;
    Ok(folder.join("initramfs"))
}

/// Compiles one C file for the guest, against its libibverbs, librdmacm and libibumad, and against
/// UCX if it includes that.
pub(crate) fn compile(source: &Path, program: &Path) -> Result<()> {
    let packages = [
        "libc6-dev",
        "libibverbs-dev",
        "librdmacm-dev",
        "libibumad-dev",
    ];
    let sysroot = debian::unpack("linux-headers", &packages, Depends::With)?;
    let libraries = sysroot.path(LIBRARIES);
    let mut cc = Command::new("cc");
    cc.args(["-O2", "-Wall", "-Wextra", "--sysroot"])
        .arg(&sysroot.0);
    cc.arg("-isystem")
        .arg(sysroot.path("usr/include/x86_64-linux-gnu"));
    cc.arg("-B").arg(&libraries).arg("-L").arg(&libraries);
    cc.args(["-Xlinker", "-rpath-link", "-Xlinker"])
        .arg(&libraries);
    cc.arg(source).arg("-o").arg(program);
    if fs::read_to_string(source).is_ok_and(|text| text.contains("#include <uct/")) {
        // Its own dependencies are large, and only the guest needs them.
        let ucx = debian::unpack("ucx-headers", &["libucx-dev", "libucx0"], Depends::Without)?;
        cc.arg("-isystem").arg(ucx.path("usr/include"));
        cc.arg("-L").arg(ucx.path(LIBRARIES));
        cc.args(["-Wl,--allow-shlib-undefined", "-luct", "-lucs"]);
    }
    process::output(cc.args(["-libverbs", "-lrdmacm", "-libumad", "-lpthread"])).map(drop)
}

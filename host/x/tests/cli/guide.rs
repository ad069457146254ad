//! The guide's crate builds outside this repository, from a git URL, and boots.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{Folder, guests, run};

const GUIDE: &str = include_str!("../../../../docs/guide.md");
const URL: &str = "https://example.org/ironband.git";
const LAB: &str = r#"
version = 1
[nodes.fw]
kind = "firmware"
kernel = "ELF"
config = ["ip=192.0.2.1/24"]
[[steps]]
on = "fw"
wait_for = "greeter: hello over RC"
[[steps]]
on = "fw"
wait_for = "app: done"
[[steps]]
on = "fw"
run = "pools"
expect = 'client endpoints\D+0\D+100$'
"#;

/// The guide's first block of code in `language`.
fn block(language: &str) -> &'static str {
    let (_, rest) = GUIDE.split_once(&format!("```{language}\n")).unwrap();
    rest.split_once("```").unwrap().0
}

/// Commits the working tree to a new repository. The same files give the same commit, so cargo's
/// cache keeps one checkout of them however often this runs.
fn publish(repository: &Path) {
    let _ = fs::remove_dir_all(repository);
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    for words in [
        "init -q",
        "add Cargo.toml hca cm ipoib kernel",
        "commit -qm Snapshot",
    ] {
        let mut git = Command::new("git");
        git.current_dir(&root)
            .envs([("GIT_DIR", repository), ("GIT_WORK_TREE", &root)])
            .env("GIT_CONFIG_GLOBAL", "/dev/null");
        for role in ["AUTHOR", "COMMITTER"] {
            git.env(format!("GIT_{role}_NAME"), "Ironband")
                .env(format!("GIT_{role}_EMAIL"), "test@example.org")
                .env(format!("GIT_{role}_DATE"), "2020-01-01T00:00:00Z");
        }
        run(git.args(words.split(' ')), "").exits(0);
    }
}

#[test]
fn the_first_crate_builds_from_git_and_boots_with_its_own_limits() {
    let _turn = guests();
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join("guide");
    fs::create_dir_all(&kept).unwrap();
    let repository = kept.join("ironband.git");
    publish(&repository);

    let manifest = block("toml").replace(URL, &format!("file://{}", repository.display()));
    let folder = Folder::with("Cargo.toml", manifest);
    fs::create_dir(folder.join("src")).unwrap();
    fs::write(folder.join("src/main.rs"), block("rust")).unwrap();
    assert!(block("sh").contains("cargo build --release --target x86_64-unknown-none\n"));
    let mut build = ironband_x::firmware::cargo("build --release").unwrap();
    // The second comes from this repository's configuration, which a user's crate does not have.
    build.env("CARGO_TARGET_DIR", &kept).env_remove("DEFMT_LOG");
    run(build.current_dir(folder.join("")), "").exits(0);

    let elf = kept.join("x86_64-unknown-none/release/greeter");
    let lab = LAB.replace("ELF", elf.to_str().unwrap());
    fs::write(folder.join("lab.toml"), lab).unwrap();
    folder.x("lab lab.toml").exits(0);
}

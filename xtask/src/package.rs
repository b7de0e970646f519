//! Checks that the crates work as they would be published.
//!
//! Cargo's own verification builds each package by itself, with its own set of features, which takes many minutes.
//! This unpacks them all, builds them together on the dependencies already compiled, and runs the broker that results.

use std::fs;

use anyhow::Result;

use crate::shell::{Log, cargo, command, root, stems, target};

pub(crate) fn check(log: &Log) -> Result<()> {
    let names = stems("crates", "")?;
    let folder = target("packaged");
    log.run(cargo("package --no-verify --allow-dirty").args(names.iter().flat_map(|name| ["--package", name])))?;

    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let mut manifest = fs::read_to_string(root().join("Cargo.toml"))? + "\n[patch.crates-io]\n";
    for name in &names {
        let unpacked = folder.join("crates").join(name);
        fs::create_dir_all(&unpacked)?;
        let archive = target("package").join(format!("{name}-{}.crate", env!("CARGO_PKG_VERSION")));
        // Fresh file times, or cargo would take the sources for those of the last run.
        log.run(command("tar", "--strip-components=1 -xzmf").arg(archive).arg("-C").arg(unpacked))?;
        manifest += &format!("{name} = {{ path = \"crates/{name}\" }}\n");
    }
    fs::write(folder.join("Cargo.toml"), manifest)?;
    fs::copy(root().join("Cargo.lock"), folder.join("Cargo.lock"))?;

    // With the other members and the examples, each dependency has the features that it has in the debug build.
    for member in ["benches", "fuzz", "tests", "xtask"] {
        std::os::unix::fs::symlink(root().join(member), folder.join(member))?;
    }
    let mut build = cargo("build --workspace --lib --bin geminga --examples --target-dir out");
    log.run(build.current_dir(&folder).env("CARGO_BUILD_BUILD_DIR", target("")))?;
    log.run(command(folder.join("out/debug/geminga"), "--version").current_dir(std::env::temp_dir()))
}

//! Lookup of installed server programs.

use std::{env, fmt, fs, path::PathBuf};

use anyhow::{Context, Result};

/// The environment variable with the directories to search first, separated as in `PATH`.
const SERVER_PATH_ENV_VAR: &str = "LEASEHOLD_SERVER_PATH";

/// An executable or a jar that a topology requires.
///
/// The search order is the directories in `LEASEHOLD_SERVER_PATH`, then those in `PATH`, then
/// [`folders`](Self::folders). In each directory, any of [`names`](Self::names) matches.
#[derive(Clone, Copy, Debug)]
pub struct Program {
    /// The file names, in order of preference: `["redis-server", "valkey-server"]`.
    pub names: &'static [&'static str],
    /// The Debian package that provides the program.
    pub package: &'static str,
    /// Additional directories to search. One path component may be `*`:
    /// `/usr/lib/postgresql/*/bin`.
    pub folders: &'static [&'static str],
}

/// The library that shifts the clock of a process which preloads it.
pub const FAKETIME: Program = Program {
    names: &["libfaketimeMT.so.1"],
    package: "faketime",
    folders: &[
        "/usr/lib/*/faketime",
        "/usr/lib64/faketime",
        "/usr/lib/faketime",
    ],
};

impl Program {
    /// Returns the program's absolute path, or an error that names the package to install.
    pub fn find(&self) -> Result<PathBuf> {
        let search_paths = [SERVER_PATH_ENV_VAR, "PATH"].map(env::var_os);
        (search_paths.iter().flatten().flat_map(env::split_paths))
            .chain(self.folders.iter().copied().flat_map(expand_wildcard))
            .flat_map(|directory| self.names.iter().map(move |name| directory.join(name)))
            .find(|path| path.is_file())
            .and_then(|path| std::path::absolute(path).ok())
            .with_context(|| {
                format!(
                    "{self} is missing: install {}, or add its directory to {SERVER_PATH_ENV_VAR}",
                    self.package
                )
            })
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.names.join(" or "))
    }
}

/// Returns the directories that match `pattern` in descending name order, so the newest version is
/// first.
fn expand_wildcard(pattern: &str) -> Vec<PathBuf> {
    let Some((parent, suffix)) = pattern.split_once("/*/") else {
        return vec![pattern.into()];
    };
    let entries = fs::read_dir(parent).into_iter().flatten().flatten();
    let mut directories: Vec<_> = entries.map(|entry| entry.path().join(suffix)).collect();
    directories.sort_by(|left, right| right.cmp(left));
    directories
}

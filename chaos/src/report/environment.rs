//! Describes the command line and the machine, so that a run can be reproduced.

use std::{env, fs, num::NonZeroUsize, path::Path, thread};

/// Returns this program's name followed by `arguments`, quoted for a POSIX shell.
pub(super) fn format_command(arguments: impl IntoIterator<Item = String>) -> String {
    let program_path = env::args_os().next().unwrap_or_default();
    let program_name = Path::new(&program_path)
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    let argv = Vec::from_iter([program_name.into_owned()].into_iter().chain(arguments));
    // Quoting fails only for an argument that contains a NUL byte.
    shlex::try_join(argv.iter().map(String::as_str)).unwrap_or_default()
}

pub(super) fn describe_machine() -> String {
    let read_file = |path| fs::read_to_string(path).unwrap_or_default();
    let (cpu_info, load_averages) = (read_file("/proc/cpuinfo"), read_file("/proc/loadavg"));
    let cpu_model = cpu_info
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    format!(
        "{} cores of {} with a load average of {} at the end, in a {} build",
        thread::available_parallelism().map_or(1, NonZeroUsize::get),
        cpu_model.map_or(env::consts::ARCH, |(_, model)| model),
        load_averages.split(' ').next().unwrap_or_default(),
        if cfg!(debug_assertions) {
            "debug"
        } else {
            "release"
        },
    )
}

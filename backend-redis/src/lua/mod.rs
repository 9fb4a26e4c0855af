//! The Lua scripts, each concatenated from the source files that it needs.

use std::sync::LazyLock;

/// A script's source, and its SHA-1 hash for `EVALSHA`.
pub(crate) struct Script {
    pub(crate) source: &'static str,
    pub(crate) hash: LazyLock<String>,
}

/// Concatenates the shared files and the given files, because Redis has no `require`.
///
/// `queue.lua` is wrapped in a function, because defining its functions would slow every call.
macro_rules! build_script {
    ($($file:literal),+) => {{
        const SOURCE: &str = concat!(
            include_str!("prelude.lua"),
            include_str!("incarnation.lua"),
            "local function load_queue_module()\n",
            include_str!("queue.lua"),
            "end\n",
            $(include_str!($file)),+
        );
        Script {
            source: SOURCE,
            hash: LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned()),
        }
    }};
}

pub(crate) static ACQUIRE: Script = build_script!("uncontended.lua", "acquire.lua");
pub(crate) static RENEW: Script = build_script!("existing.lua", "renew.lua");
pub(crate) static RELEASE: Script = build_script!("existing.lua", "release.lua");
pub(crate) static INSPECT: Script = build_script!("inspect.lua");
pub(crate) static READY: Script = build_script!("ready.lua");
pub(crate) static PROPOSE: Script = build_script!("uncontended.lua", "redlock.lua", "propose.lua");
pub(crate) static CONFIRM: Script = build_script!("existing.lua", "redlock.lua", "confirm.lua");

/// The source of the fence script. Every request sends it with `EVAL`: it is short, and the driver
/// cannot load a script on a cluster that has a node down.
pub(crate) const FENCE_SOURCE: &str = include_str!("fence.lua");

//! Builders for the meta commands that the backend sends.

use memcache::exp::MetaOp;
pub(crate) use memcache::exp::{MetaCommand as Command, MetaCommandResult as Response};

/// Builds a command that reads an item's value, CAS id and ttl.
pub(crate) fn build_get(key: &str) -> Command {
    Command::new(MetaOp::Get, key).flag("v c t")
}

/// Builds a command that reads only an item's value.
pub(crate) fn build_get_value(key: &str) -> Command {
    Command::new(MetaOp::Get, key).flag("v")
}

/// Builds a command that reads an item's CAS id and ttl, or creates an empty item with `ttl`.
pub(crate) fn build_get_or_create(key: &str, ttl: u32) -> Command {
    Command::new(MetaOp::Get, key).flag(format!("c t N{ttl}"))
}

/// Builds a command that stores an item if `key` does not exist, and returns its CAS id.
pub(crate) fn build_add(key: &str, value: String, ttl: u32) -> Command {
    (Command::new(MetaOp::Set, key).flag(format!("ME c T{ttl}"))).value(value)
}

/// Builds a command that replaces an item whose CAS id equals `cas`, and returns the new CAS id.
pub(crate) fn build_swap(key: &str, value: String, ttl: u32, cas: u64) -> Command {
    (Command::new(MetaOp::Set, key).flag(format!("c T{ttl} C{cas}"))).value(value)
}

pub(crate) fn build_delete(key: &str) -> Command {
    Command::new(MetaOp::Delete, key)
}

/// Builds a command that deletes an item whose CAS id equals `cas`.
pub(crate) fn build_conditional_delete(key: &str, cas: u64) -> Command {
    build_delete(key).flag(format!("C{cas}"))
}

/// Returns the CAS id of a successful write, zero for a successful delete, and otherwise `None`.
pub(crate) fn get_written_cas(response: &Response) -> Option<u64> {
    response.ok().then(|| response.cas.unwrap_or_default())
}

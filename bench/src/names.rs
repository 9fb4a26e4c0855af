//! Generates lock names.

/// Returns a random 64-bit name, which is unique with overwhelming probability.
pub(crate) fn generate_name() -> String {
    format!("{:016x}", rand::random::<u64>())
}

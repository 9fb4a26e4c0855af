//! The paths of a namespace's nodes. This module and its submodules perform no I/O.
//!
//! ```text
//! CHROOT/NAMESPACE                      persistent; its data contains the layout version
//! CHROOT/NAMESPACE/clock                written to obtain the zxid and the server time
//! CHROOT/NAMESPACE/BUCKET               256 buckets, because ZooKeeper cannot paginate children
//! CHROOT/NAMESPACE/BUCKET/NAME          the queue of one lock name; a container node
//! CHROOT/NAMESPACE/BUCKET/NAME/CLAIM    a claim node
//! ```

pub(crate) mod claim_node;
pub(crate) mod snapshot;

use leasehold_core::{Name, Namespace};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use sha2::{Digest, Sha256};

/// The version that is stored in the namespace node and in the name of each claim node.
pub(crate) const LAYOUT_VERSION: &str = "1";

const ESCAPED_BYTES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(crate) namespace_path: String,
    pub(crate) clock_path: String,
}

impl Layout {
    pub(crate) fn new(chroot: &str, namespace: &Namespace) -> Self {
        let chroot_segments = chroot.split('/').filter(|segment| !segment.is_empty());
        let segments = chroot_segments.chain([namespace.as_str()]);
        let namespace_path: String = segments.flat_map(|segment| ["/", segment]).collect();
        Self {
            clock_path: format!("{namespace_path}/clock"),
            namespace_path,
        }
    }

    pub(crate) fn build_bucket_path(&self, bucket: u8) -> String {
        format!("{}/{bucket:02x}", self.namespace_path)
    }

    pub(crate) fn build_queue_path(&self, name: &Name) -> String {
        let bucket = Sha256::digest(name.as_bytes())[0];
        format!("{}/{bucket:02x}/{}", self.namespace_path, encode_name(name))
    }

    pub(crate) fn build_claim_path(&self, name: &Name, node_name: &str) -> String {
        self.build_queue_path(name) + "/" + node_name
    }

    /// Returns the lock name whose queue is the child `node_name` of `bucket`, if there is one.
    pub(crate) fn decode_name(&self, bucket: u8, node_name: &str) -> Option<Name> {
        let name = Name::new(&percent_decode_str(node_name).decode_utf8().ok()?).ok()?;
        let node_path = self.build_bucket_path(bucket) + "/" + node_name;
        (self.build_queue_path(&name) == node_path).then_some(name)
    }
}

fn encode_name(name: &str) -> String {
    match name {
        "." | ".." => name.replace('.', "%2E"),
        _ => utf8_percent_encode(name, ESCAPED_BYTES).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    pub(super) fn build_seeded_config() -> ProptestConfig {
        ProptestConfig {
            rng_seed: RngSeed::Fixed(2181),
            failure_persistence: None,
            ..ProptestConfig::default()
        }
    }

    fn build_layout() -> Layout {
        Layout::new("/apps/", &Namespace::default())
    }

    #[test]
    fn queue_paths_match_the_documented_layout() {
        let build_path = |name| build_layout().build_queue_path(&Name::new(name).unwrap());
        assert_eq!(build_path("orders/42"), "/apps/leasehold/c4/orders%2F42");
        assert_eq!(build_path(".."), "/apps/leasehold/5e/%2E%2E");
    }

    proptest! {
        #![proptest_config(build_seeded_config())]

        #[test]
        fn encoded_name_decodes_in_exactly_one_bucket(text in "(?s).{1,40}|[.%/]{1,3}") {
            let name = Name::new(&text).unwrap();
            let decoded_names = (0..=u8::MAX)
                .filter_map(|bucket| build_layout().decode_name(bucket, &encode_name(&name)));
            prop_assert_eq!(Vec::from_iter(decoded_names), [name]);
        }

        #[test]
        fn decode_name_never_panics(bucket: u8, node_name in "(%[0-9a-fA-F]{0,2}|.){0,12}") {
            if let Some(name) = build_layout().decode_name(bucket, &node_name) {
                prop_assert_eq!(encode_name(&name), node_name);
            }
        }
    }
}

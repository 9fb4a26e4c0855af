//! A map from each lock name in use to one shared value.

use std::{
    hash::Hash,
    sync::{Arc, Weak},
};

use foldhash::HashMap;
use parking_lot::Mutex;

use crate::name::Name;

/// Holds weak references. A value must call [`prune`](Self::prune) when it is dropped.
#[derive(Debug)]
pub(crate) struct WeakMap<T>(Mutex<HashMap<Name, Weak<T>>>);

impl<T> Default for WeakMap<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> WeakMap<T> {
    pub(crate) fn get(&self, name: &Name) -> Option<Arc<T>> {
        self.0.lock().get(name)?.upgrade()
    }

    pub(crate) fn get_or_create(&self, name: &Name, create: impl FnOnce() -> Arc<T>) -> Arc<T> {
        let mut values = self.0.lock();
        let slot = values.entry(name.clone()).or_default();
        slot.upgrade().unwrap_or_else(|| {
            let value = create();
            *slot = Arc::downgrade(&value);
            value
        })
    }

    /// Removes `name`, unless it already has a new value.
    pub(crate) fn prune(&self, name: &Name) {
        let mut values = self.0.lock();
        if (values.get(name)).is_some_and(|value| value.strong_count() == 0) {
            values.remove(name);
            shrink_if_sparse(&mut values);
        }
    }
}

/// Frees the capacity that a burst of entries left in `map`, in amortized constant time.
pub(crate) fn shrink_if_sparse<K: Eq + Hash, V>(map: &mut HashMap<K, V>) {
    let sufficient_capacity = (2 * map.len()).max(1024);
    if map.capacity() > 4 * sufficient_capacity {
        map.shrink_to(sufficient_capacity);
    }
}

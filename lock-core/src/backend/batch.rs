//! Helpers for a backend's batch methods.

use std::hash::Hash;

use foldhash::{HashMap, HashMapExt};

use crate::error::{Error, Result};

/// Groups `items` by key, and pairs each item with its index for [`restore_order`].
///
/// Groups are in the order of their first items, and items keep their order within a group.
pub fn group_by_key<T, K: Hash + Eq + Clone>(
    items: impl IntoIterator<Item = T>,
    mut get_key: impl FnMut(&T) -> K,
) -> Vec<(K, Vec<(usize, T)>)> {
    let mut items = items.into_iter().enumerate().peekable();
    let mut groups: Vec<(K, Vec<_>)> = Vec::new();
    // A batch with one key, which includes every batch of one, allocates no map.
    let mut group_indexes = HashMap::new();
    let Some(first_key) = items.peek().map(|(_, item)| get_key(item)) else {
        return groups;
    };
    groups.push((first_key, items.next().into_iter().collect()));
    for (index, item) in items {
        let key = get_key(&item);
        let group_index = if key == groups[0].0 {
            0
        } else {
            *group_indexes.entry(key).or_insert_with_key(|key| {
                groups.push((key.clone(), Vec::new()));
                groups.len() - 1
            })
        };
        groups[group_index].1.push((index, item));
    }
    groups
}

/// Sorts `results` by the indexes that [`group_by_key`] assigned, and removes the indexes.
pub fn restore_order<T>(results: impl IntoIterator<Item = (usize, T)>) -> Vec<T> {
    let mut results = Vec::from_iter(results);
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Returns the result of a batch of one.
pub fn only<T>(mut results: Vec<Result<T>>) -> Result<T> {
    (results.pop()).unwrap_or_else(|| Err(Error::unsupported("a batch of one returned no result")))
}

/// Implements `acquire`, `renew` and `release` as batches of one, inside an `impl Backend` block.
///
/// The block must override `acquire_all`, `renew_all` and `release_all`, whose defaults call the
/// three generated methods.
#[macro_export]
macro_rules! delegate_to_batch_methods {
    () => {
        $crate::delegate_to_batch_methods!(@method acquire(claim) -> $crate::backend::Answer,
            acquire_all(::std::slice::from_ref(claim)));
        $crate::delegate_to_batch_methods!(@method renew(claim) -> $crate::backend::Answer,
            renew_all(::std::slice::from_ref(claim)));
        $crate::delegate_to_batch_methods!(@method release(claim, linger) -> bool,
            release_all(&[$crate::backend::Release { claim: claim.clone(), linger }]));
    };
    // `async_trait` does not see into macros, so this is the signature that it would generate.
    (@method $method:ident($claim:ident $(, $linger:ident)?) -> $output:ty,
        $batch_method:ident($batch:expr)) => {
        fn $method<'backend, 'claim, 'future>(
            &'backend self,
            $claim: &'claim $crate::backend::Claim,
            $($linger: ::std::time::Duration,)?
        ) -> ::std::pin::Pin<Box<dyn Future<Output = $crate::Result<$output>> + Send + 'future>>
        where
            'backend: 'future,
            'claim: 'future,
            Self: 'future,
        {
            Box::pin(async move { $crate::backend::only(self.$batch_method($batch).await) })
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_keep_input_order_and_restore_order_inverts_grouping() {
        let items = ["b1", "a1", "c1", "b2", "a2"];
        let groups = group_by_key(items, |item| &item[..1]);
        let expected = [
            ("b", vec![(0, "b1"), (3, "b2")]),
            ("a", vec![(1, "a1"), (4, "a2")]),
            ("c", vec![(2, "c1")]),
        ];
        assert_eq!(groups, expected);
        let indexed_items = groups.into_iter().flat_map(|(_, group)| group);
        assert_eq!(restore_order(indexed_items), items);
    }
}

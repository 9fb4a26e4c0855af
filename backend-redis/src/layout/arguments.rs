//! Encodes the keys and arguments of one script call, in the format that `prelude.lua` documents.

use std::{
    fmt::{Display, Write},
    time::Duration,
};

use leasehold_core::{
    Name,
    backend::{Claim, ClaimId, Release, Share},
};
use redis::Cmd;

use super::ClientId;

/// An element of a batch, which refers to one lock name.
pub(crate) trait BatchItem: Sync {
    fn name(&self) -> &Name;
}

impl BatchItem for Name {
    fn name(&self) -> &Name {
        self
    }
}

impl BatchItem for Claim {
    fn name(&self) -> &Name {
        &self.name
    }
}

impl BatchItem for Release {
    fn name(&self) -> &Name {
        &self.claim.name
    }
}

/// Appends the arguments for all items of a batch to a command, without allocating per item.
pub(crate) struct ArgumentWriter<'a, T> {
    pub(crate) command: &'a mut Cmd,
    items: &'a [&'a T],
    client_id: ClientId,
    /// The reusable buffer for one argument. Writing to a `String` cannot fail.
    buffer: String,
}

impl<'a, T: BatchItem> ArgumentWriter<'a, T> {
    pub(crate) fn new(command: &'a mut Cmd, items: &'a [&'a T], client_id: ClientId) -> Self {
        Self {
            command,
            items,
            client_id,
            buffer: String::with_capacity(256),
        }
    }

    pub(crate) fn write_keys(&mut self, prefix: &str) -> &mut Self {
        self.write_per_item(|buffer, item| buffer.extend([prefix, item.name()]))
    }

    pub(crate) fn write_ids(&mut self, get_id: impl Fn(&T) -> ClaimId) -> &mut Self {
        self.write_per_item(|buffer, item| _ = write!(buffer, "{}", get_id(item)))
    }

    /// Writes `ID PERMITS LIMIT CLIENT LABEL` for each item.
    pub(crate) fn write_claims(&mut self, get_claim: impl Fn(&T) -> &Claim) -> &mut Self {
        let client_id = self.client_id;
        let (mut previous_share, mut shared_fields) = (None, String::new());
        self.write_per_item(|buffer, item| {
            let Claim {
                id, share, label, ..
            } = get_claim(item);
            if previous_share.replace(*share) != Some(*share) {
                // `limit` is zero-padded because the queue's holder index sorts it as text.
                let Share { permits, limit } = share;
                shared_fields = format!(" {permits} {limit:010} {client_id} ");
            }
            _ = write!(buffer, "{id}");
            buffer.extend([&shared_fields, label.stored()]);
        })
    }

    /// Writes a column of milliseconds, rounded up so that no lease or linger expires early.
    pub(crate) fn write_millis(&mut self, get_duration: impl Fn(&T) -> Duration) -> &mut Self {
        self.write_numbers(|item| get_duration(item).as_nanos().div_ceil(1_000_000))
    }

    /// Writes a column: one argument with a number per item, or a single number if all are equal.
    pub(crate) fn write_numbers<N: Display + Eq>(
        &mut self,
        get_number: impl Fn(&T) -> N,
    ) -> &mut Self {
        let are_equal =
            (self.items.array_windows()).all(|[left, right]| get_number(left) == get_number(right));
        let number_count = if are_equal { 1 } else { self.items.len() };
        self.buffer.clear();
        for item in self.items.iter().take(number_count) {
            _ = write!(self.buffer, "{} ", get_number(item));
        }
        self.command.arg(self.buffer.trim_end());
        self
    }

    fn write_per_item(&mut self, mut encode_item: impl FnMut(&mut String, &T)) -> &mut Self {
        for item in self.items {
            self.buffer.clear();
            encode_item(&mut self.buffer, item);
            self.command.arg(&self.buffer);
        }
        self
    }
}

//! Encodes the receipt with which any process can release a lingering claim: `leasehold1:ID:NAME`.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::{
    backend::ClaimId,
    error::{Error, Result},
    name::Name,
};

const PREFIX: &str = "leasehold1:";
/// The characters to percent-encode, so that a receipt needs no quoting in a shell, a URL query or
/// an HTTP header.
const ESCAPED_CHARACTERS: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'/');

pub(crate) fn write(name: &Name, id: ClaimId) -> String {
    format!(
        "{PREFIX}{id}:{}",
        utf8_percent_encode(name, ESCAPED_CHARACTERS)
    )
}

pub(crate) fn read(receipt: &str) -> Result<(Name, ClaimId)> {
    let parse_fields = || {
        let (id, name) = receipt.trim().strip_prefix(PREFIX)?.split_once(':')?;
        let name = percent_decode_str(name).decode_utf8().ok()?;
        Some((Name::new(&name).ok()?, id.parse().ok()?))
    };
    parse_fields().ok_or_else(|| {
        Error::invalid_input(format_args!(
            "the receipt is malformed: expected {PREFIX}ID:NAME, as returned by detach"
        ))
    })
}

//! Fencing tokens.

use std::{fmt, str::FromStr};

use crate::{
    backend::TICKET_LIMIT,
    error::{Error, Result},
};

/// A fencing token: a number that orders the holds of one lock name.
///
/// An exclusive hold's token is greater than every earlier token of that name and less than every
/// later one. A resource that rejects tokens below the highest one it has accepted is therefore
/// safe from a holder that stalled past its lease. The tokens of read locks and semaphore permits
/// do not fence writes.
///
/// A token fits a signed 64-bit column, but is often above 2^53: serialize it as a string in JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Token(i64);

impl Token {
    /// Computes `ticket * 256 + handoff_index + offset`.
    pub(crate) fn new(ticket: u64, handoff_index: u8, offset: u64) -> Result<Self> {
        if ticket >= TICKET_LIMIT {
            return Err(Error::config(format_args!(
                "the store returned the ticket {ticket}, which is not below 2^55"
            )));
        }
        let token = (ticket << 8 | u64::from(handoff_index)).checked_add(offset);
        token
            .and_then(|token| token.try_into().ok())
            .map(Self)
            .ok_or_else(|| {
                Error::config(format_args!(
                    "token_offset={offset} makes tokens overflow a signed 64-bit integer"
                ))
            })
    }
}

impl From<Token> for i64 {
    fn from(token: Token) -> Self {
        token.0
    }
}

impl From<Token> for u64 {
    fn from(token: Token) -> Self {
        token.0.unsigned_abs()
    }
}

/// Converts a stored integer to a token. A negative value is `InvalidInput`.
impl TryFrom<i64> for Token {
    type Error = Error;

    fn try_from(number: i64) -> Result<Self> {
        if number < 0 {
            return Err(Error::invalid_input(format_args!(
                "a token must be non-negative, not {number}"
            )));
        }
        Ok(Self(number))
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Token {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = text.trim().parse::<i64>();
        number
            .map_err(|error| {
                Error::invalid_input(format_args!("{text:?} is not a token: {error}"))
            })?
            .try_into()
    }
}

//! Validated table names.

use std::{fmt, str::FromStr};

use leasehold_core::{Error, Result};

/// A table name: `table` or `schema.table`. Each part has 1 to 50 ASCII letters, digits, `_` or `-`.
///
/// The name is quoted in SQL, so it is case-sensitive if the database's quoted identifiers are. The
/// default is `leasehold_locks`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table(String);

impl Table {
    /// PostgreSQL's identifier limit of 63 bytes, minus space for the procedure name's suffix.
    const MAX_PART_LEN: usize = 50;

    pub(crate) fn default_for_fences() -> Self {
        Self("leasehold_fences".to_owned())
    }

    /// Returns the schema, if any, and the unqualified name.
    pub(crate) fn split_schema(&self) -> (Option<&str>, &str) {
        match self.0.split_once('.') {
            Some((schema, name)) => (Some(schema), name),
            None => (None, &self.0),
        }
    }

    /// Returns the name as an SQL identifier, with each part enclosed in `quote`.
    pub(crate) fn to_quoted(&self, quote: char) -> String {
        match self.split_schema() {
            (Some(schema), name) => format!("{quote}{schema}{quote}.{quote}{name}{quote}"),
            (None, name) => format!("{quote}{name}{quote}"),
        }
    }

    /// Appends `suffix`, which gives the name of a related object in the same schema.
    #[cfg(feature = "postgres")]
    pub(crate) fn with_suffix(&self, suffix: &str) -> Self {
        Self([&self.0, suffix].concat())
    }
}

impl Default for Table {
    fn default() -> Self {
        Self("leasehold_locks".to_owned())
    }
}

impl FromStr for Table {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_valid_part = |part: &str| {
            (1..=Self::MAX_PART_LEN).contains(&part.len())
                && (part.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        };
        let text = text.trim();
        if text.splitn(2, '.').all(is_valid_part) {
            return Ok(Self(text.to_owned()));
        }
        Err(Error::config(format_args!(
            "invalid table name {text:?}: expected table or schema.table, unquoted, with 1 to {} \
             ASCII letters, digits, '_' or '-' in each part",
            Self::MAX_PART_LEN
        )))
    }
}

impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_is_quoted() {
        let table: Table = " my-app.Lock ".parse().unwrap();
        assert_eq!(table.to_quoted('`'), "`my-app`.`Lock`");
    }

    #[test]
    fn name_that_could_escape_quotes_or_be_truncated_is_rejected() {
        let too_long = "x".repeat(51);
        for name in [
            "", "a.", ".a", "a.b.c", "a\"b", "a`b", "a'b", "a b", &too_long,
        ] {
            assert!(name.parse::<Table>().is_err(), "{name:?}");
        }
    }
}

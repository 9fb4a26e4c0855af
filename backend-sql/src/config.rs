//! Selects the dialect for a URL.

use std::sync::Arc;

use leasehold_core::{Error, Result, backend::StoreUrl};

use crate::{
    dialect::{self, Dialect},
    table::Table,
};

/// Creates the dialect for the scheme of `url`, or returns a `Config` error if its feature is
/// disabled.
pub(crate) fn create_dialect(url: StoreUrl, table: &Table) -> Result<Arc<dyn Dialect>> {
    let feature = match url.scheme() {
        "postgres" | "postgresql" => "postgres",
        "mysql" | "mariadb" => "mysql",
        "sqlite" | "sqlite3" => "sqlite",
        scheme => {
            return Err(Error::config(format_args!(
                "the URL scheme must be postgres, mysql or sqlite, got {scheme:?}"
            )));
        }
    };
    match feature {
        #[cfg(feature = "postgres")]
        "postgres" => dialect::postgres::create_dialect(url, table),
        #[cfg(feature = "mysql")]
        "mysql" => dialect::mysql::create_dialect(url, table),
        #[cfg(feature = "sqlite")]
        "sqlite" => dialect::sqlite::create_dialect(&url, table),
        _ => Err(Error::config(format_args!(
            "a {}: URL requires the cargo feature {feature:?}",
            url.scheme()
        ))),
    }
}

//! The code that PostgreSQL and MySQL share.

use std::{io, path::PathBuf};

use leasehold_core::{Error, ErrorKind, Result, backend::StoreUrl};
use sqlx::{ConnectOptions, Connection, Database, Pool};

use crate::table::Table;

type DriverOptions<DB> = <<DB as Database>::Connection as Connection>::Options;

/// The source of the address and credentials for a new connection.
pub(super) enum OptionsSource<DB: Database> {
    Fixed(DriverOptions<DB>),
    /// Read for each connection, because the application may rotate the pool's password.
    Pool(Pool<DB>),
}

impl<DB: Database> OptionsSource<DB> {
    pub(super) fn get_options(&self) -> DriverOptions<DB> {
        let options = match self {
            Self::Fixed(options) => options.clone(),
            Self::Pool(pool) => (*pool.connect_options()).clone(),
        };
        options.disable_statement_logging()
    }
}

/// The URL options that may contain a secret.
///
/// The PostgreSQL driver logs the value of an unknown option. So these options and their common
/// alternative spellings are removed or rejected before the driver parses the URL.
pub(super) struct Secrets {
    pub(super) password: Option<String>,
    pub(super) key_file: Option<String>,
}

impl Secrets {
    pub(super) fn extract_from_url(url: &mut StoreUrl) -> Result<Self> {
        for (option, replacement) in [
            ("sslpassword", "an unencrypted key"),
            ("pass", "password"),
            ("passwd", "password"),
            ("pwd", "password"),
            ("tls_key", "ssl-key"),
        ] {
            // The error of `take` for a misspelling is replaced, because it would suggest `option`.
            if !matches!(url.take(option), Ok(None)) {
                return Err(Error::config(format_args!(
                    "the URL option {option} is not supported: use {replacement}"
                )));
            }
        }
        Ok(Self {
            password: url.take("password")?,
            key_file: url.take_pem_path("ssl-key")?,
        })
    }
}

/// Adds a hint about `SqlBackend::ddl` to a `Config` error from the creation of `table`.
pub(super) fn add_ddl_hint(table: &Table, error: Error) -> Error {
    match error.kind() {
        ErrorKind::Config => Error::config(format_args!(
            "{} (while creating the table {table}: a privileged user can create it with the \
             statements from SqlBackend::ddl)",
            error.message()
        ))
        .with_source(error),
        _ => error,
    }
}

/// Formats `host:port/database`, or `socket/database` for a Unix socket.
pub(super) fn format_address(
    socket: Option<&PathBuf>,
    host: &str,
    port: u16,
    database: Option<&str>,
) -> String {
    let server = match socket {
        Some(socket) => socket.display().to_string(),
        None => format!("{host}:{port}"),
    };
    match database {
        Some(database) => format!("{server}/{database}"),
        None => server,
    }
}

/// Converts a `NotFound` error to a configuration error about a TLS file. The driver's error does
/// not name the file, but unless `has_socket` is true, only a TLS file can be missing.
pub(super) fn map_missing_tls_file(error: sqlx::Error, has_socket: bool) -> sqlx::Error {
    match error {
        sqlx::Error::Io(source) if source.kind() == io::ErrorKind::NotFound && !has_socket => {
            let message = format!("cannot read a certificate or key file in the URL: {source}");
            sqlx::Error::Configuration(message.into())
        }
        other => other,
    }
}

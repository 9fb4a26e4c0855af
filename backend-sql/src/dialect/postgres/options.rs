//! The connect options of the backend's PostgreSQL connections.

use sqlx::{Postgres, postgres::PgConnectOptions};

use crate::dialect::network::OptionsSource;

pub(super) fn build_connect_options(source: &OptionsSource<Postgres>) -> PgConnectOptions {
    // PgBouncer rejects a client that sends `extra_float_digits`.
    let options = source.get_options().extra_float_digits(None);
    match options.get_application_name() {
        Some(_) => options,
        None => options.application_name("leasehold"),
    }
}

//! SQL databases, with their default durability settings.

mod client;
mod mysql;
mod postgres;
mod server;
mod sqlite;

pub use self::{
    mysql::MySql,
    postgres::{PgBouncer, Postgres},
    server::SqlServer,
    sqlite::Sqlite,
};

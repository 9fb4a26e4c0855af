//! A client's connections to its database.

mod pool;
mod session;

pub(crate) use self::{
    pool::{ConnectionPool, ConnectionRole},
    session::{Connector, Request, ResultSet, Session},
};

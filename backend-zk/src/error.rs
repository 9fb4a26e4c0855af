//! Conversion of driver errors. Every error includes the connect string.

use std::{fmt, sync::Arc};

use leasehold_core::{Error, backend::errors};
use zookeeper_client as zk;

/// The ensemble's description in error messages: `ZooKeeper at CONNECT_STRING`.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint(Arc<str>);

impl Endpoint {
    pub(crate) fn new(connect_string: &str) -> Self {
        Self(format!("ZooKeeper at {connect_string}").into())
    }

    /// Converts the driver's `error` for a request on `resource`, which is usually a path.
    ///
    /// Returns `Config` if a retry cannot succeed, and `Unavailable` otherwise.
    pub(crate) fn convert_error(&self, error: zk::Error, resource: &str) -> Error {
        let reason = match error {
            zk::Error::NoAuth => {
                "not authorized: the user or password is wrong or missing, or the node's ACL \
                 lacks a permission (create, delete, read and write are required)"
            }
            zk::Error::AuthFailed => "authentication failed",
            zk::Error::InvalidAcl => "the ACL is invalid for this client",
            zk::Error::QuotaExceeded => "quota exceeded",
            zk::Error::Unimplemented => "Leasehold requires ZooKeeper 3.6 or later",
            zk::Error::NoChildrenForEphemerals => {
                "the parent is an ephemeral node of another program"
            }
            zk::Error::BadArguments(reason) => reason,
            _ => {
                return Error::unavailable(format_args!("{self}: {error} (for {resource})"))
                    .with_source(error);
            }
        };
        Error::config(format_args!(
            "{self} rejected the request for {resource}: {reason}"
        ))
        .with_source(error)
    }

    pub(crate) fn build_foreign_data_error(&self, path: &str) -> Error {
        errors::build_foreign_data_error(format_args!("node {path:?} of {self}"))
    }

    pub(crate) fn build_layout_version_error(&self, path: &str, actual_version: &str) -> Error {
        errors::build_layout_version_error(format_args!("node {path:?} of {self}"), actual_version)
    }

    /// Builds the error for an operation on `path` whose attempts all lost a race with other clients.
    pub(crate) fn build_contention_error(&self, path: &str) -> Error {
        Error::unavailable(format_args!(
            "{self}: {path} was modified concurrently during every attempt"
        ))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

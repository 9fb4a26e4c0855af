//! A private certificate authority (CA) for TLS servers.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
};

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::directory::Folder;

/// The PEM files of a new CA, and of a server certificate and a client certificate that it signed.
#[derive(Clone, Debug)]
pub struct Certificates {
    /// The CA certificate.
    pub ca: PathBuf,
    /// The server certificate, valid for `localhost` and 127.0.0.1.
    pub server_cert: PathBuf,
    /// The server's private key, in PKCS #8 format.
    pub server_key: PathBuf,
    /// The client certificate, with the common name `client`.
    pub client_cert: PathBuf,
    /// The client's private key, in PKCS #8 format.
    pub client_key: PathBuf,
}

impl Certificates {
    /// Generates the files in `directory`: `ca.crt`, and a `.crt` and a `.key` for `server` and
    /// `client`.
    pub fn issue(directory: &Folder) -> Result<Self> {
        let mut ca_params = build_params("Leasehold test authority")?;
        ca_params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(ca_params, KeyPair::generate()?)?;
        let issue_certificate = |name: &str| -> Result<_> {
            let key = KeyPair::generate()?;
            let cert = build_params(name)?.signed_by(&key, &issuer)?;
            let key = directory.write(&format!("{name}.key"), key.serialize_pem())?;
            // PostgreSQL rejects a key file that other users can read.
            fs::set_permissions(&key, Permissions::from_mode(0o600))?;
            Ok((directory.write(&format!("{name}.crt"), cert.pem())?, key))
        };
        let (server_cert, server_key) = issue_certificate("server")?;
        let (client_cert, client_key) = issue_certificate("client")?;
        Ok(Self {
            ca: directory.write("ca.crt", issuer.pem())?,
            server_cert,
            server_key,
            client_cert,
            client_key,
        })
    }

    /// Formats the URL options that trust the CA and present the client certificate.
    pub(crate) fn format_url_options(&self) -> String {
        format!(
            "tls_ca={}&tls_cert={}&tls_key={}",
            self.ca.display(),
            self.client_cert.display(),
            self.client_key.display()
        )
    }
}

fn build_params(common_name: &str) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(["localhost".to_owned(), "127.0.0.1".to_owned()])?;
    (params.distinguished_name).push(DnType::CommonName, common_name);
    Ok(params)
}

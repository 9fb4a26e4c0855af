//! The URL options `tls`, `tls_ca`, `tls_cert` and `tls_key`.

use std::{error::Error as StdError, fmt, fs, sync::Arc};

use leasehold_core::{Error, Result, backend::StoreUrl};
use tokio_rustls::{
    TlsConnector,
    rustls::{
        ClientConfig, RootCertStore,
        crypto::{CryptoProvider, aws_lc_rs},
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};
use zookeeper_client::{TlsCa, TlsCerts, TlsIdentity, TlsOptions};

/// The prefix that selects TLS for a server in the driver's connect string.
pub(super) const SCHEME_PREFIX: &str = "tcp+tls://";

/// Installs aws-lc-rs as the process's default rustls provider, unless one is installed.
///
/// The driver accepts no provider or `ClientConfig`, and calls `ClientConfig::builder()` on every
/// connect. Without a default, that call installs aws-lc-rs itself, or panics if ring is also
/// compiled in. This function only prevents the panic.
pub(super) fn install_crypto_provider() {
    // An error means that the application has installed a provider, which is sufficient.
    let _ = aws_lc_rs::default_provider().install_default();
}

pub(crate) struct TlsConfig {
    pub(super) driver_options: TlsOptions,
    /// A connector with the same certificates, used to diagnose the driver's failed handshakes.
    pub(crate) diagnostic_connector: TlsConnector,
}

impl TlsConfig {
    /// Removes the TLS options from `url` and loads their files. Returns `None` if TLS is disabled.
    pub(super) fn from_url(url: &mut StoreUrl) -> Result<Option<Self>> {
        let tls_flag = url.take_flag("tls")?;
        let pem_paths = (
            url.take_pem_path("tls_ca")?,
            url.take_pem_path("tls_cert")?,
            url.take_pem_path("tls_key")?,
        );
        let (ca_path, identity_paths) = match (tls_flag, pem_paths) {
            (None | Some(false), (None, None, None)) => return Ok(None),
            (None | Some(true), (Some(ca_path), None, None)) => (ca_path, None),
            (None | Some(true), (Some(ca_path), Some(cert_path), Some(key_path))) => {
                (ca_path, Some((cert_path, key_path)))
            }
            _ => {
                return Err(Error::config(
                    "TLS requires tls_ca=FILE with the trusted PEM certificates, and a client \
                     certificate requires both tls_cert=FILE and tls_key=FILE",
                ));
            }
        };

        let ca_pem = read_pem_file(&ca_path)?;
        let mut root_store = RootCertStore::empty();
        root_store
            .add_parsable_certificates(CertificateDer::pem_slice_iter(ca_pem.as_bytes()).flatten());
        if root_store.is_empty() {
            return Err(build_file_error(&ca_path, "it contains no PEM certificate"));
        }
        let ca = TlsCa::from_pem(&ca_pem).map_err(|error| convert_file_error(&ca_path, error))?;
        let mut certs_builder = TlsCerts::builder().with_ca(ca);
        let provider = (CryptoProvider::get_default().cloned())
            .unwrap_or_else(|| aws_lc_rs::default_provider().into());
        let client_builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::config(&error).with_source(error))?
            .with_root_certificates(root_store);
        let client_config = match identity_paths {
            None => client_builder.with_no_client_auth(),
            Some((cert_path, key_path)) => {
                let paths = format!("{cert_path} with {key_path}");
                let (cert_pem, key_pem) = (read_pem_file(&cert_path)?, read_pem_file(&key_path)?);
                let identity = TlsIdentity::from_pem(&cert_pem, &key_pem)
                    .map_err(|error| convert_file_error(&paths, error))?;
                certs_builder = certs_builder.with_identity(identity);
                let cert_chain = CertificateDer::pem_slice_iter(cert_pem.as_bytes()).flatten();
                let key = PrivateKeyDer::from_pem_slice(key_pem.as_bytes())
                    .map_err(|_| build_file_error(&paths, "the key is not in PEM format"))?;
                client_builder
                    .with_client_auth_cert(cert_chain.collect(), key)
                    .map_err(|error| convert_file_error(&paths, error))?
            }
        };
        let certs = (certs_builder.build()).map_err(|error| convert_file_error(&ca_path, error))?;
        Ok(Some(Self {
            driver_options: TlsOptions::new().with_certs(certs),
            diagnostic_connector: Arc::new(client_config).into(),
        }))
    }
}

fn read_pem_file(path: &str) -> Result<String> {
    fs::read_to_string(path).map_err(|error| convert_file_error(path, error))
}

fn convert_file_error(path: &str, error: impl StdError + Send + Sync + 'static) -> Error {
    build_file_error(path, &error).with_source(error)
}

fn build_file_error(path: &str, cause: impl fmt::Display) -> Error {
    Error::config(format_args!("{path} cannot be used for TLS: {cause}"))
}

//! Parses the TLS options of a URL.

use std::fs;

use leasehold_core::{Error, Result, backend::StoreUrl};

/// The TLS settings of a URL.
///
/// The driver's own TLS would install a process-wide rustls provider, after which the
/// application's `install_default` fails.
#[derive(Clone)]
pub(crate) struct TlsConfig {
    #[cfg(feature = "tls")]
    pub(crate) connector: tokio_rustls::TlsConnector,
}

impl TlsConfig {
    /// Takes the options `tls_ca`, `tls_cert` and `tls_key` from `url`, and reads their files.
    /// `uses_tls` comes from the scheme.
    pub(super) fn take_from_url(url: &mut StoreUrl, uses_tls: bool) -> Result<Option<Self>> {
        let flags = [url.take_flag("tls")?, url.take_flag("ssl")?];
        let ca_certificates = read_pem_option(url, "tls_ca", "CERTIFICATE")?;
        let certificate = read_pem_option(url, "tls_cert", "CERTIFICATE")?;
        let client_identity = match (certificate, read_pem_option(url, "tls_key", "PRIVATE KEY")?) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => {
                return Err(Error::config(
                    "a client certificate requires both tls_cert=FILE and tls_key=FILE",
                ));
            }
        };
        let has_tls_option =
            flags.contains(&Some(true)) || ca_certificates.is_some() || client_identity.is_some();
        // The driver would ignore these options and send the password in plaintext.
        if has_tls_option && !uses_tls {
            return Err(Error::config(format_args!(
                "the URL has a TLS option, but {}:// does not use TLS: use rediss://, \
                 rediss+sentinel://, rediss+cluster:// or redlocks://",
                url.scheme()
            )));
        }
        (uses_tls.then(|| Self::from_pem(ca_certificates, client_identity))).transpose()
    }

    /// `ca_certificates` replaces the system's. `client_identity` is a certificate and its key.
    #[cfg(feature = "tls")]
    fn from_pem(
        ca_certificates: Option<Vec<u8>>,
        client_identity: Option<(Vec<u8>, Vec<u8>)>,
    ) -> Result<Self> {
        use std::sync::Arc;

        use tokio_rustls::rustls::{
            ClientConfig, RootCertStore,
            crypto::{CryptoProvider, ring},
            pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        };

        let build_config = || -> Result<_, Box<dyn std::error::Error>> {
            let mut roots = RootCertStore::empty();
            if let Some(pem) = &ca_certificates {
                for certificate in CertificateDer::pem_slice_iter(pem) {
                    roots.add(certificate?)?;
                }
            } else {
                roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            }
            #[allow(
                deprecated,
                reason = "ring builds without CMake, and the SQL driver uses it too"
            )]
            let provider = (CryptoProvider::get_default().cloned())
                .unwrap_or_else(|| Arc::new(ring::default_provider()));
            let builder = ClientConfig::builder_with_provider(provider)
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots);
            let Some((certificates, key)) = &client_identity else {
                return Ok(builder.with_no_client_auth());
            };
            let chain = CertificateDer::pem_slice_iter(certificates).collect::<Result<_, _>>()?;
            Ok(builder.with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(key)?)?)
        };
        let config = build_config().map_err(|error| {
            Error::config(format_args!(
                "the file in tls_ca, tls_cert or tls_key is invalid: {error}"
            ))
        })?;
        Ok(Self {
            connector: Arc::new(config).into(),
        })
    }

    #[cfg(not(feature = "tls"))]
    fn from_pem(_: Option<Vec<u8>>, _: Option<(Vec<u8>, Vec<u8>)>) -> Result<Self> {
        Err(Error::config(
            "the URL scheme requires TLS, which is not compiled in: enable the feature `tls`",
        ))
    }
}

/// Takes `option` from `url` and reads the PEM file at that path, which must have a `label` section.
fn read_pem_option(url: &mut StoreUrl, option: &str, label: &str) -> Result<Option<Vec<u8>>> {
    let Some(path) = url.take_pem_path(option)? else {
        return Ok(None);
    };
    let pem = fs::read(&path)
        .map_err(|error| Error::config(format_args!("{option}={path} cannot be read: {error}")))?;
    if !String::from_utf8_lossy(&pem).contains(&format!("{label}-----")) {
        return Err(Error::config(format_args!(
            "{option}={path} contains no {label} in PEM format"
        )));
    }
    Ok(Some(pem))
}

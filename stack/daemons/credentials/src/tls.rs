//! From PEM to a TLS server's configuration.

use std::sync::Arc;

use offpath_manifest::{Diagnostic, Tls};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{Error, ServerConfig};

pub(crate) fn configure(
    files: &Tls,
    certificate: &str,
    key: &str,
) -> Result<Arc<ServerConfig>, Diagnostic> {
    let bad_certificate = |cause: &str| Diagnostic::of_file(&files.certificate, cause);
    let bad_key = |cause: &str| Diagnostic::of_file(&files.key, cause);

    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(certificate.as_bytes()).collect();
    let chain = chain.map_err(|_| bad_certificate("has a damaged PEM block; copy it again"))?;
    if chain.is_empty() {
        return Err(bad_certificate("has no `BEGIN CERTIFICATE` block; give the chain as PEM"));
    }
    if key.contains("ENCRYPTED PRIVATE KEY") || key.contains(",ENCRYPTED") {
        return Err(bad_key("has a passphrase; remove it with `openssl pkey -in OLD -out NEW`"));
    }
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
        .map_err(|_| bad_key("has no whole `BEGIN PRIVATE KEY` block; give the key as PEM"))?;

    // Deprecated for having no post-quantum key exchange. The other provider brings all of AWS-LC.
    #[allow(deprecated)]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let key = provider.key_provider.load_private_key(key).map_err(|_| {
        bad_key("is no usable key; use ECDSA P-256 or P-384, Ed25519, or RSA of 2048 to 4096 bits")
    })?;
    let identity = CertifiedKey::new(chain, key);
    identity.keys_match().map_err(|error| match error {
        Error::InconsistentKeys(_) => bad_key(&format!(
            "is not the key of the first certificate in {}; the gateway's own must come first",
            files.certificate.display()
        )),
        _ => bad_certificate(&format!("cannot be used ({error}); it must be X.509 version 3")),
    })?;

    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("the provider has both versions")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity)));
    config.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
    Ok(Arc::new(config))
}

//! The webhook's identity: a key that never leaves its memory, and a certificate signed with it.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING as ALGORITHM, EcdsaKeyPair, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::TlsAcceptor;

/// DER's tags.
const INTEGER: u8 = 0x02;
const BITS: u8 = 0x03;
const OCTETS: u8 = 0x04;
const OID: u8 = 0x06;
const UTF8: u8 = 0x0c;
const UTC_TIME: u8 = 0x17;
const GENERALIZED_TIME: u8 = 0x18;
const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;
/// Those that RFC 5280 gives to fields.
const VERSION: u8 = 0xa0;
const EXTENSIONS: u8 = 0xa3;
const DNS_NAME: u8 = 0x82;

const COMMON_NAME: &[u8] = &[0x55, 4, 3];
const SUBJECT_ALT_NAME: &[u8] = &[0x55, 29, 17];
const EC_PUBLIC_KEY: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 2, 1];
const P256: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 3, 1, 7];
const ECDSA_WITH_SHA256: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 2];

pub struct Identity {
    pub pem: String,
    pub acceptor: TlsAcceptor,
}

fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let length = u16::try_from(content.len()).expect("a certificate is short").to_be_bytes();
    let head: &[u8] = match length {
        [0, low] if low < 0x80 => &[tag, low],
        [0, low] => &[tag, 0x81, low],
        [high, low] => &[tag, 0x82, high, low],
    };
    [head, &content].concat()
}

pub fn base64(bytes: &[u8]) -> String {
    const DIGITS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    let mut text = String::new();
    for chunk in bytes.chunks(3) {
        let bits = (0..3).fold(0, |bits, at| bits << 8 | usize::from(*chunk.get(at).unwrap_or(&0)));
        for at in 0..4 {
            let digit = DIGITS[bits >> (18 - 6 * at) & 63];
            text.push(if at <= chunk.len() { digit.into() } else { '=' });
        }
    }
    text
}

impl Identity {
    /// The certificate never expires: it is trusted only until the next webhook replaces it.
    pub fn generate(dns_name: &str) -> Result<Self> {
        let (random, failed) = (SystemRandom::new(), |_| anyhow!("cannot make a key"));
        let secret = EcdsaKeyPair::generate_pkcs8(&ALGORITHM, &random).map_err(failed)?;
        let key = EcdsaKeyPair::from_pkcs8(&ALGORITHM, secret.as_ref(), &random)
            .map_err(|error| anyhow!("cannot use a new key: {error}"))?;

        let oid = |id| der(OID, &[id]);
        let algorithm = der(SEQUENCE, &[&oid(ECDSA_WITH_SHA256)]);
        let name = der(SEQUENCE, &[&oid(COMMON_NAME), &der(UTF8, &[b"offpath-webhook"])]);
        let name = der(SEQUENCE, &[&der(SET, &[&name])]);
        let from = der(UTC_TIME, &[b"700101000000Z"]);
        let until = der(GENERALIZED_TIME, &[b"99991231235959Z"]);
        let key_type = der(SEQUENCE, &[&oid(EC_PUBLIC_KEY), &oid(P256)]);
        let names = der(SEQUENCE, &[&der(DNS_NAME, &[dns_name.as_bytes()])]);
        let extension = der(SEQUENCE, &[&oid(SUBJECT_ALT_NAME), &der(OCTETS, &[&names])]);
        let fields: [&[u8]; _] = [
            &der(VERSION, &[&der(INTEGER, &[&[2]])]),
            &der(INTEGER, &[&[1], &offpath_os::random::<15>()]),
            &algorithm,
            &name,
            &der(SEQUENCE, &[&from, &until]),
            &name,
            &der(SEQUENCE, &[&key_type, &der(BITS, &[&[0], key.public_key().as_ref()])]),
            &der(EXTENSIONS, &[&der(SEQUENCE, &[&extension])]),
        ];
        let signed = der(SEQUENCE, &fields);
        let signature = der(BITS, &[&[0], key.sign(&random, &signed).map_err(failed)?.as_ref()]);
        let certificate = der(SEQUENCE, &[&signed, &algorithm, &signature]);

        let lines: String = certificate.chunks(48).map(|line| base64(line) + "\n").collect();
        let secret = PrivatePkcs8KeyDer::from(secret.as_ref().to_vec());
        let config = ServerConfig::builder_with_provider(crate::client::cryptography())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certificate.into()], secret.into())?;
        Ok(Self {
            pem: format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n"),
            acceptor: Arc::new(config).into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn base64_pads_as_rfc_4648_does() {
        let encoded = ["", "f", "fo", "foo", "foob"].map(|it| base64(it.as_bytes()));
        assert_eq!(encoded, ["", "Zg==", "Zm8=", "Zm9v", "Zm9vYg=="]);
        assert_eq!(base64(&[0xfb, 0xff]), "+/8=");
    }
}

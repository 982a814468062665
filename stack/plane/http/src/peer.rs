//! The other end of a connection, as its requests tell functions of it.

use std::net::IpAddr;

#[derive(Debug)]
pub struct Peer {
    address: Box<str>,
    is_proxy: bool,
}

impl Peer {
    pub(crate) const HEADER: &str = "X-Forwarded-For";

    /// Only one of `proxies` may say whom it speaks for.
    pub fn new(address: IpAddr, proxies: &[IpAddr]) -> Self {
        let address = address.to_canonical();
        let is_proxy = proxies.iter().any(|proxy| proxy.to_canonical() == address);
        Self { address: address.to_string().into(), is_proxy }
    }

    pub(crate) fn address(&self) -> &[u8] {
        self.address.as_bytes()
    }

    /// CGI and WSGI read `_` in a name as `-`.
    #[inline]
    pub(crate) fn would_forge(&self, header: &str) -> bool {
        let fold = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
        let is =
            |name: &&str| name.len() == header.len() && header.bytes().map(fold).eq(name.bytes());
        !self.is_proxy && ["forwarded", "x-forwarded-for", "x-real-ip"].iter().any(is)
    }
}

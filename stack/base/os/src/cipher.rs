//! Encrypts and authenticates the messages of one direction of a connection, in their order.

use std::{fmt, io};

use chacha20poly1305::aead::Aead;
use chacha20poly1305::{ChaCha20Poly1305, KeyInit, Nonce};

pub(crate) struct Cipher {
    key: ChaCha20Poly1305,
    /// Of the next message, and its nonce.
    pub number: u64,
}

impl Cipher {
    /// No other connection or direction may have the same key.
    pub fn new(key: [u8; 32]) -> Self {
        Self { key: ChaCha20Poly1305::new(&key.into()), number: 0 }
    }

    fn nonce(&self) -> Nonce {
        let mut nonce = Nonce::default();
        nonce[..8].copy_from_slice(&self.number.to_le_bytes());
        nonce
    }

    pub fn encrypt(&self, plain: &[u8]) -> Vec<u8> {
        self.key.encrypt(&self.nonce(), plain).expect("a message is short enough")
    }

    pub fn decrypt(&self, encrypted: &[u8]) -> io::Result<Vec<u8>> {
        let forged = |_| io::Error::other("a message was changed on its way, or has another key");
        self.key.decrypt(&self.nonce(), encrypted).map_err(forged)
    }
}

impl fmt::Debug for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Cipher").finish_non_exhaustive()
    }
}

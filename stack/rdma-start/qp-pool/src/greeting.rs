//! What a caller and a store tell each other as they connect, in RDMA CM's private data.
//!
//! Each proves the store's key over the caller's nonce. Numbers are little-endian.

use std::collections::{HashSet, VecDeque};
use std::net::SocketAddr;
use std::{env, io};

pub use offpath_control::ClusterKey as Key;
use offpath_control::Proof;
use offpath_control::STORE_KEY_VARIABLE;
use offpath_verbs::Remote;

const MAGIC: [u8; 4] = *b"OPS2";
/// How many greetings a store remembers, to refuse one that is repeated.
const REMEMBERED: usize = 1 << 18;

type Nonce = [u8; 16];

/// This process's, which the supervisor gives to every function that may use RDMA.
pub fn store_key() -> io::Result<Key> {
    let key = env::var(STORE_KEY_VARIABLE).map_err(
        |_| "is not set; give a store and its callers the same, from `openssl rand -hex 32`",
    );
    key.and_then(|it| it.parse())
        .map_err(|why| io::Error::other(format!("{STORE_KEY_VARIABLE} {why}")))
}

/// A caller's fields in this order, and then its proof.
#[derive(Clone, Copy)]
pub struct Greeting {
    pub mtu: u32,
    /// The sends that it wants room for. Zero leaves that to the store.
    pub slots: u32,
    nonce: Nonce,
}

/// `OPS2`, the store's fields in this order, and then its proof.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Welcome {
    pub key: u32,
    pub address: u64,
    pub length: u64,
    /// Of the store's end of the connection.
    pub mtu: u32,
}

impl Greeting {
    pub fn new(mtu: u32, slots: u32) -> Self {
        Self { mtu, slots, nonce: offpath_os::random() }
    }

    /// Its proof holds only at `store`, so another peer cannot pass it on.
    pub fn encode(&self, key: &Key, store: SocketAddr) -> Vec<u8> {
        let fields = [&self.mtu.to_le_bytes()[..], &self.slots.to_le_bytes(), &self.nonce].concat();
        let proof = key.prove(&format!("caller of {} {}", store.ip(), store.port()), &fields);
        [&fields[..], &proof.0].concat()
    }

    /// From the peer's answer. `None` if that is no store.
    pub fn welcome(&self, key: &Key, answer: &[u8]) -> io::Result<Option<Welcome>> {
        let Some((welcome, proof)) = Welcome::decode(answer) else { return Ok(None) };
        if welcome.proof(key, self) != proof {
            return Err(io::Error::other(format!("the store has another {STORE_KEY_VARIABLE}")));
        }
        Ok(Some(welcome))
    }

    /// For when a peer has refused it.
    pub fn hint() -> String {
        format!("if it is a store, give both sides the same {STORE_KEY_VARIABLE}")
    }

    fn decode(bytes: &[u8]) -> Option<(Self, Proof)> {
        let (mtu, rest) = bytes.split_first_chunk()?;
        let (slots, rest) = rest.split_first_chunk()?;
        let (nonce, rest) = rest.split_first_chunk()?;
        let [mtu, slots] = [*mtu, *slots].map(u32::from_le_bytes);
        Some((Self { mtu, slots, nonce: *nonce }, Proof(*rest.first_chunk()?)))
    }
}

impl Welcome {
    fn fields(self) -> Vec<u8> {
        let (key, mtu) = (self.key.to_le_bytes(), self.mtu.to_le_bytes());
        [&MAGIC[..], &key, &self.address.to_le_bytes(), &self.length.to_le_bytes(), &mtu].concat()
    }

    fn proof(self, key: &Key, greeting: &Greeting) -> Proof {
        key.prove("store", &[&greeting.nonce[..], &self.fields()].concat())
    }

    fn decode(answer: &[u8]) -> Option<(Self, Proof)> {
        let (key, rest) = answer.strip_prefix(&MAGIC)?.split_first_chunk()?;
        let (address, rest) = rest.split_first_chunk()?;
        let (length, rest) = rest.split_first_chunk()?;
        let (mtu, rest) = rest.split_first_chunk()?;
        let [key, mtu] = [*key, *mtu].map(u32::from_le_bytes);
        let [address, length] = [*address, *length].map(u64::from_le_bytes);
        Some((Self { key, address, length, mtu }, Proof(*rest.first_chunk()?)))
    }

    /// The store's first byte.
    pub fn remote(self) -> Remote {
        Remote { address: self.address, key: self.key }
    }
}

/// The store's side.
pub(crate) struct Admission {
    key: Key,
    address: SocketAddr,
    seen: HashSet<Nonce>,
    oldest_first: VecDeque<Nonce>,
}

impl Admission {
    pub fn new(key: Key, address: SocketAddr) -> Self {
        Self { key, address, seen: HashSet::new(), oldest_first: VecDeque::new() }
    }

    pub fn check(&mut self, bytes: &[u8]) -> io::Result<Greeting> {
        let is_proved = |(greeting, proof): &(Greeting, Proof)| {
            let genuine = Greeting::decode(&greeting.encode(&self.key, self.address));
            genuine.is_some_and(|it| it.1 == *proof)
        };
        let Some((greeting, _)) = Greeting::decode(bytes).filter(is_proved) else {
            return Err(io::Error::other(format!("it does not have this {STORE_KEY_VARIABLE}")));
        };
        if !self.seen.insert(greeting.nonce) {
            return Err(io::Error::other("it repeats another's greeting"));
        }
        self.oldest_first.push_back(greeting.nonce);
        if self.seen.len() > REMEMBERED {
            self.oldest_first.pop_front().inspect(|oldest| _ = self.seen.remove(oldest));
        }
        Ok(greeting)
    }

    pub fn answer(&self, greeting: &Greeting, welcome: Welcome) -> Vec<u8> {
        [&welcome.fields()[..], &welcome.proof(&self.key, greeting).0].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WELCOME: Welcome = Welcome { key: 7, address: 1 << 40, length: 1 << 33, mtu: 1024 };

    fn at(port: u16) -> SocketAddr {
        ([10, 0, 0, 1], port).into()
    }

    #[test]
    fn a_store_admits_a_greeting_that_is_for_it_and_has_its_key_once() {
        let (key, greeting) = (Key::generate(), Greeting::new(1024, 8));
        let mut store = Admission::new(key.clone(), at(1));
        for wrong in
            [greeting.encode(&Key::generate(), at(1)), greeting.encode(&key, at(2)), vec![0; 56]]
        {
            assert!(store.check(&wrong).is_err());
        }
        let bytes = greeting.encode(&key, at(1));
        assert_eq!(bytes.len(), offpath_verbs::cm::MAX_GREETING);
        assert_eq!(store.check(&bytes).map(|it| (it.mtu, it.slots)).unwrap(), (1024, 8));
        assert!(store.check(&bytes).is_err());
    }

    #[test]
    fn a_caller_takes_only_a_welcome_that_proves_the_key_for_its_own_greeting() {
        let (key, greeting) = (Key::generate(), Greeting::new(1024, 0));
        let padded =
            [Admission::new(key.clone(), at(1)).answer(&greeting, WELCOME), vec![0; 99]].concat();
        assert_eq!(greeting.welcome(&key, &padded).unwrap(), Some(WELCOME));
        assert!(greeting.welcome(&Key::generate(), &padded).is_err());
        assert!(Greeting::new(1024, 0).welcome(&key, &padded).is_err());
        assert_eq!(greeting.welcome(&key, &[0; 196]).unwrap(), None);
    }
}

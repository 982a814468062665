//! A file of bearer tokens: one a line, with blank lines and `#` comments.

use offpath_http::bearer::is_token;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

/// Each request is compared with all of them.
const MAX_TOKENS: usize = 1024;
const SHORTEST: usize = 16;
const CURE: &str = "make one with `openssl rand -hex 32`";

/// Digests have one length, so a comparison does not even tell how long a token is.
pub struct Tokens(Vec<[u64; 4]>);

fn digest(token: &[u8]) -> [u64; 4] {
    let bytes = Sha256::digest(token);
    std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word]))
}

impl Tokens {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let mut digests = Vec::new();
        for (number, line) in (1..).zip(text.lines()) {
            let token = line.split_once('#').map_or(line, |(token, _)| token).trim().as_bytes();
            if token.is_empty() {
                continue;
            } else if !is_token(token) {
                return Err(format!(
                    "line {number} is not one token of letters, digits and `-._~+/`, with `=` \
                     only at its end; {CURE}"
                ));
            } else if token.len() < SHORTEST {
                return Err(format!(
                    "the token on line {number} has fewer than {SHORTEST} characters and could \
                     be guessed; {CURE}"
                ));
            } else if digests.len() == MAX_TOKENS {
                return Err(format!("has more than {MAX_TOKENS} tokens; remove those not in use"));
            }
            digests.push(digest(token));
        }
        if digests.is_empty() {
            return Err(format!("has no token, so nobody could use its route; {CURE}"));
        }
        Ok(Self(digests))
    }

    /// Takes the same time whichever token matches, and however much of one.
    pub fn accepts(&self, token: &[u8]) -> bool {
        let offered = digest(token);
        self.0.iter().fold(Choice::from(0), |found, known| found | known.ct_eq(&offered)).into()
    }
}

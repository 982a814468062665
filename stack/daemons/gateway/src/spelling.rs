//! The spellings of a path that some server takes for the same one.
//!
//! A function decides for itself what `/%61dmin`, `//admin` and `/Admin;x` mean, so a route's guard
//! has to hold for all that any of them could mean.

use std::borrow::Cow;

use percent_encoding::percent_decode;

/// A proxy, a framework and a handler may each decode once.
const MOST_DECODINGS: usize = 3;

/// A path that could lead anywhere: what it means depends on whether `..` is resolved before or
/// after decoding, or on how often it is decoded.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Unclear;

/// Writes the one form of all the spellings of `path`, which starts and ends with `/`.
pub(crate) fn fold(path: &str, folded: &mut Vec<u8>) -> Result<(), Unclear> {
    fold_decoded(path.as_bytes(), MOST_DECODINGS, folded)
}

fn fold_decoded(path: &[u8], decodings: usize, folded: &mut Vec<u8>) -> Result<(), Unclear> {
    if let Cow::Owned(decoded) = percent_decode(path).into() {
        return fold_decoded(&decoded, decodings.checked_sub(1).ok_or(Unclear)?, folded);
    }
    folded.clear();
    folded.push(b'/');
    let mut has_ended = false;
    for segment in path.split(|byte| b"/\\".contains(byte)) {
        let name = segment.split(|byte| b";?#\0".contains(byte)).next().unwrap_or_default();
        match name.trim_ascii() {
            b".." => return Err(Unclear),
            b"" | b"." => {}
            _ if has_ended => {}
            name => folded.extend(name.iter().map(u8::to_ascii_lowercase).chain(*b"/")),
        }
        has_ended |= segment.iter().any(|byte| b"?#\0".contains(byte));
    }
    Ok(())
}

/// A route's `path`, for folded paths.
#[derive(PartialEq, Eq)]
pub(crate) struct Pattern {
    stem: Vec<u8>,
    is_prefix: bool,
}

impl Pattern {
    pub fn new(path: &str) -> Self {
        let (written, mut stem) = (path.strip_suffix('*'), Vec::new());
        // One that is unclear keeps what comes before the `..`, and so guards more.
        let is_clear = fold(written.unwrap_or(path), &mut stem).is_ok();
        if is_clear && written.is_some_and(|it| !it.ends_with('/')) {
            stem.pop();
        }
        Self { stem, is_prefix: written.is_some() || !is_clear }
    }

    pub fn covers(&self, folded: &[u8]) -> bool {
        if self.is_prefix { folded.starts_with(&self.stem) } else { folded == self.stem }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covers(pattern: &str, path: &str) -> Result<bool, Unclear> {
        let mut folded = Vec::new();
        fold(path, &mut folded).map(|()| Pattern::new(pattern).covers(&folded))
    }

    #[test]
    fn every_spelling_of_a_path_is_covered() {
        let spellings = "/a/key /%61/key /%2561/key //a//key/ /A/KEY /./a/%2e/key /a%2Fkey /a\\key \
            /a;v=1/key;x /;/a/key /a/key#x/y /a/key%3Fx /a/key%00.png /a/key%20";
        for path in spellings.split_whitespace() {
            for pattern in ["/a/key", "/a/key/", "/a/*", "/a/k*", "/a/key/*", "/%41/*", "/*"] {
                assert_eq!(covers(pattern, path), Ok(true), "{pattern} {path}");
            }
        }
    }

    #[test]
    fn other_paths_are_not() {
        for path in ["/", "/ab/key", "/b/a/key", "/a.key", "/a%/key", "/.../a/key", "/b#/a/key"] {
            for pattern in ["/a/key", "/a/*"] {
                assert_eq!(covers(pattern, path), Ok(false), "{pattern} {path}");
            }
        }
        assert_eq!(covers("/a/key", "/a/key/x"), Ok(false));
    }

    #[test]
    fn a_path_that_climbs_or_is_encoded_without_end_is_unclear() {
        for path in ["/b/../a", "/b/%2e%2E/a", "/b%2f..%2fa", "/b/..;/a", "/b#/../a", "/%25252561"]
        {
            assert_eq!(covers("/a/*", path), Err(Unclear), "{path}");
        }
    }
}

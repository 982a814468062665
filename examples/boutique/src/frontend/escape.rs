//! HTML escaping that looks at eight bytes at a time. Byte by byte, it was a quarter of the frontend's
//! instructions, though almost no text has anything to escape.

use std::fmt::{self, Write};

use askama::filters::Escaper;

#[derive(Clone, Copy)]
pub struct Html;

/// Whether any of eight bytes is one of `"&'<>`.
fn has_special(bytes: [u8; 8]) -> bool {
    const EACH: u64 = u64::MAX / 0xff;
    let word = u64::from_ne_bytes(bytes);
    // Subtracting one sets the top bit of a byte that was zero. Setting one bit beforehand maps `&`
    // to `'`, and `<` to `>`.
    let zeros = [(0, b'"'), (1, b'\''), (2, b'>')]
        .map(|(bit, byte)| (word | (EACH * bit)) ^ (EACH * u64::from(byte)))
        .map(|differences| differences.wrapping_sub(EACH) & !differences);
    (zeros[0] | zeros[1] | zeros[2]) & (EACH << 7) != 0
}

fn needs_escaping(text: &[u8]) -> bool {
    match (text.last_chunk(), text.first_chunk::<4>().zip(text.last_chunk::<4>())) {
        (Some(last), _) => {
            has_special(*last) || text.as_chunks().0.iter().any(|it| has_special(*it))
        }
        (_, Some((&[a, b, c, d], &[e, f, g, h]))) => has_special([a, b, c, d, e, f, g, h]),
        _ => text.iter().any(|byte| b"\"&'<>".contains(byte)),
    }
}

impl Escaper for Html {
    #[inline]
    fn write_escaped_str<W: Write>(&self, mut out: W, text: &str) -> fmt::Result {
        if needs_escaping(text.as_bytes()) {
            return askama::filters::Html.write_escaped_str(out, text);
        }
        out.write_str(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_special_character_is_found_at_every_place() {
        for special in ['"', '&', '\'', '<', '>'] {
            for (before, after) in (0..40).flat_map(|before| (0..20).map(move |it| (before, it))) {
                let text = format!("{}{special}{}", "a".repeat(before), "b".repeat(after));
                let mut escaped = String::new();
                Html.write_escaped_str(&mut escaped, &text).unwrap();
                assert_eq!(escaped, text.replace(special, &format!("&#{};", special as u32)));
            }
        }
    }
}

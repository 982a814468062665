//! Text as people save it: UTF-8, or UTF-16 with a byte-order mark, with any line ends.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;

/// The text with `\n` as its line end, or else what comes before the first byte that is not text.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    match text.split_once(char::REPLACEMENT_CHARACTER).filter(|_| has_errors) {
        Some((before, _)) => Err(before.into()),
        None => Ok(text),
    }
}

/// All of `source`, which may have at most `limit` bytes.
pub fn read(source: impl Read, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if source.take(limit.saturating_add(1)).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::new(ErrorKind::FileTooLarge, format!("it is over {limit} bytes")));
    }
    let not_text =
        |_| io::Error::new(ErrorKind::InvalidData, "it is not UTF-8 text; save it as that");
    decode(&bytes).map_err(not_text)
}

/// The same for a file, where `-` is standard input.
pub fn read_file(file: &Path, limit: u64) -> io::Result<String> {
    if file == "-" { read(io::stdin(), limit) } else { read(File::open(file)?, limit) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_save_a_text_reads_alike() {
        let units = || "\u{feff}é\r\nb\r".encode_utf16();
        let little = Vec::from_iter(units().flat_map(u16::to_le_bytes));
        let big = Vec::from_iter(units().flat_map(u16::to_be_bytes));
        for saved in ["é\nb\n".as_bytes(), "\u{feff}é\r\nb\r\n".as_bytes(), &little, &big] {
            assert_eq!(read(saved, 64).unwrap(), "é\nb\n");
        }
    }

    #[test]
    fn other_bytes_and_long_files_are_refused() {
        assert_eq!(decode(b"a\r\ncaf\xe9!"), Err("a\ncaf".into()));
        assert_eq!(read(&b"12345"[..], 4).unwrap_err().kind(), ErrorKind::FileTooLarge);
    }
}

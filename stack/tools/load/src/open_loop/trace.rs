//! A file of arrival times, as people and spreadsheets write it: one number of seconds on a line.

use anyhow::{Context, Result, anyhow, bail, ensure};
use offpath_os::clock::Nanos;

use crate::workload::Seconds;

/// How much of a bad line is shown.
const EXCERPT: usize = 40;
/// A heading with one of these words says that its column is not what a trace holds.
const OTHER_QUANTITIES: &str = "ms msec millis millisecond us usec µs μs micros microsecond ns \
    nsec nanos nanosecond min minute hour gap delta interval interarrival iat";

/// The times, of which there is at least one, in order.
pub fn parse(bytes: &[u8]) -> Result<Vec<Nanos>> {
    let text = offpath_os::text::decode(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.context("it is not UTF-8 text; save it as that")?;
    let mut times = Vec::new();
    for (line, number) in text.lines().zip(1..) {
        let time = read_line(line, times.last().copied()).with_context(|| {
            format!("line {number}, {:?}", String::from_iter(line.chars().take(EXCERPT)))
        })?;
        times.extend(time);
    }
    ensure!(!times.is_empty(), "it has no times; give one on each line, in seconds, such as 0.25");
    Ok(times)
}

fn read_line(line: &str, previous: Option<Nanos>) -> Result<Option<Nanos>> {
    // A spreadsheet pads a row with separators, and may quote its cells.
    let is_padding = |it: char| it.is_whitespace() || matches!(it, ';' | '"');
    let cell = line.trim_start_matches(is_padding);
    let cell = cell.trim_end_matches(|it| is_padding(it) || it == ',');
    ensure!(!is_missing_value(cell), "its time is missing; give one, or delete the line");
    if cell.is_empty() || cell.starts_with('#') {
        return Ok(None);
    }
    let Ok(seconds) = cell.parse::<f64>() else {
        if previous.is_none() && is_heading(cell) {
            return check_heading(cell).map(|()| None);
        }
        ensure!(
            !cell.contains(','),
            "its comma could mark decimals, thousands or a second column; write one number with \
             a decimal point, such as 1234.5"
        );
        bail!("it is not one number of seconds, such as 0.25");
    };
    let Seconds(time) = Seconds::try_from(seconds)
        .map_err(|cause| anyhow!("{cause}; count from the start of the run"))?;
    ensure!(
        previous <= Some(time),
        "it is earlier than the time before it; give times since the start in order, not gaps"
    );
    Ok(Some(time))
}

/// Such as `n/a` or a spreadsheet's `#REF!`, which look like a heading and a comment.
fn is_missing_value(cell: &str) -> bool {
    let is_error = cell.starts_with('#') && cell.ends_with(['!', '?']) && !cell.contains(' ');
    is_error || ["#n/a", "n/a", "na", "null", "none"].iter().any(|it| cell.eq_ignore_ascii_case(it))
}

/// A mistyped first time, such as `O.5` or `about 2`, must not pass for one.
fn is_heading(cell: &str) -> bool {
    let letters = cell.chars().filter(|it| it.is_alphabetic()).count();
    let ends_in_number = cell.rsplit(' ').next().is_some_and(|word| word.parse::<f64>().is_ok());
    cell.starts_with(char::is_alphabetic)
        && !ends_in_number
        && (letters > 1 || !cell.contains(char::is_numeric))
}

fn check_heading(cell: &str) -> Result<()> {
    for word in cell.to_lowercase().split(|it: char| !it.is_alphabetic()) {
        let is_named = |other| word == other || word.strip_suffix('s') == Some(other);
        ensure!(
            !OTHER_QUANTITIES.split(' ').any(is_named),
            "the heading says `{word}`, but a trace holds seconds since the start; convert the \
             times, or start the line with # if they are that already"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use offpath_os::clock::MILLISECOND;

    use super::*;

    #[test]
    fn a_trace_reads_the_same_however_it_was_saved() {
        for text in [
            "0\n0.25\n0.25\n1.5\n",
            "\u{feff}0\r\n0.25\r\n0.25\r\n1.5",
            "0\r0.25\r0.25\r1.5\r",
            "Arrivals of 3 May\n\ntime (s)\n0.0\n\n .250\t\n# a burst\n2.5E-01\n+1.5\n\n",
            "\"t\",\n\"0\",\n,\n\"0.25\";;\n0.25,,\n1.5\n",
        ] {
            let times = [0, 250, 250, 1500].map(|it| it * MILLISECOND);
            assert_eq!(parse(text.as_bytes()).unwrap(), times, "{text:?}");
        }
    }

    #[test]
    fn what_could_be_misread_is_refused_by_its_line() {
        for (text, cause) in [
            ("0\r\n\r\n1,500\r\n", "line 3, \"1,500\": its comma"),
            (",5", "line 1, \",5\": its comma"),
            ("0;1", "line 1, \"0;1\": it is not one number"),
            ("1 500", "it is not one number"),
            ("O.5\n1", "line 1, \"O.5\": it is not one number"),
            ("0\ntotal\n", "line 2, \"total\": it is not one number"),
            ("time\nabout 2\n3", "line 2, \"about 2\": it is not one number"),
            ("time\nn/a\n3", "line 2, \"n/a\": its time is missing"),
            ("1\n#REF!\n3", "its time is missing"),
            ("time_ms\n5", "the heading says `ms`"),
            ("Gaps\n5", "the heading says `gaps`"),
            ("0.2\n0.1", "line 2, \"0.1\": it is earlier"),
            ("-1", "-1 is not a time from 0 to 3600"),
            ("NaN\n1", "NaN is not a time"),
            ("1700000000.5", "count from the start"),
            ("time\n\n", "it has no times"),
            ("1\0\n\0", "not UTF-8"),
        ] {
            let error = format!("{:#}", parse(text.as_bytes()).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}

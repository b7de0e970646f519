//! Reads the `key=value` lines of a configuration file, however an editor saved it.

use std::borrow::Cow;

use crate::error::Origin;
use crate::{Error, Settings};

/// The largest configuration file that is read.
pub const FILE_BYTES_MAX: usize = 1 << 20;

pub(crate) struct Line {
    pub(crate) origin: Origin,
    pub(crate) key: String,
    pub(crate) value: String,
}

/// Gives each setting, or the error of a line that is neither a setting nor a comment.
pub(crate) fn parse(name: &str, bytes: &[u8]) -> Vec<Result<Line, Error>> {
    let origin = |index: usize| Origin::File { name: name.to_owned(), line: index + 1 };
    if bytes.len() > FILE_BYTES_MAX {
        let problem = format!("a configuration file may have at most {FILE_BYTES_MAX} bytes");
        return vec![Err(Error::at(origin(0), problem))];
    }
    let text = decode(bytes).replace("\r\n", "\n");
    // A byte-order mark can stand in the middle of a file that was joined from several.
    let is_blank = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}' | '\u{1a}');
    let mut physical = text.split(['\n', '\r']).map(|line| line.trim_matches(is_blank)).enumerate();
    let mut lines = Vec::new();
    while let Some((index, first)) = physical.next() {
        if first.is_empty() || first.starts_with(['#', '!', ';']) {
            continue;
        }
        let mut whole = String::new();
        let mut last = first;
        while (last.len() - last.trim_end_matches('\\').len()) % 2 == 1 {
            whole.push_str(&last[..last.len() - 1]);
            last = physical.next().map_or("", |(_, next)| next);
        }
        whole.push_str(last);
        // The line is not quoted in the error, as it may be a stray piece of a secret.
        lines.push(match split(&whole) {
            Some((key, value)) => {
                Ok(Line { origin: origin(index), key: key.to_owned(), value: unescape(without_comment(value)) })
            }
            None => Err(Error::at(origin(index), "expected key=value or a # comment")),
        });
    }
    lines
}

/// Decodes UTF-8, UTF-16 with a byte-order mark, or else Latin-1, which is what Java reads such files as.
fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = rest.as_chunks().0.iter().copied().map(unit).collect();
        Cow::Owned(String::from_utf16_lossy(&units))
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => str::from_utf8(bytes).map_or_else(|_| bytes.iter().copied().map(char::from).collect(), Cow::Borrowed),
    }
}

/// Java also takes `key: value` and `key value`. The last counts only for a known key, or any prose would pass.
fn split(line: &str) -> Option<(&str, &str)> {
    let end = line.find(|c: char| c == '=' || c == ':' || c.is_whitespace())?;
    let key = unquote(&line[..end]);
    let rest = line[end..].trim_start();
    if key.is_empty() || !key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)) {
        return None;
    }
    match rest.strip_prefix(['=', ':']) {
        Some(value) => Some((key, value)),
        None => Settings::find(key).map(|_| (key, rest)),
    }
}

/// Drops a comment, which starts at a `#` after a blank, and the quotes around a whole value.
fn without_comment(value: &str) -> &str {
    let is_comment = |rest: &str| rest.starts_with(char::is_whitespace) && rest.trim_start().starts_with('#');
    let trimmed = value.trim();
    for quote in ['"', '\''] {
        if let Some((inside, rest)) = trimmed.strip_prefix(quote).and_then(|rest| rest.split_once(quote))
            && (rest.is_empty() || is_comment(rest))
        {
            return inside;
        }
    }
    let comment = value.match_indices('#').find(|(at, _)| value[..*at].ends_with(char::is_whitespace));
    comment.map_or(trimmed, |(at, _)| value[..at].trim())
}

pub(crate) fn unquote(text: &str) -> &str {
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}

/// Undoes what Java's `Properties.store` escapes. Any other backslash stays, so that Windows paths work.
fn unescape(value: &str) -> String {
    let mut out = String::with_capacity(value.len());
    let mut rest = value;
    while let Some((before, after)) = rest.split_once('\\') {
        out.push_str(before);
        let coded = || char::from_u32(u32::from_str_radix(after.strip_prefix('u')?.get(..4)?, 16).ok()?);
        let (c, length) = match after.chars().next() {
            Some(c @ ('\\' | ':' | '=' | '#' | '!' | ' ')) => (c, 1),
            _ => coded().map_or(('\\', 0), |c| (c, 5)),
        };
        out.push(c);
        rest = &after[length..];
    }
    out + rest
}

//! The patterns of pattern subscriptions, and the hash by which a client tells that it has a list already.

use names::TopicName;
use regex::{Regex, RegexBuilder};
use settings::Settings;

use crate::end::Refusal;

/// The sizes that a compiled pattern is tried in, since the regex crate does not tell how large one is. A pattern that
/// fits none is refused. Matching takes time linear in the name, whatever the pattern.
const COMPILED_BYTES: [usize; 4] = [4 << 10, 16 << 10, 128 << 10, 1 << 20];

/// Matches a whole name, without its domain or its partition.
pub(crate) struct Pattern {
    regex: Regex,
    /// About how much memory it takes, with the caches that matching fills.
    pub(crate) memory_bytes: usize,
}

impl Pattern {
    pub(crate) fn new(pattern: &str, settings: &Settings) -> Result<Self, Refusal> {
        let limit = settings.subscription_pattern_max_length;
        if !settings.enable_broker_side_subscription_pattern_evaluation {
            return Err(Refusal::not_allowed("Evaluating subscription patterns is disabled"));
        } else if pattern.len() > limit {
            return Err(Refusal::not_allowed(format!("Pattern longer than maximum: {limit}")));
        }
        let pattern = unquote(pattern);
        let pattern = pattern.split_once("://").map_or(&*pattern, |(_, rest)| rest);
        let mut builder = RegexBuilder::new(&format!("^(?:{pattern})$"));
        let mut build = |bytes: usize| {
            let regex = builder.size_limit(bytes).dfa_size_limit(bytes).build()?;
            Ok(Self { regex, memory_bytes: 4 * bytes })
        };
        let [smaller @ .., largest] = COMPILED_BYTES;
        let built = smaller.into_iter().find_map(|bytes| build(bytes).ok()).map_or_else(|| build(largest), Ok);
        built.map_err(|error: regex::Error| Refusal::not_allowed(format!("The pattern cannot be used: {error}")))
    }

    pub(crate) fn matches(&self, name: &TopicName) -> bool {
        name.base().as_str().split_once("://").is_some_and(|(_, path)| self.regex.is_match(path))
    }
}

/// Spells out the `\Q...\E` of Java's `Pattern.quote`, which the regex crate lacks.
fn unquote(mut pattern: &str) -> String {
    let mut plain = String::new();
    while let Some((before, after)) = pattern.split_once('\\') {
        plain += before;
        if let Some(quoted) = after.strip_prefix('Q') {
            let (text, rest) = quoted.split_once("\\E").unwrap_or((quoted, ""));
            plain += &regex::escape(text);
            pattern = rest;
        } else {
            let mut escaped = after.chars();
            plain.extend(['\\'].into_iter().chain(escaped.next()));
            pattern = escaped.as_str();
        }
    }
    plain + pattern
}

/// The hash is Pulsar's: the CRC-32C of the sorted names between commas, in hexadecimal with the low byte first.
pub(crate) fn hash<'a>(sorted: impl IntoIterator<Item = &'a TopicName>) -> String {
    let add = |sum, (index, name): (usize, &TopicName)| {
        crc32c::crc32c_append(if index > 0 { crc32c::crc32c_append(sum, b",") } else { sum }, name.as_str().as_bytes())
    };
    format!("{:08x}", sorted.into_iter().enumerate().fold(0, add).swap_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matching(pattern: &str) -> Result<Vec<&'static str>, String> {
        let pattern = Pattern::new(pattern, &Settings::default()).map_err(|refusal| refusal.text)?;
        let names = ["a.b", "axb", "a.b-partition-3", "a.bc", "non-persistent://public/default/a.b"];
        Ok(names.into_iter().filter(|name| pattern.matches(&name.parse().unwrap())).collect())
    }

    #[test]
    fn a_pattern_matches_whole_names_without_domain_or_partition() {
        let exact = vec!["a.b", "a.b-partition-3", "non-persistent://public/default/a.b"];
        assert_eq!(matching(r"persistent://public/default/a\.b"), Ok(exact.clone()));
        assert_eq!(matching(r"\Qpersistent://public/default/a.\Eb"), Ok(exact));
        assert_eq!(matching(r"public/default/a\\Q|public/default/ax."), Ok(vec!["axb"]));
    }

    #[test]
    fn a_costly_or_long_pattern_is_refused() {
        assert!(matching("((a{100}){100}){100}").unwrap_err().contains("size limit"));
        assert!(matching(&"a".repeat(1001)).unwrap_err().contains("longer than maximum"));
    }
}

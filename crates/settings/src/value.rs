//! The types of settings' values, from text and back to it.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;

/// A value as a configuration file spells it. An error says what was expected, and never quotes the text.
pub(crate) trait Value: Sized {
    /// Whether an empty value means "none". For other types it means the default.
    const MAY_BE_EMPTY: bool = false;
    const SECRET: bool = false;
    fn parse(text: &str) -> Result<Self, String>;
    fn show(&self) -> String;
}

/// Any value of the type.
pub(crate) fn any<T: Value>(text: &str) -> Result<T, String> {
    T::parse(text)
}

/// A limit that Pulsar switches off with zero or any negative number. Both become 0.
pub(crate) fn limit<T: Value + Default>(text: &str) -> Result<T, String> {
    if text.parse::<i64>().is_ok_and(|number| number < 0) { Ok(T::default()) } else { T::parse(text) }
}

/// A number in a range.
pub(crate) fn within<T: Value + PartialOrd>(range: RangeInclusive<T>) -> impl Fn(&str) -> Result<T, String> {
    move |text| {
        let value = T::parse(text).ok().filter(|value| range.contains(value));
        value.ok_or_else(|| format!("expected a whole number from {} to {}", range.start().show(), range.end().show()))
    }
}

/// A host name or an IP address, without brackets.
pub(crate) fn host(text: &str) -> Result<String, String> {
    let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    let is_name =
        (1..=253).contains(&bare.len()) && bare.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    if is_name || bare.parse::<std::net::Ipv6Addr>().is_ok() {
        Ok(bare.to_owned())
    } else {
        Err("expected a host name or an IP address, with no scheme or port".into())
    }
}

pub(crate) fn optional_host(text: &str) -> Result<Option<String>, String> {
    (!text.is_empty()).then(|| host(text)).transpose()
}

macro_rules! whole_numbers {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn parse(text: &str) -> Result<Self, String> {
                text.parse().map_err(|_| format!("expected a whole number from {} to {}", Self::MIN, Self::MAX))
            }
            fn show(&self) -> String {
                self.to_string()
            }
        }
    )*};
}
whole_numbers!(u16, u32, u64, usize, i64);

impl Value for f64 {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
            .ok()
            .filter(|number: &f64| number.is_finite())
            .ok_or_else(|| "expected a number such as 1.5".into())
    }
    fn show(&self) -> String {
        self.to_string()
    }
}

impl Value for bool {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err("expected true or false".into()),
        }
    }
    fn show(&self) -> String {
        self.to_string()
    }
}

impl Value for String {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.to_owned())
    }
    fn show(&self) -> String {
        self.clone()
    }
}

impl Value for PathBuf {
    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.strip_prefix("file://").unwrap_or(text).into())
    }
    fn show(&self) -> String {
        self.display().to_string()
    }
}

impl<T: Value> Value for Option<T> {
    const MAY_BE_EMPTY: bool = true;
    const SECRET: bool = T::SECRET;
    fn parse(text: &str) -> Result<Self, String> {
        (!text.is_empty()).then(|| T::parse(text)).transpose()
    }
    fn show(&self) -> String {
        self.as_ref().map(T::show).unwrap_or_default()
    }
}

impl<T: Value> Value for Vec<T> {
    const MAY_BE_EMPTY: bool = true;
    fn parse(text: &str) -> Result<Self, String> {
        // Pulsar's comments show lists in brackets, and people copy that.
        let text = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        let items = text.split(',').map(|item| crate::file::unquote(item.trim()));
        items.filter(|item| !item.is_empty()).map(T::parse).collect()
    }
    fn show(&self) -> String {
        self.iter().map(T::show).collect::<Vec<_>>().join(",")
    }
}

/// Text that must stay out of logs, errors and admin replies.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// Wraps the text.
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// The text itself.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.show())
    }
}

impl Value for Secret {
    const SECRET: bool = true;
    fn parse(text: &str) -> Result<Self, String> {
        Ok(Self::new(text))
    }
    fn show(&self) -> String {
        "********".into()
    }
}

/// One entry of `advertisedListeners`: `name:scheme://host:port`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listener {
    /// What a client asks for in its lookup.
    pub name: String,
    /// `pulsar`, `pulsar+ssl`, `http` or `https`.
    pub scheme: &'static str,
    /// The whole address, such as `pulsar://example.com:6650`.
    pub url: String,
}

impl Value for Listener {
    fn parse(text: &str) -> Result<Self, String> {
        let parts = || {
            let (name, url) = text.split_once(':')?;
            let (scheme, address) = url.trim().split_once("://")?;
            let scheme =
                ["pulsar", "pulsar+ssl", "http", "https"].into_iter().find(|s| s.eq_ignore_ascii_case(scheme))?;
            let address = address.trim_end_matches('/');
            let name = name.trim();
            let (host_name, port) = address.rsplit_once(':')?;
            let is_valid =
                !name.is_empty() && host(host_name).is_ok() && port.parse::<u16>().is_ok_and(|port| port > 0);
            is_valid.then(|| Self { name: name.to_owned(), scheme, url: format!("{scheme}://{address}") })
        };
        parts().ok_or_else(|| "expected entries like outside:pulsar://example.com:6650".into())
    }
    fn show(&self) -> String {
        format!("{}:{}", self.name, self.url)
    }
}

/// Letters and digits only, in lower case, so that `Non_Partitioned` and `non-partitioned` are the same word.
pub(crate) fn folded(text: &str) -> impl Iterator<Item = char> {
    text.chars().filter(|c| !matches!(c, '-' | '_' | '.')).map(|c| c.to_ascii_lowercase())
}

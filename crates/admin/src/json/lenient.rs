//! Reads JSON as forgivingly as Pulsar does.
//!
//! A number or a boolean may come in quotes, and text may come without them. A fraction is cut to an integer, a null field
//! counts as absent, and the name of an enum's variant may be in any letter case.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::Deserialize;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde_json::value::RawValue;
use serde_json::{Number, Value};

use crate::refusal::{self, Refusal};

/// The longest list or object that is given to a type which takes any JSON, since such a type builds a tree of it.
const UNTYPED_BYTES_MAX: usize = 1024;

/// A body, or a part of one, as the text that was sent.
#[derive(Clone, Copy)]
pub(crate) struct Json<'a> {
    text: &'a str,
    /// Whether a field of this object that holds an empty text counts as absent.
    skips_empty_texts: bool,
}

/// The fields of an object. One that is absent reads as null.
#[derive(Default)]
pub(crate) struct Fields<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    pub(crate) fn get(&self, name: &str) -> Json<'a> {
        self.0.get(name).map_or(Json::NULL, |raw| Json::trusted(raw.get()))
    }
}

impl<'a> Json<'a> {
    pub(crate) const NULL: Self = Self::trusted("null");

    /// `text` must have been measured, or be the broker's own, and have no space around it.
    pub(crate) const fn trusted(text: &'a str) -> Self {
        Self { text, skips_empty_texts: false }
    }

    pub(crate) fn without_empty_texts(self) -> Self {
        Self { skips_empty_texts: true, ..self }
    }

    /// Reads it as a `T`. `what` names it in the refusal.
    pub(crate) fn read<T: DeserializeOwned>(self, what: &str) -> refusal::Result<T> {
        T::deserialize(self).map_err(|error| Refusal::bad_request(format_args!("Cannot deserialize {what}: {error}")))
    }

    pub(crate) fn is_null(self) -> bool {
        self.text == "null"
    }

    pub(crate) fn is_object(self) -> bool {
        self.text.starts_with('{')
    }

    fn is_list(self) -> bool {
        self.text.starts_with('[')
    }

    /// Whether it is null, or a text, list or object with nothing in it.
    pub(crate) fn is_empty(self) -> bool {
        let is_hollow = || self.text[1..].trim_ascii_start().len() == 1;
        self.is_null() || self.text == r#""""# || ((self.is_list() || self.is_object()) && is_hollow())
    }

    /// Its value, unless it is a list or an object.
    pub(crate) fn scalar(self) -> Option<Value> {
        if self.is_list() || self.is_object() { None } else { serde_json::from_str(self.text).ok() }
    }

    /// Whether it is this scalar.
    pub(crate) fn is(self, value: impl Into<Value>) -> bool {
        self.scalar() == Some(value.into())
    }

    /// Anything but an object has no fields.
    pub(crate) fn fields(self) -> Fields<'a> {
        if self.is_object() { Fields(self.parse().unwrap_or_default()) } else { Fields::default() }
    }

    fn parse<T: Deserialize<'a>>(self) -> Result<T, Error> {
        serde_json::from_str(self.text).map_err(de::Error::custom)
    }

    /// Its value, if it is a number with or without quotes.
    fn number(self) -> Option<Number> {
        match self.scalar()? {
            Value::Number(number) => Some(number),
            Value::String(text) => text.trim().parse().ok(),
            _ => None,
        }
    }

    fn visit_float<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.number() {
            Some(number) => visit_number(&number, visitor),
            None => self.visit_as_sent(visitor),
        }
    }

    fn visit_integer<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.number().filter(Number::is_f64).and_then(|number| number.as_f64()) {
            Some(float) if float.abs() < 2f64.powi(63) => visitor.visit_i64(float as i64),
            _ => self.visit_float(visitor),
        }
    }

    fn visit_text<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.scalar() {
            Some(Value::String(text)) => visitor.visit_string(text),
            Some(value @ (Value::Number(_) | Value::Bool(_))) => visitor.visit_string(value.to_string()),
            _ => self.visit_as_sent(visitor),
        }
    }

    fn visit_as_sent<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.is_list() {
            let items = self.parse::<Vec<&RawValue>>()?.into_iter().map(|item| Json::trusted(item.get()));
            return SeqDeserializer::new(items).deserialize_any(visitor);
        }
        if self.is_object() {
            let fields = self.parse::<BTreeMap<String, &RawValue>>()?.into_iter();
            let is_absent = |value: Json<'_>| value.is_null() || (self.skips_empty_texts && value.text == r#""""#);
            let fields = fields.map(|(key, value)| (key, Json::trusted(value.get())));
            return MapDeserializer::new(fields.filter(|(_, value)| !is_absent(*value))).deserialize_any(visitor);
        }
        match self.parse()? {
            Value::Bool(value) => visitor.visit_bool(value),
            Value::Number(number) => visit_number(&number, visitor),
            Value::String(text) => visitor.visit_string(text),
            _ => visitor.visit_unit(),
        }
    }
}

impl Display for Json<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.text)
    }
}

fn visit_number<'a, V: Visitor<'a>>(number: &Number, visitor: V) -> Result<V::Value, Error> {
    number.deserialize_any(visitor).map_err(de::Error::custom)
}

/// Unlike the error of `serde_json`, this one does not copy the whole of a long text that it quotes.
#[derive(Debug)]
pub(crate) struct Error(String);

impl de::Error for Error {
    fn custom<T: Display>(message: T) -> Self {
        Self(refusal::excerpt(message))
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

impl<'a> IntoDeserializer<'a, Error> for Json<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! forward {
    ($how:ident: $($method:ident)*) => {$(
        fn $method<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
            self.$how(visitor)
        }
    )*};
}

impl<'a> Deserializer<'a> for Json<'a> {
    type Error = Error;

    forward!(visit_integer: deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64);
    forward!(visit_integer: deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    forward!(visit_float: deserialize_f32 deserialize_f64);
    forward!(visit_text: deserialize_str deserialize_string);
    forward!(visit_as_sent: deserialize_seq deserialize_map);

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if (self.is_list() || self.is_object()) && self.text.len() > UNTYPED_BYTES_MAX {
            return Err(de::Error::custom("expected a single value, not a list or an object"));
        }
        self.visit_as_sent(visitor)
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_bool<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.scalar() {
            Some(Value::String(text)) if text.trim().eq_ignore_ascii_case("true") => visitor.visit_bool(true),
            Some(Value::String(text)) if text.trim().eq_ignore_ascii_case("false") => visitor.visit_bool(false),
            Some(Value::Number(number)) => visitor.visit_bool(number.as_f64() != Some(0.0)),
            _ => self.visit_as_sent(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &'static str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        // Serde would fill a struct from a list, by position.
        if self.is_list() {
            return Err(de::Error::invalid_type(de::Unexpected::Seq, &visitor));
        }
        self.visit_as_sent(visitor)
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let Some(Value::String(text)) = self.scalar() else { return self.visit_as_sent(visitor) };
        let known = variants.iter().find(|variant| variant.eq_ignore_ascii_case(text.trim()));
        visitor.visit_enum(known.map_or(text.as_str(), |variant| variant).into_deserializer())
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        char bytes byte_buf unit unit_struct tuple tuple_struct identifier
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default, Deserialize, PartialEq)]
    #[serde(default)]
    struct Sample {
        count: i32,
        on: bool,
        mode: Option<Mode>,
        tags: BTreeMap<String, String>,
        sizes: Vec<u64>,
    }

    #[derive(Debug, Deserialize, PartialEq)]
    enum Mode {
        Fast,
    }

    fn read(body: &str) -> refusal::Result<Sample> {
        Json::trusted(body).read("the body")
    }

    #[test]
    fn quotes_nulls_case_and_unknown_fields_are_forgiven() {
        let body = r#"{"count": " -7", "on": "True", "mode": "fast", "tags": {"a": 1, "b": null}, "sizes": ["1", 2.9], "x": [{}]}"#;
        let tags = BTreeMap::from([("a".to_owned(), "1".to_owned())]);
        let expected = Sample { count: -7, on: true, mode: Some(Mode::Fast), tags, sizes: vec![1, 2] };
        assert_eq!(read(body).unwrap(), expected);
        assert_eq!(read(r#"{"count": null, "tags": null}"#).unwrap(), Sample::default());
    }

    #[test]
    fn what_has_no_meaning_is_an_error() {
        let deep = "[".repeat(100_000);
        let bodies = [
            r#"{"count": "x"}"#,
            r#"{"count": 1e30}"#,
            r#"{"sizes": [-1]}"#,
            r#"{"on": "yes"}"#,
            r#"{"mode": "slow"}"#,
        ];
        for body in bodies.into_iter().chain(["[1]", "{", "", &deep]) {
            assert!(read(body).is_err(), "{body:.40}");
        }
    }

    #[test]
    fn a_large_part_never_becomes_a_tree_and_is_not_quoted_whole() {
        let list = format!("[{}0]", "{},".repeat(1000));
        assert!(Json::trusted(&list).read::<Value>("the body").is_err());
        assert_eq!(read(&format!(r#"{{"unknown": {list}}}"#)).unwrap(), Sample::default());
        let reason = read(&format!(r#"{{"count": "{}"}}"#, "x".repeat(100_000))).unwrap_err().reason;
        assert_eq!(reason.len(), 4096);
    }
}

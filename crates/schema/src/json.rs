//! JSON in a compact form.
//!
//! `serde_json::Value` takes over 600 bytes for each object, so the largest definition could become 64 MiB. This tree
//! takes at most about 20 times the size of its text.

use std::fmt;

use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Number;

/// One JSON value.
#[derive(PartialEq, Serialize)]
#[serde(untagged)]
pub(crate) enum Json {
    Null,
    Bool(bool),
    Number(Number),
    Text(Box<str>),
    List(Box<[Json]>),
    Object(Object),
}

/// The members of an object, sorted by name. Of two members with one name, the last is kept.
#[derive(PartialEq)]
pub(crate) struct Object(Box<[(Box<str>, Json)]>);

impl Json {
    pub(crate) fn parse(data: &[u8]) -> Result<Self, String> {
        serde_json::from_slice(data).map_err(|error| match error.to_string() {
            text if text.starts_with("recursion limit") => "its JSON is nested more than 127 deep".to_owned(),
            text => text,
        })
    }

    pub(crate) fn as_text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub(crate) fn as_list(&self) -> Option<&[Json]> {
        if let Self::List(items) = self { Some(items) } else { None }
    }

    pub(crate) fn as_object(&self) -> Option<&Object> {
        if let Self::Object(object) = self { Some(object) } else { None }
    }

    /// The text of a definition without its documentation, with members in order and no white space. Stored
    /// fingerprints are made from it, so it must never change.
    pub(crate) fn canonical(mut self) -> String {
        self.remove_documentation();
        serde_json::to_string(&self).expect("every name in the tree is a string")
    }

    fn remove_documentation(&mut self) {
        match self {
            Self::List(items) => items.iter_mut().for_each(Self::remove_documentation),
            Self::Object(Object(members)) => {
                *members = std::mem::take(members).into_iter().filter(|(name, _)| &**name != "doc").collect();
                let definitions = members.iter_mut().filter(|(name, _)| &**name != "default");
                definitions.for_each(|(_, member)| member.remove_documentation());
            }
            _ => {}
        }
    }
}

impl Object {
    pub(crate) fn get(&self, name: &str) -> Option<&Json> {
        let index = self.0.binary_search_by(|(known, _)| (**known).cmp(name)).ok()?;
        Some(&self.0[index].1)
    }

    pub(crate) fn member(&self, name: &str) -> Result<&Json, String> {
        self.get(name).ok_or_else(|| format!("{name:?} is missing"))
    }

    pub(crate) fn text(&self, name: &str) -> Result<&str, String> {
        self.member(name)?.as_text().ok_or_else(|| format!("{name:?} must be a string"))
    }
}

impl Serialize for Object {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, member)| (name, member)))
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(JsonVisitor)
    }
}

struct JsonVisitor;

impl<'de> Visitor<'de> for JsonVisitor {
    type Value = Json;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("any JSON")
    }

    fn visit_unit<E>(self) -> Result<Json, E> {
        Ok(Json::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Json, E> {
        Ok(Json::Bool(value))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Json, E> {
        Ok(Json::Number(number.into()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Json, E> {
        Ok(Json::Number(number.into()))
    }

    fn visit_f64<E>(self, number: f64) -> Result<Json, E> {
        Ok(Number::from_f64(number).map_or(Json::Null, Json::Number))
    }

    fn visit_str<E>(self, text: &str) -> Result<Json, E> {
        Ok(Json::Text(text.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Json, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose()).collect::<Result<_, _>>().map(Json::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Json, A::Error> {
        let mut members: Vec<(Box<str>, Json)> =
            std::iter::from_fn(|| object.next_entry().transpose()).collect::<Result<_, _>>()?;
        members.reverse();
        members.sort_by(|(one, _), (other, _)| one.cmp(other));
        members.dedup_by(|(one, _), (other, _)| one == other);
        Ok(Json::Object(Object(members.into())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_canonical_text_is_the_one_that_stored_fingerprints_were_made_from() {
        let text =
            r#"{"z": [1e3, -2, 0.5, "é\n", true, {"doc": 1}], "a": 1, "a": null, "default": {"doc": 2, "b": {}}}"#;
        let expected = r#"{"a":null,"default":{"b":{},"doc":2},"z":[1000.0,-2,0.5,"é\n",true,{}]}"#;
        assert_eq!(Json::parse(text.as_bytes()).unwrap().canonical(), expected);
    }
}

//! Checks a body against its limits, and estimates the memory that reading it takes, before any of it is kept.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use crate::refusal::{Refusal, Result};

/// How deep lists and objects may lie within each other. Pulsar's deepest body has five levels.
const DEPTH_MAX: usize = 64;

/// How many values and keys a body may have. A grant on each of 10,000 topics takes 90,000.
const ELEMENTS_MAX: usize = 100_000;

/// What one value or key takes in the maps that are read from it and in the record that they are copied to, besides its text.
const BYTES_PER_ELEMENT: usize = 160;

/// A text is unescaped, kept, copied into a record, and written out with that record.
const COPIES_OF_TEXT: usize = 4;

/// Checks that `text` is JSON within the limits, and gives the bytes to reserve for reading it.
pub(crate) fn measure(text: &str) -> Result<usize> {
    let mut counts = Counts::default();
    let mut parser = serde_json::Deserializer::from_str(text);
    match (&mut counts).deserialize(&mut parser).and_then(|()| parser.end()) {
        Ok(()) => Ok(counts.elements * BYTES_PER_ELEMENT + counts.text_bytes * COPIES_OF_TEXT),
        Err(_) if counts.elements > ELEMENTS_MAX => {
            Err(Refusal::too_large(format!("The body has more than {ELEMENTS_MAX} values and keys")))
        }
        Err(_) if counts.depth > DEPTH_MAX => {
            Err(Refusal::bad_request(format!("The body is nested more than {DEPTH_MAX} levels deep")))
        }
        Err(error) => Err(Refusal::bad_request(format!("The body is not JSON: {error}"))),
    }
}

#[derive(Default)]
struct Counts {
    elements: usize,
    text_bytes: usize,
    depth: usize,
}

impl<'de> DeserializeSeed<'de> for &mut Counts {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> std::result::Result<(), D::Error> {
        self.elements += 1;
        if self.elements > ELEMENTS_MAX {
            return Err(Error::custom("too many elements"));
        }
        deserializer.deserialize_any(self)
    }
}

impl Counts {
    fn descend<E: Error>(&mut self) -> std::result::Result<(), E> {
        self.depth += 1;
        if self.depth > DEPTH_MAX { Err(E::custom("too deep")) } else { Ok(()) }
    }
}

macro_rules! accept {
    ($($method:ident($($kind:ty)?))*) => {$(
        fn $method<E>(self $(, _: $kind)?) -> std::result::Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for &mut Counts {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    accept!(visit_unit() visit_bool(bool) visit_i64(i64) visit_u64(u64) visit_f64(f64));

    fn visit_str<E>(self, text: &str) -> std::result::Result<(), E> {
        self.text_bytes += text.len();
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> std::result::Result<(), A::Error> {
        self.descend()?;
        while items.next_element_seed(&mut *self)?.is_some() {}
        self.depth -= 1;
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> std::result::Result<(), A::Error> {
        self.descend()?;
        while fields.next_key_seed(&mut *self)?.is_some() {
            fields.next_value_seed(&mut *self)?;
        }
        self.depth -= 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(text: &str) -> u16 {
        measure(text).map_or_else(|refusal| refusal.status.as_u16(), |_| 200)
    }

    #[test]
    fn a_body_at_each_limit_passes_and_one_past_it_does_not() {
        let nested = |depth| format!("{}1{}", r#"{"a":["#.repeat(depth / 2), "]}".repeat(depth / 2));
        assert_eq!(status(&nested(DEPTH_MAX)), 200);
        assert_eq!(status(&format!("[{}]", nested(DEPTH_MAX))), 400);
        let list = |elements: usize| format!("[{}0]", "{},".repeat(elements - 2));
        assert_eq!(status(&list(ELEMENTS_MAX)), 200);
        assert_eq!(status(&list(ELEMENTS_MAX + 1)), 413);
        assert_eq!(["{", "1 2", r#""\ud800""#].map(status), [400; 3]);
    }
}

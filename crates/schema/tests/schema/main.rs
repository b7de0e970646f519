//! The registry on an in-memory store.

mod changes;
mod history;
mod sizes;

use std::sync::Arc;

use names::TopicName;
use schema::{Kind, Registry, Schema};
use serde_json::{Value, json};

fn start() -> (Registry, TopicName) {
    (Registry::new(Arc::new(metadata::Memory::new())), TopicName::parse("orders").unwrap())
}

fn of(kind: Kind, text: impl ToString) -> Schema {
    Schema::new(kind, text.to_string().into(), Default::default())
}

fn record(name: &str, fields: Value) -> Value {
    json!({"type": "record", "name": name, "fields": fields})
}

/// A record with one field of this type.
fn holding(kind: Value) -> Value {
    record("R", json!([{"name": "a", "type": kind}]))
}

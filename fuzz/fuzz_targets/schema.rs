//! Any two definitions are taken or refused, and one that was taken is found again and can be read by a consumer.

#![no_main]

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use libfuzzer_sys::fuzz_target;
use schema::{Error, Kind, Registry, Schema};
use settings::{Compatibility, Effective};
use tokio::runtime::{Builder, Runtime};

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().build().unwrap());

/// A byte of 0x80 or more stands for one of these, which spares the fuzzer from spelling them.
const PIECES: [&str; 16] = [
    r#"{"type":"record","name":"A","fields":["#,
    r#"{"type":"record","name":"b.B","fields":["#,
    r#"{"type":"enum","name":"E","symbols":["#,
    r#"{"type":"fixed","name":"F","size":"#,
    r#"{"type":"array","items":"#,
    r#"{"type":"map","values":"#,
    r#"{"name":"a","type":"#,
    r#"{"name":"b","aliases":["a"],"type":"#,
    r#","default":"#,
    r#"["null","#,
    r#""int""#,
    r#""long""#,
    r#""A""#,
    "}]}",
    r#"{"key":"","value":"#,
    r#"{"rootMessageTypeName":"M","rootFileDescriptorName":"","fileDescriptorSet":""#,
];

fn schema(kind: Kind, bytes: &[u8]) -> Result<Schema, Error> {
    let spell = |&byte: &u8| match byte.checked_sub(0x80) {
        Some(index) => PIECES[usize::from(index) % PIECES.len()].to_owned(),
        None => char::from(byte).to_string(),
    };
    let properties = BTreeMap::from([("value.schema.type".to_owned(), "AVRO".to_owned())]);
    Schema::from_rest(kind.as_str(), &bytes.iter().map(spell).collect::<String>(), properties)
}

fuzz_target!(|bytes: &[u8]| {
    let Some((&first, definitions)) = bytes.split_first() else { return };
    let kind = [Kind::Avro, Kind::Protobuf, Kind::ProtobufNative, Kind::KeyValue][usize::from(first % 4)];
    let registry = Registry::new(Arc::new(metadata::Memory::new()));
    let topic = names::TopicName::parse("t").unwrap();
    RUNTIME.block_on(async {
        for schema in definitions.splitn(2, |&byte| byte == 0).filter_map(|bytes| schema(kind, bytes).ok()) {
            schema.rest_text();
            match registry.upload(&topic, &schema, Compatibility::Full).await {
                Ok(version) => {
                    assert_eq!(registry.find(&topic, &schema).await, Ok(Some(version)));
                    registry.for_consumer(&topic, &schema, &Effective::default(), false).await.unwrap();
                }
                Err(error) => assert!(matches!(error, Error::Invalid(_) | Error::Incompatible(_)), "{error}"),
            }
        }
    });
});

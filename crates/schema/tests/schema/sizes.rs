//! Schemas whose shape could multiply their size in memory.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use schema::{Kind, Version};
use serde_json::{Value, json};
use settings::Compatibility::Full;

use crate::{holding, of, record, start};

fn inside_forty_records(fields: Value) -> Value {
    (0..40).fold(record("Leaf", fields), |inner, n| record(&format!("R{n}"), json!([{"name": "a", "type": inner}])))
}

#[tokio::test]
async fn deep_records_with_long_lists_are_taken_and_compared() {
    let (registry, topic) = start();
    let with_list = |name: &str, length: usize| {
        let field = json!({"name": name, "type": {"type": "array", "items": "int"}, "default": "LIST"});
        let list = format!("[{}0]", "0,".repeat(length));
        of(Kind::Avro, inside_forty_records(json!([field])).to_string().replace("\"LIST\"", &list))
    };
    assert_eq!(registry.upload(&topic, &with_list("a", 1), Full).await, Ok(Version(0)));
    assert_eq!(registry.upload(&topic, &with_list("b", 240_000), Full).await, Ok(Version(1)));
}

#[tokio::test]
async fn a_comparison_that_would_remember_too_many_pairs_is_refused() {
    // Only the last branch of the reader fits, and each other one is tried first.
    let union = |prefix: &str| {
        let branch = |n| record(&format!("{prefix}{n}"), json!([{"name": format!("{prefix}{n}"), "type": "int"}]));
        let branches = (0..300).map(branch).chain([record(&format!("{prefix}Any"), json!([]))]);
        of(Kind::Avro, holding(branches.collect()))
    };
    let (registry, topic) = start();
    registry.upload(&topic, &union("a"), Full).await.unwrap();
    assert!(registry.check(&topic, &union("b"), Full).await.unwrap_err().to_string().contains("too intricate"));
}

#[tokio::test]
async fn a_protobuf_root_is_found_among_many_empty_files() {
    let set = [[10, 0].repeat(150_000), b"\x0a\x08\x0a\x01f\x22\x03\x0a\x01M".to_vec()].concat();
    let json = json!({"fileDescriptorSet": BASE64_STANDARD.encode(set), "rootMessageTypeName": "M", "rootFileDescriptorName": "f"});
    let (registry, topic) = start();
    assert_eq!(registry.upload(&topic, &of(Kind::ProtobufNative, json), Full).await, Ok(Version(0)));
}

//! Pieces of Pulsar's JSON that the replies of several subjects share.

use std::collections::BTreeMap;

use names::Bundles;
use protocol::MessageId;
use serde_json::{Value, json};

/// Pulsar's `BundlesData`.
pub(super) fn bundles(bundles: &Bundles) -> Value {
    json!({"boundaries": bundles.boundaries(), "numBundles": bundles.ranges().len()})
}

/// Pulsar's `PartitionedTopicMetadata`.
pub(super) fn topic_metadata(partitions: u32, properties: &BTreeMap<String, String>) -> Value {
    let mut metadata = json!({"partitions": partitions, "deleted": false});
    if !properties.is_empty() {
        metadata["properties"] = json!(properties);
    }
    metadata
}

/// Pulsar's `MessageIdImpl`.
pub(super) fn message_id(id: MessageId, partition: Option<u32>, batch_index: Option<u32>) -> Value {
    json!({
        "ledgerId": id.ledger,
        "entryId": id.entry,
        "partitionIndex": partition.map_or(-1, i64::from),
        "batchIndex": batch_index.map_or(-1, i64::from),
    })
}

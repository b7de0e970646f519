use names::TopicName;
use schema::{Error, Kind, Schema, Version};
use serde_json::json;
use settings::Compatibility::{AlwaysCompatible, BackwardTransitive, Full};
use settings::Effective;

use crate::{holding, of, record, start};

fn numbered(number: usize) -> Schema {
    of(Kind::Avro, record("R", json!([{"name": format!("f{number}"), "type": "int", "default": 0}])))
}

#[tokio::test]
async fn layout_and_documentation_make_no_new_version_and_partitions_share_one() {
    let (registry, topic) = start();
    registry.upload(&topic.partition(0), &of(Kind::Avro, holding(json!("int"))), Full).await.unwrap();
    let same = r#"{ "name": "R", "doc": "Hello", "fields": [ {"type": "int", "name": "a"} ], "type": "record" }"#;
    assert_eq!(registry.upload(&topic.partition(1), &of(Kind::Avro, same), Full).await, Ok(Version(0)));
    assert_eq!(registry.upload(&topic, &of(Kind::Json, same), AlwaysCompatible).await, Ok(Version(1)));
    assert_eq!(registry.get(&topic, None).await.unwrap().unwrap().schema, of(Kind::Json, same));
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_uploads_give_each_schema_one_number() {
    let (registry, topic) = start();
    let uploads: tokio::task::JoinSet<_> = (0..20)
        .map(|n| (registry.clone(), topic.clone(), numbered(n % 10)))
        .map(async |(registry, topic, schema)| (registry.upload(&topic, &schema, Full).await.unwrap(), schema))
        .collect();
    for (version, schema) in uploads.join_all().await {
        assert_eq!(registry.get(&topic, Some(version)).await.unwrap().unwrap().schema, schema);
    }
    assert_eq!(registry.all(&topic).await.unwrap().len(), 10);
}

#[tokio::test]
async fn a_deletion_never_reuses_a_number_but_a_purge_starts_again() {
    let (registry, topic) = start();
    let neighbour = TopicName::parse("orders2").unwrap();
    for topic in [&topic, &neighbour] {
        registry.upload(topic, &numbered(0), Full).await.unwrap();
    }
    assert_eq!([registry.delete(&topic).await, registry.delete(&topic).await], [Ok(Some(Version(1))), Ok(None)]);
    assert_eq!(registry.get(&topic, Some(Version(0))).await, Ok(None));
    assert_eq!(registry.upload(&topic, &of(Kind::String, ""), Full).await, Ok(Version(2)));
    registry.purge(&topic).await.unwrap();
    assert_eq!(registry.upload(&topic, &numbered(1), Full).await, Ok(Version(0)));
    assert_eq!(registry.find(&neighbour, &numbered(0)).await, Ok(Some(Version(0))));
    registry.purge_namespace(topic.namespace()).await.unwrap();
    assert_eq!(registry.all(&neighbour).await, Ok(Vec::new()));
}

#[tokio::test]
async fn a_consumer_sets_the_schema_only_of_an_unused_topic_and_need_only_read() {
    let (registry, topic) = start();
    let mut policies = Effective::default();
    let [int, long, text] = ["int", "long", "string"].map(|kind| of(Kind::Avro, holding(json!(kind))));
    assert!(matches!(registry.for_consumer(&topic, &int, &policies, false).await, Err(Error::Incompatible(_))));
    registry.for_consumer(&topic, &int, &policies, true).await.unwrap();
    registry.for_consumer(&topic, &long, &policies, true).await.unwrap();
    assert!(registry.for_producer(&topic, Some(&long), &policies).await.is_err());
    assert_eq!(registry.all(&topic).await.unwrap().len(), 1);

    registry.upload(&topic, &text, AlwaysCompatible).await.unwrap();
    registry.for_consumer(&topic, &text, &policies, false).await.unwrap();
    policies.schema_compatibility = BackwardTransitive;
    assert!(registry.for_consumer(&topic, &text, &policies, false).await.is_err());
}

#[tokio::test]
async fn a_full_history_refuses_new_versions_and_still_knows_the_old() {
    let (registry, topic) = start();
    let large = |n: usize| of(Kind::External, format!("{n:8}").repeat(schema::SCHEMA_BYTES_MAX / 8));
    let count = schema::HISTORY_BYTES_MAX / schema::SCHEMA_BYTES_MAX;
    for n in 0..count {
        registry.upload(&topic, &large(n), AlwaysCompatible).await.unwrap();
    }
    assert!(
        registry
            .upload(&topic, &large(count), AlwaysCompatible)
            .await
            .unwrap_err()
            .to_string()
            .contains("a topic may have")
    );
    assert_eq!(registry.upload(&topic, &large(3), AlwaysCompatible).await, Ok(Version(3)));
    assert_eq!(registry.stored_bytes(&topic).await, Ok(count * schema::SCHEMA_BYTES_MAX));
}

#[tokio::test]
async fn plain_bytes_get_the_first_version_and_restrict_nobody() {
    let (registry, topic) = start();
    let plain = of(Kind::None, "");
    let mut policies = Effective::default();
    policies.schema_validation_enforced = true;
    assert_eq!(registry.for_producer(&topic, Some(&plain), &policies).await, Ok(Some(Version(0))));
    assert_eq!(registry.for_producer(&topic, None, &policies).await, Ok(None));
    assert_eq!(registry.for_producer(&topic, Some(&numbered(0)), &policies).await, Ok(Some(Version(1))));
    assert!(registry.for_producer(&topic, Some(&plain), &policies).await.is_err());
    assert_eq!(registry.for_producer(&topic, Some(&plain), &Effective::default()).await, Ok(Some(Version(0))));

    let typed = TopicName::parse("typed").unwrap();
    registry.upload(&typed, &numbered(0), Full).await.unwrap();
    assert!(registry.for_producer(&typed, Some(&plain), &policies).await.is_err());
    policies.schema_validation_enforced = false;
    assert_eq!(registry.for_producer(&typed, Some(&plain), &policies).await, Ok(None));
}

#[tokio::test]
async fn only_an_uploaded_history_outlives_a_purge_that_spares_uploads() {
    let (registry, topic) = start();
    for is_uploaded in [false, true] {
        registry.for_producer(&topic, Some(&numbered(0)), &Effective::default()).await.unwrap();
        if is_uploaded {
            assert_eq!(registry.upload(&topic, &numbered(0), Full).await, Ok(Version(0)));
        }
        registry.purge_unless_uploaded(&topic).await.unwrap();
        assert_eq!(registry.get(&topic, None).await.unwrap().is_some(), is_uploaded);
    }
}

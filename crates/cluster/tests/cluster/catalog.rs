//! Tenants, namespaces, settings and grants.

use std::sync::atomic::Ordering::SeqCst;

use auth::{Action, Operation};
use cluster::{ErrorKind, Namespace, RECORD_BYTES_MAX};
use futures::future::join_all;
use names::NamespaceName;

use crate::rig::{Rig, eventually, name, namespace, open, refusal, subscribe};

#[tokio::test]
async fn brokers_that_start_together_make_the_default_namespace_once() {
    let rig = Rig::new(&[]);
    let nodes = join_all([rig.member(), rig.member(), rig.member()]).await;
    let default = NamespaceName::public_default();
    assert_eq!(nodes[2].namespaces(default.tenant()).await.unwrap(), std::slice::from_ref(&default));
    nodes[0].delete_namespace(&default, false).await.unwrap();
    assert_eq!(rig.member().await.namespaces(default.tenant()).await.unwrap(), []);
}

#[tokio::test]
async fn a_broker_of_another_cluster_is_told_so() {
    let mut rig = Rig::new(&[]);
    let _first = rig.member().await;
    rig.settings.set("clusterName", "west").unwrap();
    let error = rig.start(true).await.err().unwrap().to_string();
    assert!(error.contains("\"standalone\"") && error.contains("clusterName"), "{error}");
}

#[tokio::test]
async fn racing_changes_are_all_kept() {
    let rig = Rig::new(&[]);
    let nodes = rig.pair().await;
    let test = namespace(&nodes[0], 1).await;
    let change = |n: usize| {
        nodes[n % 2].update_namespace(&test, move |namespace| {
            namespace.properties.insert(n.to_string(), String::new());
            Ok(())
        })
    };
    assert!(join_all((0..20).map(change)).await.iter().all(Result::is_ok));
    assert_eq!(nodes[1].namespace(&test).await.unwrap().properties.len(), 20);
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_still_succeeds() {
    let rig = Rig::new(&[]);
    let node = rig.member().await;
    node.faults.lose_reply.store(true, SeqCst);
    let test = namespace(&node, 1).await;
    node.faults.lose_reply.store(true, SeqCst);
    node.create_topic(&name("t"), Default::default()).await.unwrap();
    assert_eq!(node.topics(&test).await.unwrap(), [name("t")]);
}

#[tokio::test]
async fn a_write_goes_on_when_its_caller_gives_up() {
    let rig = Rig::new(&[]);
    let node = rig.standalone().await;
    let test = namespace(&node, 1).await;
    let topic = name("t");
    let gate = node.faults.writes.write().await;
    let begun = node.faults.writes_begun.load(SeqCst);
    tokio::select! {
        _ = node.create_topic(&topic, Default::default()) => panic!("the write was held up"),
        () = eventually("the write begins", async || node.faults.writes_begun.load(SeqCst) > begun) => {}
    }
    drop(gate);
    eventually("the topic is listed", async || node.topics(&test).await.unwrap() == [name("t")]).await;
}

#[tokio::test]
async fn an_oversized_record_is_refused() {
    let rig = Rig::new(&[]);
    let node = rig.standalone().await;
    namespace(&node, 1).await;
    let properties = [("k".into(), "v".repeat(RECORD_BYTES_MAX))].into();
    assert_eq!(refusal(node.create_topic(&name("t"), properties).await), Some(ErrorKind::Precondition));
}

#[tokio::test]
async fn the_limit_on_namespaces_holds_in_a_race() {
    let rig = Rig::new(&[("maxNamespacesPerTenant", "4")]);
    let nodes = rig.pair().await;
    let create = async |n: usize| {
        nodes[n % 2].create_namespace(&format!("public/n{n}").parse().unwrap(), nodes[0].new_namespace()).await
    };
    assert_eq!(join_all((0..12).map(create)).await.iter().filter(|outcome| outcome.is_ok()).count(), 3);
}

#[tokio::test]
async fn the_limit_on_tenants_holds_in_a_race() {
    let rig = Rig::new(&[("maxTenants", "3")]);
    let nodes = rig.pair().await;
    let tenant = nodes[0].tenant(&"public".parse().unwrap()).await.unwrap();
    join_all(
        (0..8).map(async |n: usize| nodes[n % 2].create_tenant(&n.to_string().parse().unwrap(), tenant.clone()).await),
    )
    .await;
    assert_eq!(nodes[1].tenants().await.unwrap().len(), 3);
}

#[tokio::test]
async fn a_topic_that_slips_in_keeps_its_namespace() {
    let rig = Rig::new(&[]);
    let [deleter, creator] = rig.pair().await;
    let test = namespace(&deleter, 1).await;
    let gate = deleter.faults.writes.write().await;
    let begun = deleter.faults.writes_begun.load(SeqCst);
    let slip_in = async {
        eventually("the deletion has seen no topic", async || deleter.faults.writes_begun.load(SeqCst) > begun).await;
        creator.create_topic(&name("t"), Default::default()).await.unwrap();
        drop(gate);
    };
    let (deletion, ()) = tokio::join!(deleter.delete_namespace(&test, false), slip_in);
    assert_eq!(refusal(deletion), Some(ErrorKind::Conflict));
    deleter.create_topic(&name("u"), Default::default()).await.unwrap();
    assert_eq!(creator.topics(&test).await.unwrap(), [name("t"), name("u")]);
}

#[tokio::test]
async fn a_forced_deletion_empties_every_broker() {
    let rig = Rig::new(&[("forceDeleteTenantAllowed", "true")]);
    let nodes = rig.pair().await;
    let test = namespace(&nodes[0], 4).await;
    let mut topics = Vec::new();
    for n in 0..12 {
        topics.push(open(&nodes, &name(&n.to_string())).await.1);
        subscribe(&topics[n], "s").await;
    }
    assert!(nodes.iter().all(|node| !node.loaded_topics().is_empty()));
    nodes[1].delete_tenant(test.tenant(), true).await.unwrap();
    assert!(topics.iter().all(topic::Topic::is_closed));
    assert_eq!(nodes[0].tenants().await.unwrap(), []);
    assert_eq!(nodes[0].storage.list(&test).await.unwrap(), []);
    eventually("the bundles are let go", async || nodes.iter().all(|node| node.owned_bundles().is_empty())).await;
}

#[tokio::test]
async fn a_changed_setting_reaches_every_broker_and_outlives_them() {
    let rig = Rig::new(&[]);
    let [first, second] = rig.pair().await;
    first.set_dynamic_setting("defaultNumberOfNamespaceBundles", Some("3")).await.unwrap();
    eventually("the other broker has it", async || second.new_namespace().bundles.ranges().len() == 3).await;
    assert_eq!(rig.member().await.settings().default_number_of_namespace_bundles, 3);
    for (key, value) in [("clusterName", "x"), ("noSuchKey", "1"), ("defaultNumberOfNamespaceBundles", "many")] {
        assert_eq!(refusal(first.set_dynamic_setting(key, Some(value)).await), Some(ErrorKind::Precondition));
    }
    second.set_dynamic_setting("defaultNumberOfNamespaceBundles", None).await.unwrap();
    assert_eq!(*second.settings(), rig.settings);
}

#[tokio::test]
async fn a_policy_reaches_a_topic_that_another_broker_has_loaded() {
    let rig = Rig::new(&[]);
    let nodes = rig.pair().await;
    let test = namespace(&nodes[0], 1).await;
    let (owner, topic) = open(&nodes, &name("t")).await;
    let limit = |namespace: &mut Namespace| {
        namespace.policies.max_subscriptions = Some(1);
        Ok(())
    };
    subscribe(&topic, "first").await;
    nodes[1 - owner].update_namespace(&test, limit).await.unwrap();
    eventually("the owner has it", async || nodes[owner].effective(&name("t")).subscriptions_max == 1).await;
    assert!(topic.create_subscription("second", topic::Position::Earliest, Default::default()).await.is_err());
}

#[tokio::test]
async fn a_grant_holds_on_a_broker_that_has_not_heard_of_it_and_covers_partitions() {
    let mut rig = Rig::new(&[("authenticationEnabled", "true"), ("authorizationEnabled", "true")]);
    rig.misses_changes = true;
    let [first, second] = rig.pair().await;
    namespace(&first, 1).await;
    first.create_partitioned_topic(&name("t"), 2, Default::default()).await.unwrap();
    let grant = |info: &mut cluster::TopicInfo| {
        info.grants.roles.insert("shop".into(), [Action::Produce].into());
        Ok(())
    };
    first.update_topic(&name("t"), grant).await.unwrap();
    second.authorize("shop", Operation::Produce(&name("t-partition-1"))).await.unwrap();
    for operation in [Operation::Consume(&name("t"), None), Operation::Produce(&name("missing"))] {
        assert_eq!(refusal(second.authorize("shop", operation).await), Some(ErrorKind::Denied));
    }
}

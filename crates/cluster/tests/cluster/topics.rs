//! Creating, listing, growing and deleting topics.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cluster::{ErrorKind, Namespace};
use futures::future::join_all;

use crate::rig::{Rig, eventually, name, namespace, open, refusal, soon, subscribe, whole};

#[tokio::test]
async fn concurrent_callers_get_one_topic() {
    let rig = Rig::new(&[]);
    let node = rig.standalone().await;
    namespace(&node, 1).await;
    let name = name("t");
    assert_eq!(refusal(node.topic(&name, false).await), Some(ErrorKind::NotFound));
    let topics = join_all((0..50).map(|_| node.topic(&name, true))).await;
    assert!(topics.iter().all(|topic| topic.as_ref().ok() == node.loaded_topic(&name).as_ref()));
    assert_eq!(node.loaded_topics().len(), 1);
}

#[tokio::test]
async fn a_name_is_partitioned_or_not_but_never_both() {
    let rig = Rig::new(&[]);
    let [first, second] = rig.pair().await;
    namespace(&first, 1).await;
    for n in 0..10 {
        let name = name(&n.to_string());
        let (made, seen) =
            tokio::join!(first.create_partitioned_topic(&name, 3, Default::default()), second.partitions(&name, true),);
        assert_eq!(seen.unwrap(), if made.is_ok() { 3 } else { 0 });
    }
}

#[tokio::test]
async fn only_partitions_that_exist_can_be_used() {
    let rig = Rig::new(&[]);
    let node = rig.standalone().await;
    let test = namespace(&node, 1).await;
    node.create_partitioned_topic(&name("t"), 2, Default::default()).await.unwrap();
    assert_eq!(refusal(node.topic(&name("t"), true).await), Some(ErrorKind::NotAllowed));
    for missing in ["t-partition-2", "u-partition-0"] {
        assert_eq!(refusal(node.topic(&name(missing), true).await), Some(ErrorKind::NotFound));
    }
    node.topic(&name("t-partition-1"), false).await.unwrap();
    assert_eq!(node.topics(&test).await.unwrap(), [name("t-partition-0"), name("t-partition-1")]);
}

#[tokio::test]
async fn using_a_partition_creates_its_topic_if_that_would_have_it() {
    let rig = Rig::new(&[("allowAutoTopicCreationType", "partitioned"), ("defaultNumPartitions", "2")]);
    let node = rig.standalone().await;
    let test = namespace(&node, 1).await;
    for missing in ["t-partition-2", "t-partition-1-partition-0"] {
        assert_eq!(refusal(node.topic(&name(missing), true).await), Some(ErrorKind::NotFound));
    }
    assert_eq!(node.topics(&test).await.unwrap(), []);
    node.topic(&name("t-partition-1"), true).await.unwrap();
    assert_eq!(node.partitions(&name("t"), false).await.unwrap(), 2);
}

#[tokio::test]
async fn a_partition_is_kept_loaded_once_it_was_used() {
    let rig = Rig::new(&[]);
    let node = rig.standalone().await;
    namespace(&node, 1).await;
    node.create_partitioned_topic(&name("t"), 2, Default::default()).await.unwrap();
    node.create_topic(&name("u"), Default::default()).await.unwrap();
    eventually("a round has passed", async || node.loaded_topic(&name("u")).is_some()).await;
    let [unused, used] = [0, 1].map(|index| name("t").partition(index));
    node.topic(&used, false).await.unwrap();
    node.unload_topic(&name("t")).await.unwrap();
    eventually("it is loaded again", async || node.loaded_topic(&used).is_some()).await;
    assert!(node.loaded_topic(&unused).is_none());
}

#[tokio::test]
async fn the_limit_on_topics_holds_in_a_race_and_counts_partitions() {
    let rig = Rig::new(&[("maxTopicsPerNamespace", "7")]);
    let nodes = rig.pair().await;
    let test = namespace(&nodes[0], 1).await;
    nodes[0].create_partitioned_topic(&name("parted"), 2, Default::default()).await.unwrap();
    join_all((0..20).map(async |n: usize| nodes[n % 2].partitions(&name(&n.to_string()), true).await)).await;
    assert_eq!(nodes[1].topics(&test).await.unwrap().len(), 7);
    assert_eq!(refusal(nodes[1].grow_partitions(&name("parted"), 3).await), Some(ErrorKind::Precondition));
}

#[tokio::test]
async fn new_partitions_inherit_subscriptions_on_whichever_broker_they_land() {
    let rig = Rig::new(&[]);
    let nodes = rig.pair().await;
    namespace(&nodes[0], 8).await;
    nodes[0].create_partitioned_topic(&name("t"), 1, Default::default()).await.unwrap();
    subscribe(&open(&nodes, &name("t").partition(0)).await.1, "s").await;
    nodes[1].grow_partitions(&name("t"), 9).await.unwrap();
    let mut owners = [false; 2];
    for index in 1..9 {
        let (owner, topic) = open(&nodes, &name("t").partition(index)).await;
        assert_eq!(topic.subscriptions().await.unwrap(), ["s"]);
        owners[owner] = true;
    }
    assert_eq!(owners, [true; 2]);
    // The inheritance happens once.
    open(&nodes, &name("t").partition(8)).await.1.delete_subscription("s", false).await.unwrap();
    nodes[0].unload_topic(&name("t")).await.unwrap();
    assert!(open(&nodes, &name("t").partition(8)).await.1.subscriptions().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_deleted_topic_comes_back_empty_whoever_was_asked() {
    let rig = Rig::new(&[]);
    let nodes = rig.pair().await;
    let test = namespace(&nodes[0], 1).await;
    for asked in &nodes {
        let (_, topic) = open(&nodes, &name("t")).await;
        assert!(topic.subscriptions().await.unwrap().is_empty());
        subscribe(&topic, "s").await;
        asked.delete_topic(&name("t"), false).await.unwrap();
        assert!(topic.is_closed());
        assert_eq!(nodes[0].topics(&test).await.unwrap(), []);
    }
}

#[tokio::test]
async fn a_topic_that_cannot_be_loaded_can_be_deleted_by_force() {
    let rig = Rig::new(&[]);
    let node = rig.standalone().await;
    let test = namespace(&node, 1).await;
    node.create_partitioned_topic(&name("parted"), 1, Default::default()).await.unwrap();
    for topic in [name("t"), name("parted").partition(0)] {
        subscribe(&node.topic(&topic, true).await.unwrap(), "s").await;
    }
    node.stop().await;
    let files = std::fs::read_dir(rig.folder.path()).unwrap().map(|entry| entry.unwrap().path());
    for file in files.filter(|file| file.extension().is_some_and(|ending| ending == "checkpoint")) {
        std::fs::remove_file(file).unwrap();
    }

    let node = rig.standalone().await;
    assert_eq!(refusal(node.delete_topic(&name("t"), false).await), Some(ErrorKind::Storage));
    // A deletion that meets a load in the background shares its failure.
    eventually("it is deleted", async || node.delete_topic(&name("t"), true).await.is_ok()).await;
    node.delete_partitioned_topic(&name("parted"), true).await.ok();
    eventually("both are gone", async || node.topic_infos(&test).await.unwrap().is_empty()).await;
    assert_eq!(node.storage.list(&test).await.unwrap(), []);
}

#[tokio::test]
async fn a_load_in_the_midst_of_a_deletion_leaves_no_log_without_a_record() {
    let rig = Rig::new(&[]);
    let node = rig.standalone().await;
    let test = namespace(&node, 1).await;
    let name = name("t");
    node.topic(&name, true).await.unwrap();
    let gate = node.faults.writes.write().await;
    let begun = node.faults.writes_begun.load(SeqCst);
    let load = async {
        eventually("only the record is left", async || node.faults.writes_begun.load(SeqCst) > begun).await;
        let mut load = Box::pin(node.topic(&name, false));
        assert!(tokio::time::timeout(Duration::from_millis(500), &mut load).await.is_err());
        drop(gate);
        load.await
    };
    let (deleted, loaded) = tokio::join!(node.delete_topic(&name, true), load);
    assert_eq!((refusal(deleted), refusal(loaded)), (None, Some(ErrorKind::NotFound)));
    assert_eq!(node.storage.list(&test).await.unwrap(), []);
}

#[tokio::test]
async fn a_broker_that_has_not_heard_of_a_deletion_or_a_split_is_not_misled() {
    let mut rig = Rig::new(&[]);
    rig.misses_changes = true;
    let [first, second] = rig.pair().await;
    namespace(&first, 1).await;
    first.claim(&name("t"), true).await.unwrap();
    first.topic(&name("t"), true).await.unwrap();
    assert_eq!(second.partitions(&name("t"), false).await.unwrap(), 0);
    first.delete_topic(&name("t"), false).await.unwrap();
    first.split_bundle(&whole(), &[], true).await.unwrap();

    second.claim(&name("t"), true).await.unwrap();
    assert_eq!(second.owned_bundles(), [first.bundle_of(&name("t")).await.unwrap()]);
    assert_eq!(refusal(second.topic(&name("t"), false).await), Some(ErrorKind::NotFound));
}

#[tokio::test]
async fn the_leader_finishes_a_deletion_that_was_cut_short() {
    let rig = Rig::new(&[]);
    let nodes = rig.pair().await;
    let test = namespace(&nodes[0], 4).await;
    nodes[0].create_partitioned_topic(&name("t"), 4, Default::default()).await.unwrap();
    for index in 0..4 {
        subscribe(&open(&nodes, &name("t").partition(index)).await.1, "s").await;
    }
    nodes[1].faults.fail_after.store(2, SeqCst);
    // The leader may be quick enough to spare this broker its second write.
    nodes[1].delete_partitioned_topic(&name("t"), false).await.ok();
    eventually("the record goes", async || nodes[0].partitioned_topics(&test).await.unwrap().is_empty()).await;
    assert_eq!(nodes[0].storage.list(&test).await.unwrap(), []);
}

#[tokio::test]
async fn a_watcher_sees_what_another_broker_creates_and_deletes() {
    let rig = Rig::new(&[]);
    let [first, second] = rig.pair().await;
    let test = namespace(&first, 1).await;
    first.create_topic(&name("old"), Default::default()).await.unwrap();
    let (listed, mut watch) = second.watch_topics(&test).await.unwrap();
    assert_eq!(listed, [name("old")]);
    first.create_partitioned_topic(&name("t"), 2, Default::default()).await.unwrap();
    assert_eq!(soon(watch.next()).await.added, [name("t-partition-0"), name("t-partition-1")]);
    first.delete_topic(&name("old"), false).await.unwrap();
    let changes = soon(watch.next()).await;
    assert_eq!((changes.added, changes.removed), (vec![], vec![name("old")]));
}

#[tokio::test]
async fn after_a_restart_an_inactive_topic_goes_though_nobody_asks_for_it() {
    let rig = Rig::new(&[]);
    let node = rig.standalone().await;
    let test = namespace(&node, 4).await;
    subscribe(&node.topic(&name("kept"), true).await.unwrap(), "s").await;
    node.topic(&name("idle"), true).await.unwrap();
    node.stop().await;

    let node = rig.standalone().await;
    let policy = r#"{"maxInactiveDurationSeconds": 1, "deleteWhileInactive": true}"#;
    let set = |namespace: &mut Namespace| {
        namespace.policies.inactive_topic = Some(serde_json::from_str(policy).unwrap());
        Ok(())
    };
    node.update_namespace(&test, set).await.unwrap();
    eventually("the idle topic goes", async || node.topics(&test).await.unwrap() == [name("kept")]).await;
    assert!(node.loaded_topic(&name("kept")).is_some());
}

#[tokio::test]
async fn a_watcher_of_a_missing_namespace_sees_its_topics_once_they_come() {
    let rig = Rig::new(&[]);
    let [first, second] = rig.pair().await;
    let (listed, mut watch) = second.watch_topics(name("t").namespace()).await.unwrap();
    assert_eq!(listed, []);
    namespace(&first, 1).await;
    first.create_topic(&name("t"), Default::default()).await.unwrap();
    assert_eq!(soon(watch.next()).await.added, [name("t")]);
}

#[tokio::test]
async fn watchers_of_one_namespace_share_its_list() {
    let rig = Rig::new(&[]);
    let node = rig.standalone().await;
    let test = namespace(&node, 1).await;
    let (_, mut first) = node.watch_topics(&test).await.unwrap();
    let (_, mut second) = node.watch_topics(&test).await.unwrap();
    node.create_topic(&name("t"), Default::default()).await.unwrap();
    assert_eq!(soon(first.next()).await, soon(second.next()).await);
    assert!(std::ptr::eq(first.topics(), second.topics()));
}

#[tokio::test]
async fn a_cluster_holds_a_million_topics_and_partitions_and_no_more() {
    let rig = Rig::new(&[]);
    let node = rig.standalone().await;
    namespace(&node, 1).await;
    // The partitions are non-persistent, so that nothing looks for their logs in the background.
    let topic = |n: u32| format!("non-persistent://public/test/{n}").parse().unwrap();
    for n in 0..99 {
        node.create_partitioned_topic(&topic(n), 10_000, Default::default()).await.unwrap();
    }
    // There are also the cluster, the tenant and two namespaces.
    node.create_partitioned_topic(&topic(99), 9_996, Default::default()).await.unwrap();
    let refused = node.partitions(&name("t"), true).await.unwrap_err();
    assert!(refused.kind() == ErrorKind::Precondition && refused.to_string().contains("1000000"), "{refused}");
    assert_eq!(refusal(node.grow_partitions(&topic(99), 9_997).await), Some(ErrorKind::Precondition));
    node.delete_partitioned_topic(&topic(0), true).await.unwrap();
    assert_eq!(node.partitions(&name("t"), true).await, Ok(0));
}

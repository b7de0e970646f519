//! What every `Metadata` promises.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use futures::future::join_all;
use metadata::{Change, Error, KEY_BYTES_MAX, Metadata, Record, TRANSACTION_BYTES_MAX, Transaction};

use crate::soon;

pub(crate) async fn run<M: Metadata>(fresh: impl AsyncFn(&str) -> Arc<M>) {
    macro_rules! cases {
        ($($case:ident),*) => {$(
            println!("{}", stringify!($case));
            soon($case(&*fresh(stringify!($case)).await)).await;
        )*};
    }
    cases!(
        a_write_needs_the_current_version,
        a_version_never_comes_back,
        a_transaction_applies_whole_or_not_at_all,
        folders_list_and_scan,
        any_text_is_a_segment,
        limits_are_refused_and_reachable,
        racing_counters_give_each_number_once,
        folders_that_come_and_go_fail_no_write,
        a_watch_sees_its_folder_only,
        a_watcher_that_falls_behind_is_told
    );
}

fn conflict<T>(index: usize, key: &str) -> Result<T, Error> {
    Err(Error::Conflict { index, key: key.into() })
}

async fn keys(store: &dyn Metadata, folder: &str) -> Vec<String> {
    store.scan(folder).await.unwrap().into_iter().map(|(key, _)| key).collect()
}

async fn a_write_needs_the_current_version(store: &dyn Metadata) {
    assert_eq!(store.get("a/b").await, Ok(None));
    let first = store.put("a/b", "1".into(), None).await.unwrap();
    assert_eq!(store.put("a/b", "x".into(), None).await, conflict(0, "a/b"));
    let second = store.put("a/b", Bytes::new(), Some(first)).await.unwrap();
    assert_eq!(store.put("a/b", "x".into(), Some(first)).await, conflict(0, "a/b"));
    assert_eq!(store.delete("a/b", first).await, conflict(0, "a/b"));
    assert_eq!(store.get("a/b").await, Ok(Some(Record { value: Bytes::new(), version: second })));
    store.delete("a/b", second).await.unwrap();
    assert_eq!(store.get("a/b").await, Ok(None));
    assert_eq!(store.put("a/b", "x".into(), Some(second)).await, conflict(0, "a/b"));
}

async fn a_version_never_comes_back(store: &dyn Metadata) {
    let old = store.put("a", "old".into(), None).await.unwrap();
    store.delete("a", old).await.unwrap();
    assert_ne!(store.put("a", "new".into(), None).await.unwrap(), old);
    assert_eq!(store.put("a", "x".into(), Some(old)).await, conflict(0, "a"));
    assert_eq!(store.delete("a", old).await, conflict(0, "a"));
    assert_eq!(store.commit(Transaction::new().check("a", Some(old)).clone()).await, conflict(0, "a"));
}

async fn a_transaction_applies_whole_or_not_at_all(store: &dyn Metadata) {
    let guard = store.put("guard", "".into(), None).await.unwrap();
    let doomed = store.put("x/doomed", "".into(), None).await.unwrap();
    let mut transaction = Transaction::new();
    transaction.put("y/z/new", "1", None).delete("x/doomed", doomed).check("w/absent", None);
    assert_eq!(store.commit(transaction.clone().check("guard", None).clone()).await, conflict(3, "guard"));
    assert_eq!(keys(store, "").await, ["guard", "x/doomed"]);

    let versions = store.commit(transaction.check("guard", Some(guard)).clone()).await.unwrap();
    let new = store.get("y/z/new").await.unwrap().unwrap().version;
    assert_eq!(versions, [Some(new), None, None, Some(guard)]);
    assert_eq!(keys(store, "").await, ["guard", "y/z/new"]);
    assert_eq!(store.commit(Transaction::new()).await, Ok(vec![]));
}

async fn folders_list_and_scan(store: &dyn Metadata) {
    for key in ["a/z", "a", "a/b", "a/b/c", "a-/b", "ab/c", "a/d/e/f"] {
        store.put(key, key.into(), None).await.unwrap();
    }
    assert_eq!(store.list("a").await.unwrap(), ["b", "z"]);
    assert_eq!(store.list("").await.unwrap(), ["a"]);
    assert_eq!(keys(store, "a").await, ["a/b", "a/b/c", "a/d/e/f", "a/z"]);
    assert!(store.scan("").await.unwrap().iter().all(|(key, record)| record.value == key));
    assert_eq!((store.list("none").await, store.scan("none/at/all").await), (Ok(vec![]), Ok(vec![])));
}

async fn any_text_is_a_segment(store: &dyn Metadata) {
    let texts = BTreeSet::from([".", "..", "=a", "a", "~3Da", "%2F", "\0\n", " \"'\\", "é\u{e000}😀", "zookeeper"]);
    for text in &texts {
        store.put(&format!("{text}/{text}"), "".into(), None).await.unwrap();
        store.put(text, "".into(), None).await.unwrap();
    }
    assert_eq!(store.list("").await.unwrap(), Vec::from_iter(texts.iter().copied()));
    for text in texts {
        assert_eq!(keys(store, text).await, [format!("{text}/{text}")]);
    }
}

async fn limits_are_refused_and_reachable(store: &dyn Metadata) {
    for key in ["", "/a", "a/", "a//b", &"k".repeat(KEY_BYTES_MAX + 1)] {
        assert!(matches!(store.get(key).await, Err(Error::Invalid(_))));
        assert!(matches!(store.put(key, "".into(), None).await, Err(Error::Invalid(_))));
    }
    let twice = Transaction::new().check("a", None).put("a", "", None).clone();
    assert!(matches!(store.commit(twice).await, Err(Error::Invalid(_))));

    let key = "é".repeat(KEY_BYTES_MAX / 2);
    let room = TRANSACTION_BYTES_MAX - Transaction::new().put(&key, "", None).bytes();
    assert!(matches!(store.put(&key, vec![7; room + 1].into(), None).await, Err(Error::Invalid(_))));
    store.put(&key, vec![7; room].into(), None).await.unwrap();
    assert_eq!(store.get(&key).await.unwrap().unwrap().value, vec![7; room]);

    let mut many = Transaction::new();
    while many.bytes() < TRANSACTION_BYTES_MAX - 1000 {
        many.put(format!("many/{}", many.operations().len()), "", None);
    }
    assert_eq!(store.commit(many).await.unwrap().len(), keys(store, "many").await.len());
}

async fn racing_counters_give_each_number_once(store: &dyn Metadata) {
    let numbers = join_all((0..12).map(|_| store.increment("ids/next", 10))).await;
    assert_eq!(numbers.into_iter().map(Result::unwrap).collect::<HashSet<_>>(), (1..=12).map(|n| n * 10).collect());
    store.put("text", "ten".into(), None).await.unwrap();
    assert!(matches!(store.increment("text", 1).await, Err(Error::Invalid(_))));
}

async fn folders_that_come_and_go_fail_no_write(store: &dyn Metadata) {
    let churn = async |key| {
        for _ in 0..20 {
            let version = store.put(key, "".into(), None).await.unwrap();
            store.delete(key, version).await.unwrap();
        }
    };
    join_all(["a/b/c/1", "a/b/c/2", "a/b/d/3"].map(churn)).await;
    assert!(keys(store, "").await.is_empty());
}

async fn a_watch_sees_its_folder_only(store: &dyn Metadata) {
    let mut watch = store.watch("a/b").await.unwrap();
    for outside in ["a/b", "a/bc/d", "x"] {
        store.put(outside, "".into(), None).await.unwrap();
    }
    let version = store.put("a/b/c/é", "1".into(), None).await.unwrap();
    let version = store.put("a/b/c/é", "2".into(), Some(version)).await.unwrap();
    store.delete("a/b/c/é", version).await.unwrap();
    store.put("a/b/last", "".into(), None).await.unwrap();
    for key in ["a/b/c/é", "a/b/c/é", "a/b/c/é", "a/b/last"] {
        assert_eq!(watch.next().await, Some(Change::Key(key.into())));
    }
}

async fn a_watcher_that_falls_behind_is_told(store: &dyn Metadata) {
    let mut behind = store.watch("a").await.unwrap();
    let mut marker = store.watch("b").await.unwrap();
    let mut transaction = Transaction::new();
    for index in 0..1000 {
        transaction.put(format!("a/{index}"), "", None);
    }
    store.commit(transaction).await.unwrap();
    store.put("b/done", "".into(), None).await.unwrap();
    marker.next().await.unwrap();
    assert_eq!(behind.next().await, Some(Change::Missed));
}

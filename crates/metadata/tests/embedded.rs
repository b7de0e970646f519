//! The file behind `Embedded`. The suite that all stores share is in `zookeeper-store`, which can see them all.

use std::fs;
use std::path::{Path, PathBuf};

use metadata::{Embedded, Error, Memory, Metadata, OpenError, Record, Transaction};
use tempfile::TempDir;

fn file() -> (PathBuf, TempDir) {
    let folder = TempDir::new().unwrap();
    (folder.path().join("made/on/demand/metadata.redb"), folder)
}

async fn fill(path: &Path) -> (Embedded, Vec<(String, Record)>) {
    let store = Embedded::open(path).unwrap();
    for round in 0..3 {
        let mut transaction = Transaction::new();
        for index in 0..40 {
            transaction.put(format!("{round}/{index}"), vec![index; 100], None);
        }
        store.commit(transaction).await.unwrap();
    }
    let records = store.scan("").await.unwrap();
    (store, records)
}

#[tokio::test]
async fn records_and_versions_outlive_a_stop_and_a_crash() {
    let (path, _folder) = file();
    let (store, records) = fill(&path).await;
    let deleted = store.put("deleted", "".into(), None).await.unwrap();
    store.delete("deleted", deleted).await.unwrap();
    let crashed = path.with_extension("crashed");
    fs::copy(&path, &crashed).unwrap();
    store.close();
    assert!(matches!(store.put("late", "".into(), None).await, Err(Error::Unavailable(_))));

    for path in [path, crashed] {
        let store = Embedded::open(path).unwrap();
        assert_eq!(store.scan("").await.unwrap(), records);
        assert!(store.put("deleted", "".into(), None).await.unwrap().0 > deleted.0);
    }
}

#[test]
fn a_second_open_says_what_to_do() {
    let (path, _folder) = file();
    let first = Embedded::open(&path).unwrap();
    for error in [Embedded::open(&path).unwrap_err(), Memory::load(&path).unwrap_err()] {
        assert!(error.to_string().contains("in use by another process; stop that one"), "{error}");
    }
    drop(first);
    Embedded::open(&path).unwrap();
}

#[tokio::test]
async fn damage_is_an_error_or_harmless() {
    let (path, _folder) = file();
    let records = fill(&path).await.1;
    let sound = fs::read(&path).unwrap();
    let used: Vec<_> = (0..sound.len()).filter(|&offset| sound[offset] != 0).collect();
    let flips = (0..320).step_by(9).chain(used.iter().copied().step_by(used.len() / 60)).map(|offset| {
        let mut bytes = sound.clone();
        bytes[offset] ^= 0x55;
        bytes
    });
    let cuts = [0, 1, 100, 4096, 5000, sound.len() / 2, sound.len() - 1].map(|length| sound[..length].to_vec());
    let mut refused = 0;
    for bytes in flips.chain(cuts) {
        fs::write(&path, &bytes).unwrap();
        match Memory::load(&path) {
            Ok(store) => assert_eq!(store.scan("").await.unwrap(), records),
            Err(OpenError::Damaged { .. }) => refused += 1,
            Err(error) => panic!("{error}"),
        }
    }
    assert!(refused > 30, "{refused}");
    fs::write(&path, "").unwrap();
    assert!(matches!(Embedded::open(&path), Err(OpenError::Damaged { .. })));
}

#[tokio::test]
async fn after_a_crash_no_bit_of_the_header_brings_back_an_earlier_state_and_reading_changes_nothing() {
    let (path, _folder) = file();
    let (_running, records) = fill(&path).await;
    let sound = fs::read(&path).unwrap();
    let crashed = path.with_extension("crashed");
    // Byte 9 has redb's flags, and the two commits follow from byte 64.
    for (offset, bits) in (0..8).map(|bit| (9, 1 << bit)).chain((0..320).step_by(7).map(|offset| (offset, 1))) {
        let mut bytes = sound.clone();
        bytes[offset] ^= bits;
        fs::write(&crashed, &bytes).unwrap();
        match Memory::load(&crashed) {
            Ok(store) => assert!(store.scan("").await.unwrap() == records, "byte {offset} ^ {bits}"),
            Err(error) => assert!(matches!(error, OpenError::Damaged { .. }), "{error}"),
        }
        assert!(fs::read(&crashed).unwrap() == bytes, "byte {offset} ^ {bits}");
    }
}

#[tokio::test]
async fn damage_is_reported_with_its_offset() {
    let (path, _folder) = file();
    fill(&path).await;
    let sound = fs::read(&path).unwrap();
    let report = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        let error = Memory::load(&path).err()?;
        let OpenError::Damaged { offset, .. } = error else { panic!("{error}") };
        assert!(error.to_string().contains(&format!("at offset {offset} ")), "{error}");
        assert!(fs::read(&path).unwrap() == bytes);
        Some(offset as usize)
    };
    let mut located = 0;
    for value in [7, 21, 39] {
        // Pages of earlier commits may hold the value too, and those are not read.
        for at in (0..sound.len() - 100).filter(|&at| sound[at..at + 100] == [value; 100]) {
            let mut bytes = sound.clone();
            bytes[at] ^= 0x55;
            if let Some(offset) = report(&bytes) {
                assert_eq!(offset, at / 4096 * 4096);
                located += 1;
            }
        }
    }
    assert!(located >= 9, "{located}");
    assert_eq!(report(&sound[..sound.len() / 2]), Some(sound.len() / 2));
    assert_eq!(report(&[]), Some(0));
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let (path, _folder) = file();
    Embedded::open(&path).unwrap();
    let database = redb::Database::open(&path).unwrap();
    let transaction = database.begin_write().unwrap();
    transaction.open_table(redb::TableDefinition::<&str, u64>::new("store")).unwrap().insert("format", 2).unwrap();
    transaction.commit().unwrap();
    drop(database);

    let before = fs::read(&path).unwrap();
    assert!(matches!(Embedded::open(&path), Err(OpenError::Newer { format: 2, .. })));
    assert!(fs::read(&path).unwrap() == before);
}

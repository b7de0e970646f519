//! Damages a copy of storage's fixture. What can still be read must be right, and salvage must leave a sound folder.

use std::fs;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use budget::Budget;
use entry::Record;
use libfuzzer_sys::arbitrary::{self, Arbitrary};
use metadata::{Memory, Metadata};
use names::NamespaceName;
use storage::{Error, Options, Storage};

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../crates/storage/fixtures/format-1");

#[derive(Arbitrary, Debug)]
pub(crate) struct Harm {
    file: u8,
    at: u16,
    kind: Kind,
}

#[derive(Arbitrary, Debug)]
enum Kind {
    Flip(u8),
    Zero(u16),
    CopyFrom(u16, u16),
    Cut,
    Remove,
}

/// A topic, a record and its payload.
type Entries = Vec<(String, Record, Vec<u8>)>;

async fn copy_fixture(dir: &Path) -> Arc<Memory> {
    for entry in fs::read_dir(Path::new(FIXTURE).join("data")).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), dir.join(entry.file_name())).unwrap();
    }
    let metadata = Memory::new();
    for line in fs::read_to_string(Path::new(FIXTURE).join("metadata.txt")).unwrap().lines() {
        let (key, hex) = line.split_once('=').unwrap();
        let value = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap());
        metadata.put(key, value.collect(), None).await.unwrap();
    }
    Arc::new(metadata)
}

async fn read(dir: &Path, metadata: Arc<Memory>) -> Result<Entries, Error> {
    let storage = Storage::on_disk(dir, metadata, Options::new(Budget::new(64 << 20))).await?;
    let entries = async {
        let mut entries = Vec::new();
        for name in storage.list(&NamespaceName::public_default()).await? {
            let log = storage.open(&name, 1, false).await?.unwrap();
            for reader in [log.reader()].into_iter().chain(log.compacted_reader()) {
                let offsets: Vec<_> = (log.end().saturating_sub(100)..log.end()).collect();
                for run in reader.read(&offsets).await? {
                    entries.extend(run.iter().map(|(record, data)| (name.to_string(), *record, data.to_vec())));
                }
            }
        }
        Ok(entries)
    };
    let entries = entries.await;
    storage.close().await?;
    entries
}

fn damage(path: &Path, harm: &Harm) {
    let Ok(mut bytes) = fs::read(path) else { return };
    let len = bytes.len();
    let at = usize::from(harm.at) % bytes.len().max(1);
    match harm.kind {
        _ if len == 0 => {}
        Kind::Flip(bits) => bytes[at] ^= bits,
        Kind::Zero(count) => bytes[at..len.min(at + usize::from(count))].fill(0),
        Kind::CopyFrom(from, count) => {
            let from = usize::from(from) % len;
            bytes.copy_within(from..from + usize::from(count).min(len - from.max(at)), at);
        }
        Kind::Cut => bytes.truncate(at),
        Kind::Remove => return fs::remove_file(path).unwrap(),
    }
    fs::write(path, bytes).unwrap();
}

pub(crate) fn recover(harms: &[Harm], may_harm: fn(&str) -> bool) {
    static WHOLE: OnceLock<Entries> = OnceLock::new();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let whole = WHOLE.get_or_init(|| {
        let dir = tempfile::tempdir().unwrap();
        runtime.block_on(async { read(dir.path(), copy_fixture(dir.path()).await).await.unwrap() })
    });
    // Damage can undo a trim, so entries that the whole folder no longer shows may come back.
    let is_right = |(topic, record, data): &(String, Record, Vec<u8>)| {
        let known = whole.iter().find(|known| known.0 == *topic && known.1.offset == record.offset);
        known.is_none_or(|known| known.1 == *record && known.2 == *data)
    };
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    runtime.block_on(async {
        let metadata = copy_fixture(dir).await;
        let mut names: Vec<_> = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        names.retain(|name| may_harm(name.to_str().unwrap()));
        names.sort();
        let path_of = |harm: &Harm| dir.join(&names[usize::from(harm.file) % names.len()]);
        harms.iter().for_each(|harm| damage(&path_of(harm), harm));

        // Only the journal has a tail, which may be trimmed.
        let may_trim = harms.iter().any(|harm| path_of(harm).extension().is_some_and(|kind| kind == "journal"));
        let is_sound = storage::check(dir, metadata.clone(), |_, _| {}).await.unwrap().problems.is_empty();
        match read(dir, metadata.clone()).await {
            Ok(entries) => assert!(entries.iter().all(is_right) && (may_trim || entries == *whole)),
            Err(error) => assert!(error.is_damage() && !is_sound, "{error}"),
        }
        let losses = storage::salvage(dir, metadata.clone(), |_, _| {}).await.unwrap().problems;
        assert_eq!(storage::check(dir, metadata.clone(), |_, _| {}).await.unwrap().problems, []);
        let kept = read(dir, metadata).await.unwrap();
        assert!(kept.iter().all(is_right));
        for (topic, ..) in whole.iter().filter(|entry| !may_trim && !kept.contains(entry)) {
            assert!(losses.iter().any(|loss| loss.to_string().contains(&format!("{topic:?} loses"))), "{losses:?}");
        }
    });
}

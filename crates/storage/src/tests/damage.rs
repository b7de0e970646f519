//! Files that are changed, cut or removed: never wrong data, and never a silent gap.

use super::fixture::{Image, TOPICS};
use super::model::Model;
use super::*;
use crate::check::Loss;
use crate::check::{check_with, salvage_with};
use crate::format::group::{HEADER_BYTES, Header};
use crate::format::records::{JournalRecord, head_key, journal_key};
use crate::{Error, Report};

#[derive(Clone, Copy, Debug)]
enum Harm {
    Flip(usize),
    Cut(usize),
    Remove,
}

fn harmed(image: &Image, file: &str, harm: Harm) -> Image {
    let mut image = image.clone();
    match harm {
        Harm::Flip(at) => image.files.get_mut(file).unwrap()[at] ^= 1 << (at % 8),
        Harm::Cut(at) => image.files.get_mut(file).unwrap().truncate(at),
        Harm::Remove => _ = image.files.remove(file),
    }
    image
}

async fn check(machine: &Machine) -> Result<Report> {
    check_with(&engine(machine, On::Disk), &mut |_, _| {}).await
}

async fn salvage(machine: &Machine) -> Report {
    salvage_with(&engine(machine, On::Disk), &mut |_, _| {}).await.unwrap()
}

/// Starts a broker, reads everything, and stops it.
async fn contents(machine: &Machine) -> Result<Vec<Model>> {
    let storage = Storage::start(engine(machine, On::Disk)).await?;
    let mut models = Vec::new();
    let read = async {
        for topic in TOPICS {
            models.push(Model::of(&mut storage.open(&name(topic), 1, false).await?.unwrap()).await?);
        }
        Ok(())
    };
    let read = read.await;
    storage.close().await?;
    read.map(|()| models)
}

fn names_file(error: &Error, name: &str) -> bool {
    matches!(error, Error::Damaged { file, .. } if *file == format!("/data/{name}"))
}

/// After a salvage the folder is sound, each entry is either as it was or listed as lost, and publishing works.
async fn check_salvage(machine: &Machine, whole: &[Model], label: &str) {
    let report = salvage(machine).await;
    assert_eq!(check(machine).await.unwrap().problems, [], "{label}");
    let kept = contents(machine).await.unwrap_or_else(|error| panic!("{label}: {error}"));
    for ((topic, whole), kept) in TOPICS.iter().zip(whole).zip(kept) {
        let mine = report.problems.iter().filter(|problem| problem.topic.as_ref().is_none_or(|t| *t == name(topic)));
        let losses: Vec<_> = mine.map(|problem| &problem.loss).filter(|loss| **loss != Loss::Nothing).collect();
        if losses.is_empty() {
            assert!(kept == *whole, "{label}: {topic} has changed");
        }
        // The newest entries and trims can be lost without a trace of which they were.
        let is_vague = losses.iter().any(|loss| matches!(loss, Loss::Commits | Loss::Manifest));
        for entry @ (record, _) in &whole.entries {
            let is_listed =
                losses.iter().any(|loss| matches!(loss, Loss::Entries(range) if range.contains(&record.offset)));
            let is_kept = kept.entries.contains(entry);
            assert!(is_kept != is_listed || (is_vague && record.offset >= kept.end), "{label}: {record:?}, {losses:?}");
            assert!(
                !is_listed || kept.cursors.values().all(|(_, cursor, _)| cursor.is_acked(record.offset)),
                "{label}"
            );
        }
        let is_known = |entry: &(Record, Vec<u8>)| whole.entries.contains(entry) || entry.0.offset < whole.first;
        assert!(kept.entries.iter().all(is_known), "{label}");
        assert!(kept.cursors.values().all(|(_, cursor, _)| !cursor.is_acked(kept.end)), "{label}");
    }
    let storage = start(machine, On::Disk).await;
    publish(&mut open(&storage, "unreleased").await, 1, 10).await;
    storage.close().await.unwrap();
}

#[tokio::test]
async fn after_a_clean_stop_any_damage_is_an_error_that_names_the_file() {
    let machine = Image::load().machine().await;
    let whole = contents(&machine).await.unwrap();
    let storage = start(&machine, On::Disk).await;
    sweep(&storage).await.unwrap();
    storage.close().await.unwrap();
    let image = Image::of(&machine).await;
    let mut cases = 0;
    for (file, bytes) in &image.files {
        let flips = (0..bytes.len()).filter(|at| at % 29 == 0 || [1, 8].contains(&(bytes.len() - at))).map(Harm::Flip);
        for harm in flips.chain((0..bytes.len()).step_by(199).map(Harm::Cut)).chain([Harm::Remove]) {
            let machine = harmed(&image, file, harm).machine().await;
            let label = format!("{file}, {harm:?}");
            let problems = check(&machine).await.unwrap_or_else(|error| panic!("{label}: {error}")).problems;
            assert!(problems.iter().any(|problem| names_file(&problem.cause, file)), "{label}: {problems:?}");
            match contents(&machine).await {
                Ok(found) => assert!(found == whole && problems.iter().all(|p| p.loss == Loss::Nothing), "{label}"),
                Err(error) => assert!(names_file(&error, file), "{label}: {error}"),
            }
            check_salvage(&machine, &whole, &label).await;
            cases += 1;
        }
    }
    println!("{cases} cases in {} files", image.files.len());
    assert!(cases > 200);
}

/// The file, start and unpadded length of each group that a replay reads.
fn groups(image: &Image) -> Vec<(String, usize, usize)> {
    let key = journal_key(1);
    let record = JournalRecord::decode(&key, &image.records.iter().find(|(name, _)| *name == key).unwrap().1).unwrap();
    let mut position = record.start;
    let mut groups = Vec::new();
    loop {
        let file = FileId::of_journal(1, position.file).to_string();
        let bytes = &image.files[&file][position.at as usize..];
        let Some(header) = Header::decode(bytes, record.nonce).filter(|header| header.group == position.group) else {
            return groups;
        };
        let used = bytes[..header.padded_len as usize].iter().rposition(|&byte| byte != 0).unwrap();
        groups.push((file, position.at as usize, used));
        position = header.next(position.at);
    }
}

#[tokio::test]
async fn after_a_crash_only_the_journals_tail_may_be_trimmed() {
    let image = Image::load();
    let whole = contents(&image.machine().await).await.unwrap();
    let groups = groups(&image);
    let mut cases = 0;
    assert!(groups.len() >= 4 && groups[0].0 != groups[groups.len() - 1].0);
    for (index, (file, start, len)) in groups.iter().enumerate() {
        let flips =
            (0..*len).filter(|at| at % 31 == 0 || *at < HEADER_BYTES && at % 8 == 4).map(|at| Harm::Flip(start + at));
        let is_last_file = *file == groups[groups.len() - 1].0;
        let cuts = [0, 20, len / 2].map(|at| Harm::Cut(start + at));
        for harm in flips.chain(cuts).chain([Harm::Remove]) {
            let machine = harmed(&image, file, harm).machine().await;
            let label = format!("{file}, {harm:?}");
            let report = check(&machine).await.unwrap();
            let is_tail = match harm {
                Harm::Flip(_) => index == groups.len() - 1,
                Harm::Cut(_) => is_last_file,
                Harm::Remove => false,
            };
            if is_tail {
                assert!(report.notes[0].ends_with(&format!("offset {start} of /data/{file}")), "{label}: {report:?}");
                let found = contents(&machine).await.unwrap();
                assert!(found[..2] == whole[..2] && found[2].end < whole[2].end, "{label}");
                assert!(
                    found[2]
                        .entries
                        .iter()
                        .all(|entry| whole[2].entries.contains(entry) || entry.0.offset < whole[2].first)
                );
            } else {
                assert!(names_file(&report.problems[0].cause, file), "{label}: {report:?}");
                assert!(names_file(&contents(&machine).await.unwrap_err(), file), "{label}");
                check_salvage(&machine, &whole, &label).await;
            }
            cases += 1;
        }
    }
    println!("{cases} cases in {} groups", groups.len());
}

#[tokio::test]
async fn salvage_keeps_the_blocks_around_a_damaged_one_and_says_what_is_lost() {
    let machine = Machine::roomy();
    let storage = start(&machine, On::Disk).await;
    publish(&mut open(&storage, "t").await, 192, 1024).await;
    storage.close().await.unwrap();
    let file = "00000001-0000000001.segment";
    let machine = harmed(&Image::of(&machine).await, file, Harm::Flip(100_000)).machine().await;

    let mut shown = Vec::new();
    let report = salvage_with(&engine(&machine, On::Disk), &mut |done, total| shown.push((done, total))).await.unwrap();
    assert_eq!((report.entries, shown.last()), (128, Some(&(report.bytes, report.bytes))));
    assert_eq!(
        Vec::from_iter(report.problems.iter().map(ToString::to_string)),
        [format!(
            "/data/{file}, offset 65544: a block of entries fails its checksum; \
             \"persistent://public/default/t\" loses entries 64 to 127"
        )]
    );
    assert!(machine.files().contains_key(&format!("{file}.damaged")));
    assert_eq!(check(&machine).await.unwrap().entries, 128);
    let log = open(&start(&machine, On::Disk).await, "t").await;
    assert_eq!(offsets(&log).await, Vec::from_iter((0..64).chain(128..192)));
}

#[tokio::test]
async fn a_damaged_piece_neither_stops_retirement_nor_is_passed_off_as_sound() {
    let machine = Machine::roomy();
    let storage = start(&machine, On::Disk).await;
    publish(&mut open(&storage, "t").await, 1, 100).await;
    storage.close().await.unwrap();
    let image = Image::of(&machine).await;
    for harm in [Harm::Flip(20), Harm::Remove] {
        let storage = start(&harmed(&image, "00000001-0000000001.segment", harm).machine().await, On::Disk).await;
        let mut log = open(&storage, "t").await;
        for _ in 0..12 {
            publish(&mut log, 1, 100).await;
            retire(&storage, EVERYTHING).await.unwrap();
        }
        assert!(log.reader().read(&[0]).await.unwrap_err().is_damage());
        assert_eq!(log.reader().read(&[1]).await.unwrap()[0].payload(0), payload(1, 100));
    }
}

#[tokio::test]
async fn a_topic_that_cannot_be_opened_can_be_deleted() {
    for on in MEDIA {
        let machine = Machine::roomy();
        let storage = start(&machine, on).await;
        publish(&mut open(&storage, "t").await, 1, 100).await;
        storage.close().await.unwrap();
        let engine = engine(&machine, on);
        let files = engine.medium.list().await.unwrap().into_iter().map(|(file, _)| file);
        engine.medium.delete(files.filter(|file| file.kind == Kind::Checkpoint).collect()).await.unwrap();

        let storage = Storage::start(engine).await.unwrap();
        assert!(storage.open(&name("t"), 1, false).await.unwrap_err().is_damage());
        assert_eq!(storage.delete(&name("t"), 0).await, Err(Error::Fenced));
        assert_eq!(storage.exists(&name("t")).await, Ok(true));
        storage.delete(&name("t"), 1).await.unwrap();
        assert_eq!(storage.exists(&name("t")).await, Ok(false));
        sweep(&storage).await.unwrap();
        assert_eq!(sizes(&machine, on, Kind::Segment).await.len(), 0);
        assert_eq!(open(&storage, "t").await.end(), 0);
    }
}

#[tokio::test]
async fn salvage_drops_a_head_that_cannot_be_read() {
    let mut image = Image::load();
    image.records.iter_mut().find(|(key, _)| *key == head_key(&name("released"))).unwrap().1.truncate(40);
    let machine = image.machine().await;
    assert!(Storage::start(engine(&machine, On::Disk)).await.unwrap_err().is_damage());
    assert_eq!(Vec::from_iter(salvage(&machine).await.problems.into_iter().map(|problem| problem.loss)), [Loss::Topic]);
    assert_eq!(start(&machine, On::Disk).await.list(name("t").namespace()).await.unwrap().len(), 2);
}

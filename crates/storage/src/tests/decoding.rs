//! Bytes that have the right checksums and are wrong all the same, made by changing the fixture's.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::fixture::Image;
use crate::format::file::{FileId, Kind, Part, read_directory};
use crate::format::group::{Header, SECTOR, read_commits};
use crate::format::records::{JournalRecord, journal_key};
use crate::fuzzing;

fn mutate(bytes: &[u8], random: &mut StdRng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..random.random_range(0..3) {
        let at = random.random_range(0..bytes.len().max(1)).min(bytes.len());
        let (removed, added) = match random.random_range(0..4) {
            0 => (1, vec![0]),
            1 => (1, vec![random.random()]),
            2 => (1, [vec![0xff; random.random_range(1..10)], vec![random.random_range(0..0x80)]].concat()),
            _ => (random.random_range(0..9), Vec::new()),
        };
        bytes.splice(at..(at + removed).min(bytes.len()), added);
    }
    bytes
}

#[test]
fn no_commit_makes_a_replay_panic() {
    let image = Image::load();
    let mut random = StdRng::seed_from_u64(0);
    let record = image.records.iter().find(|(key, _)| *key == journal_key(1)).unwrap();
    let nonce = JournalRecord::decode("", &record.1).unwrap().nonce;
    let mut samples = Vec::new();
    for (file, at) in image.files.values().flat_map(|file| (0..file.len()).step_by(SECTOR).map(move |at| (file, at))) {
        let commits =
            Header::decode(&file[at..], nonce).and_then(|header| read_commits(&header, file, at as u32, true));
        samples.extend(commits.into_iter().flatten().map(|(_, commit)| commit.changes));
    }
    let mut applied = 0;
    for _ in 0..10_000 {
        // Cut at random, so that every kind of change gets to come first.
        let sample = &samples[random.random_range(0..samples.len())];
        let start = random.random_range(0..sample.len());
        let part = mutate(&sample[start..random.random_range(start..=sample.len())], &mut random);
        applied += fuzzing::journal(&[b"\x06\x00\x01s\x05\x01\x00\x00\x00\x00\x00", &part]);
    }
    assert!(applied > 10_100, "{applied}");
}

#[test]
fn no_part_of_a_file_makes_a_decoder_panic() {
    let image = Image::load();
    let mut random = StdRng::seed_from_u64(0);
    let mut samples: Vec<_> = image.records.iter().map(|(_, value)| value.to_vec()).collect();
    for (_, file) in
        image.files.iter().filter(|(name, _)| FileId::parse(name).is_some_and(|id| id.kind != Kind::Journal))
    {
        for part in read_directory(file).unwrap() {
            match part {
                Part::Blob(blob) => samples.push(blob.span.of(file).unwrap().into()),
                Part::Piece { piece, .. } => {
                    let table = piece.table.span.of(file).unwrap();
                    let mut described = Vec::new();
                    piece.encode(&mut described);
                    samples.extend([[&described, table].concat(), [&[1, 1], &described[..]].concat()]);
                    for block in piece.blocks(table).unwrap() {
                        described.clear();
                        block.encode(&mut described);
                        samples
                            .push([&described, &file[block.index_at as usize..][..block.index_len as usize]].concat());
                    }
                }
            }
        }
    }
    let mut attempt = |_| fuzzing::segment(&mutate(&samples[random.random_range(0..samples.len())], &mut random));
    assert!((0..10_000).map(&mut attempt).sum::<usize>() > 3000);
}

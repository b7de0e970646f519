//! Reading and searching around damage.

use std::ops::Range;

use super::*;
use crate::Search;
use crate::format::piece::Piece;

/// Three pieces of three blocks of 64 entries. Each block's times are 10 more than those of the block before.
async fn nine_blocks(machine: &Machine, on: On) -> Vec<Piece> {
    let storage = start(machine, on).await;
    let mut log = open(&storage, "t").await;
    for block in 0..9 {
        let mut entries = RunBuilder::default();
        for offset in 64 * block..64 * (block + 1) {
            let mut record = Record::new(0);
            record.max_publish_time = 10 * block;
            entries.push(record, &payload(offset, 1024));
        }
        log.append(entries, 10 * block).unwrap();
        settle(&mut log).await.unwrap();
        if block % 3 == 2 {
            retire(&storage, EVERYTHING).await.unwrap();
        }
    }
    let pieces = storage.session().await.unwrap().held.lock()[&name("t")].state.lock().manifest.pieces.clone();
    storage.close().await.unwrap();
    pieces
}

/// Changes the file of the middle piece, and checks that exactly `lost` is lost.
async fn check(harm: fn(&Piece, &mut Vec<u8>), lost: Range<u64>, is_index_lost: bool) {
    for on in MEDIA {
        let machine = Machine::roomy();
        let piece = nine_blocks(&machine, on).await.remove(1);
        let medium = engine(&machine, on).medium.clone();
        let mut bytes = medium.get(piece.file().to_string()).await.unwrap().unwrap().to_vec();
        harm(&piece, &mut bytes);
        medium.delete(vec![piece.file()]).await.unwrap();
        if !bytes.is_empty() {
            medium.put(piece.file(), vec![bytes.into()]).await.unwrap();
        }

        let storage = start(&machine, on).await;
        let log = open(&storage, "t").await;
        let reader = log.reader();
        assert_eq!(reader.damage(0..u64::MAX).await, Ok(vec![lost.clone()]));
        assert_eq!(reader.damage(lost.start + 1..lost.start + 2).await, Ok(vec![lost.clone()]));
        assert_eq!(reader.damage(0..lost.start).await, Ok(vec![]));
        assert_eq!(reader.damage(lost.end..u64::MAX).await, Ok(vec![]));
        assert!(reader.read(&[lost.start]).await.unwrap_err().is_damage());
        let sound: Vec<u64> = (0..log.end()).filter(|offset| !lost.contains(offset)).collect();
        let runs = reader.read(&sound).await.unwrap();
        assert!(runs.iter().flat_map(|run| run.records()).map(|record| record.offset).eq(sound));

        let before = reader.index(lost.start - 2, 1000).await.unwrap();
        assert!(if is_index_lost { before.len() == 2 } else { before.len() > 2 });
        assert_eq!(reader.index(lost.start, 1).await.is_err(), is_index_lost);
        for block in 0..=9 {
            let expected = if lost.contains(&(64 * block)) { lost.start } else { 64 * block };
            assert_eq!(reader.find(Search::BrokerTime(10 * block)).await, Ok(expected));
            assert_eq!(reader.find(Search::PublishTime(10 * block)).await, Ok(expected));
            let by_size = reader.find(Search::BytesToEnd((9 - block) << 16)).await.unwrap();
            assert!(by_size == 64 * block || (lost.contains(&(64 * block - 1)) && by_size == lost.start));
        }
    }
}

#[tokio::test]
async fn a_damaged_payload_costs_its_block() {
    check(|piece, file| file[piece.at as usize + 100_000] ^= 1, 256..320, false).await;
}

#[tokio::test]
async fn a_damaged_index_costs_its_block() {
    check(|piece, file| file[(piece.at + piece.data_len + piece.table.span.at) as usize / 2] ^= 1, 256..320, true)
        .await;
}

#[tokio::test]
async fn a_damaged_table_or_a_missing_file_costs_its_piece() {
    check(|piece, file| file[piece.table.span.at as usize] ^= 1, 192..384, true).await;
    check(|_, file| file.truncate(1000), 192..384, true).await;
    check(|_, file| file.clear(), 192..384, true).await;
}

#[tokio::test]
async fn a_store_that_does_not_answer_is_not_damage() {
    let machine = Machine::roomy();
    nine_blocks(&machine, On::ObjectStore).await;
    let storage = start(&machine, On::ObjectStore).await;
    let log = open(&storage, "t").await;
    machine.state().store_is_down = true;
    assert!(!log.reader().damage(0..1000).await.unwrap_err().is_damage());
    assert!(!log.reader().find(Search::BrokerTime(40)).await.unwrap_err().is_damage());
}

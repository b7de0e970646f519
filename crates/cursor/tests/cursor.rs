//! The cursor against a plain model, and its stored form.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use cursor::{ACK_SET_WORDS_MAX, Acked, Cursor, DecodeError, OFFSET_LIMIT};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[derive(Clone, Debug)]
enum Step {
    Ack(Range<u64>),
    AckBefore(u64),
    AckPart(u64, u64),
    Redeliver(u64),
    Reload,
}

/// Offsets in clusters: within a page, across pages, at the window's edge, and far past it.
fn offset() -> impl Strategy<Value = u64> {
    let cluster = prop::sample::select(vec![0, 0, 500, 1530, 2040, 6130, 1 << 20, (1 << 20) + 2040, 3 << 19, 1 << 40]);
    (cluster, 0..24u64).prop_map(|(cluster, near)| cluster + near)
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        12 => (offset(), 1..4u64).prop_map(|(start, length)| Step::Ack(start..start + length)),
        1 => (offset(), 500..1600u64).prop_map(|(start, length)| Step::Ack(start..start + length)),
        1 => (offset(), 1990..6200u64).prop_map(|(start, length)| Step::Ack(start..start + length)),
        1 => (offset(), offset(), offset()).prop_map(|(a, b, c)| Step::AckBefore(a.min(b).min(c))),
        3 => (offset(), 0..8u64).prop_map(|(offset, bits)| Step::AckPart(offset, bits)),
        2 => offset().prop_map(Step::Redeliver),
        1 => Just(Step::Reload),
    ]
}

#[derive(Default)]
struct Model {
    first: u64,
    acked: BTreeSet<u64>,
    parts: BTreeMap<u64, u64>,
    redeliveries: BTreeMap<u64, u32>,
}

impl Model {
    fn is_acked(&self, offset: u64) -> bool {
        offset < self.first || self.acked.contains(&offset)
    }

    fn backlog(&self, end: u64) -> u64 {
        end.saturating_sub(self.first) - self.acked.range(..end).count() as u64
    }

    fn apply(&mut self, cursor: &mut Cursor, step: Step) {
        match step {
            Step::Ack(range) => {
                for offset in range {
                    assert_eq!(cursor.ack(offset), offset >= self.first && self.acked.insert(offset));
                }
            }
            Step::AckBefore(offset) => {
                assert_eq!(cursor.ack_before(offset), self.backlog(offset));
                self.first = self.first.max(offset);
                self.acked = self.acked.split_off(&offset);
            }
            Step::AckPart(offset, bits) => {
                let left = self.parts.get(&offset).map_or(bits, |before| before & bits);
                let expected = if self.is_acked(offset) || self.parts.insert(offset, left) == Some(left) {
                    Acked::Already
                } else if left == 0 {
                    self.acked.insert(offset);
                    Acked::Wholly
                } else {
                    Acked::Partly
                };
                assert_eq!(cursor.ack_part(offset, &[bits, 0]), expected);
            }
            Step::Redeliver(offset) => {
                cursor.count_redelivery(offset);
                *self.redeliveries.entry(offset).or_default() += 1;
            }
            Step::Reload => *cursor = Cursor::decode(&encoded(cursor)).unwrap(),
        }
        while self.acked.remove(&self.first) {
            self.first += 1;
        }
    }

    fn compare(&self, cursor: &Cursor, probe: u64) {
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for &offset in &self.acked {
            match ranges.last_mut() {
                Some(last) if last.end == offset => last.end += 1,
                _ => ranges.push(offset..offset + 1),
            }
        }
        assert_eq!(cursor.first_unacked(), self.first);
        assert_eq!(cursor.acked_ranges().collect::<Vec<_>>(), ranges);
        assert_eq!(cursor.holes(), ranges.len() as u64);
        assert_eq!((cursor.backlog(probe), cursor.backlog(1 << 50)), (self.backlog(probe), self.backlog(1 << 50)));
        assert_eq!(cursor.is_acked(probe), self.is_acked(probe));
        assert_eq!(Some(cursor.next_unacked(probe)), (probe.max(self.first)..).find(|o| !self.is_acked(*o)));
        let mut words = [0; 3];
        cursor.copy_unacked(probe / 64, &mut words);
        let is_set = |index: u64| words[index as usize / 64] >> (index % 64) & 1 == 1;
        assert!((0..192).all(|index| is_set(index) != self.is_acked(probe / 64 * 64 + index)));
        for (&offset, bits) in &self.parts {
            assert_eq!(cursor.unacked_bits(offset), (!self.is_acked(offset)).then_some(&[*bits][..]));
        }
        for (&offset, &count) in &self.redeliveries {
            assert_eq!(cursor.redeliveries(offset), if self.is_acked(offset) { 0 } else { count });
        }
    }
}

fn encoded(cursor: &Cursor) -> Vec<u8> {
    let mut bytes = Vec::new();
    cursor.encode(&mut bytes);
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_cursor_agrees_with_a_plain_set(steps in prop::collection::vec((step(), offset()), 0..50)) {
        let mut cursor = Cursor::new(0);
        let mut model = Model::default();
        for (step, probe) in steps {
            model.apply(&mut cursor, step);
            model.compare(&cursor, probe);
        }
    }

    #[test]
    fn changed_bytes_are_refused_or_give_a_sound_cursor(place in 0..STORED.len(), byte: u8) {
        let mut bytes = STORED.to_vec();
        bytes[place] = byte;
        if let Ok(cursor) = Cursor::decode(&bytes) {
            prop_assert!(!cursor.is_acked(cursor.first_unacked()));
            prop_assert_eq!(Cursor::decode(&encoded(&cursor)), Ok(cursor));
        }
    }
}

const STORED: &[u8] = &[1, 0xac, 2, 2, 2, 1, 1, 0, 2, 1, 6, 0, 1, 2, 0];

#[test]
fn the_stored_form_does_not_change() {
    let mut cursor = Cursor::new(300);
    assert!([302, 303, 305].into_iter().all(|offset| cursor.ack(offset)));
    cursor.ack_part(301, &[0b110]);
    cursor.count_redelivery(300);
    cursor.count_redelivery(300);
    assert_eq!(encoded(&cursor), STORED);
    assert_eq!(Cursor::decode(STORED), Ok(cursor));
}

#[test]
fn cut_padded_or_newer_bytes_are_refused() {
    for length in 0..STORED.len() {
        assert_eq!(Cursor::decode(&STORED[..length]), Err(DecodeError::Damaged(length)));
    }
    assert_eq!(Cursor::decode(&[STORED, &[0]].concat()), Err(DecodeError::Damaged(STORED.len())));
    assert_eq!(Cursor::decode(&[2, 0, 0, 0, 0]), Err(DecodeError::Version(2)));
}

#[test]
fn one_old_hole_does_not_make_memory_grow_with_the_acks() {
    let mut cursor = Cursor::new(0);
    assert!((1..2_500_000).all(|offset| cursor.ack(offset)));
    assert!(cursor.memory_bytes() < 140_000, "{}", cursor.memory_bytes());
    assert_eq!((cursor.holes(), cursor.backlog(2_500_000)), (1, 1));
    cursor.ack(0);
    assert_eq!(cursor.first_unacked(), 2_500_000);
    assert!(cursor.memory_bytes() < 1000);
}

#[test]
fn scattered_holes_take_about_a_bit_an_entry_and_few_acks_take_less() {
    for (unacked_run, bytes_max) in [(9, 190_000), (99, 80_000)] {
        // The ack far ahead moves the first million entries out of the window.
        let mut cursor = Cursor::new(0);
        (unacked_run..1 << 20).step_by(unacked_run as usize + 1).for_each(|offset| _ = cursor.ack(offset));
        cursor.ack(1 << 30);
        let reloaded = Cursor::decode(&encoded(&cursor)).unwrap();
        let window_bytes = 128 << 10;
        assert!(reloaded == cursor && cursor.holes() == (1 << 20) / (unacked_run + 1) + 1);
        assert!(cursor.memory_bytes() < bytes_max + window_bytes, "{}", cursor.memory_bytes());
    }
}

#[test]
fn an_old_page_takes_acks_in_any_order_and_leaves_a_clone_unchanged() {
    let mut cursor = Cursor::new(0);
    cursor.ack(1 << 30);
    let empty = cursor.memory_bytes();
    for count in 0..2048 {
        let offset = 2048 + count * 997 % 2048;
        let before = cursor.clone();
        assert!(cursor.ack(offset) && !cursor.ack(offset) && !before.is_acked(offset));
        assert_eq!(cursor.backlog(4096), 4095 - count);
    }
    assert_eq!(cursor.acked_ranges().next(), Some(2048..4096));
    cursor.ack_before(2048);
    assert_eq!(cursor.memory_bytes(), empty);
}

#[test]
fn bits_past_the_batch_are_not_counted() {
    let mut cursor = Cursor::new(0);
    cursor.ack_part(0, &[!0b1111, u64::MAX]);
    assert_eq!([10, 64, 70].map(|messages| cursor.unacked_messages(0, messages)), [6, 60, 66]);
    assert_eq!(cursor.unacked_messages(1, 10), 10);
}

#[test]
fn what_is_out_of_range_is_ignored() {
    let mut cursor = Cursor::new(0);
    assert!(!cursor.ack(u64::MAX));
    assert_eq!(cursor.ack_part(0, &vec![1; ACK_SET_WORDS_MAX + 1]), Acked::Already);
    assert!(cursor.ack(OFFSET_LIMIT - 1));
    assert_eq!(Cursor::decode(&encoded(&cursor)).as_ref(), Ok(&cursor));
    assert_eq!(cursor.ack_before(u64::MAX), OFFSET_LIMIT - 1);
    assert_eq!(cursor.next_unacked(u64::MAX), u64::MAX);
}

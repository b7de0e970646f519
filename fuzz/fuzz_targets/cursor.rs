//! Any bytes are refused or give a sound cursor, which then takes acks as a set would and is stored without loss.

#![no_main]

use cursor::{Cursor, OFFSET_LIMIT};
use libfuzzer_sys::arbitrary::{self, Arbitrary};

#[derive(Arbitrary, Debug)]
enum Step {
    Ack,
    AckBefore,
    AckPart(Vec<u64>),
    Redeliver,
}

fn check_stored_form(cursor: &Cursor) {
    let mut bytes = Vec::new();
    cursor.encode(&mut bytes);
    assert_eq!(Cursor::decode(&bytes).as_ref(), Ok(cursor));
    assert!(!cursor.is_acked(cursor.first_unacked()));
    assert_eq!(cursor.holes(), cursor.acked_ranges().count() as u64);
    let acked: u64 = cursor.acked_ranges().map(|range| range.end - range.start).sum();
    assert_eq!(cursor.backlog(OFFSET_LIMIT), OFFSET_LIMIT - cursor.first_unacked() - acked);
}

libfuzzer_sys::fuzz_target!(|input: (Vec<(Step, u16, u8)>, &[u8])| {
    let (steps, stored) = input;
    let mut cursor = Cursor::decode(stored).unwrap_or_else(|_| Cursor::new(0));
    check_stored_form(&cursor);
    for (step, distance, scale) in steps {
        let offset = cursor.first_unacked().saturating_add(u64::from(distance) << (scale % 48)).min(OFFSET_LIMIT - 1);
        let was_acked = cursor.is_acked(offset);
        let backlog = cursor.backlog(OFFSET_LIMIT);
        let newly_acked = match step {
            Step::Ack => {
                assert_eq!((cursor.ack(offset), cursor.is_acked(offset)), (!was_acked, true));
                u64::from(!was_acked)
            }
            Step::AckBefore => cursor.ack_before(offset),
            Step::AckPart(bits) => u64::from(cursor.ack_part(offset, &bits) == cursor::Acked::Wholly),
            Step::Redeliver => {
                cursor.count_redelivery(offset);
                assert_eq!(cursor.redeliveries(offset) == 0, was_acked);
                0
            }
        };
        assert_eq!(cursor.backlog(OFFSET_LIMIT), backlog - newly_acked);
    }
    check_stored_form(&cursor);
});

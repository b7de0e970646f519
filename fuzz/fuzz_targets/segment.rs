//! Indexes, tables, checkpoints and heads made of any bytes, and recovery with any damage to the files that hold them.

#![no_main]

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use libfuzzer_sys::fuzz_target;

#[path = "storage/recovery.rs"]
mod recovery;

#[derive(Arbitrary, Debug)]
struct Input<'a> {
    /// Recovery takes a thousand times as long, so few inputs ask for it.
    recovery_choice: u8,
    harm: Option<[recovery::Harm; 2]>,
    bytes: &'a [u8],
}

fuzz_target!(|input: Input| {
    match input.harm {
        Some(harm) if input.recovery_choice == 0 => recovery::recover(&harm, |name| name != "format"),
        _ => _ = storage::fuzzing::segment(input.bytes),
    }
});

//! Commits with any changes in them, and recovery of a crashed broker's journal with any damage.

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
    commits: Vec<&'a [u8]>,
}

fuzz_target!(|input: Input| {
    match input.harm {
        Some(harm) if input.recovery_choice == 0 => recovery::recover(&harm, |name| name.ends_with(".journal")),
        _ => _ = storage::fuzzing::journal(&input.commits),
    }
});

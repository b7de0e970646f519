//! Any body of an admin request is read or refused, without a panic and within the cap on memory.

#![no_main]

use libfuzzer_sys::fuzz_target;

fuzz_target!(|bytes: &[u8]| admin::fuzzing::read_body(bytes));

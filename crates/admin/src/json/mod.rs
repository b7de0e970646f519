//! Reads JSON bodies in place. No tree of values is built, so a part that no handler asks for costs no memory.

mod lenient;
mod measure;

pub(crate) use lenient::{Fields, Json};
pub(crate) use measure::measure;

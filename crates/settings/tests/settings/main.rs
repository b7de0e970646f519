//! Settings as people write them, and the policies that follow from them.

mod files;
mod manual;
mod policies;
mod pulsar;
mod refusals;

use settings::{Error, Loaded, Loader};

fn load(bytes: impl AsRef<[u8]>) -> Result<Loaded, Error> {
    let mut loader = Loader::new();
    loader.file("b.conf", bytes.as_ref())?;
    loader.finish()
}

//! Work that only a bundle's owner can do. Any broker takes the call, and does the work or passes it on to the owner.

pub(crate) mod handler;
pub(crate) mod owners;
pub(crate) mod request;
pub(crate) mod transport;

#![doc = include_str!("../README.md")]

mod authenticator;
mod certificate;
mod client_verifier;
pub mod keys;
mod password;
mod rules;
mod tls;
mod token;

pub use authenticator::{Authenticator, Identity, ROLE_BYTES_MAX, Refusal};
pub use certificate::Validity;
pub use rules::{Action, Facts, Grants, Operation, allows};
pub use tls::{Peer, Port, Tls, crypto_provider};

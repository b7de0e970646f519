//! Each promise by example. The simulator, in `examples/sim`, checks them in combination.

mod backoff;
mod chunks;
mod delays;
mod keys;
mod limits;
mod permits;
mod rig;
mod single;
mod times;

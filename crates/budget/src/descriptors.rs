//! Keeps connections from taking the file descriptors that storage needs.
//!
//! The system always hands out the lowest free descriptor. So if a connection is refused whenever its own descriptor is
//! among the highest that the limit allows, those stay free for everything else. This needs no count, and it follows a
//! limit that is changed while the process runs.

use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{Resource, getrlimit};

/// The descriptors that no connection may keep. A low limit has a third of its descriptors kept in this way.
const RESERVE_MAX: u64 = 512;

/// Whether a connection of the binary protocol that was just accepted may stay. A sixteenth of the room for
/// connections is left to the web ports, so that probes and operators still get in.
pub fn has_room_for_client(socket: impl AsFd) -> bool {
    let room = room_for_connections();
    number(socket) < room - room / 16
}

/// Whether a connection to a web port that was just accepted may stay.
pub fn has_room_for_web(socket: impl AsFd) -> bool {
    number(socket) < room_for_connections()
}

fn room_for_connections() -> u64 {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    limit - RESERVE_MAX.min(limit / 3)
}

fn number(socket: impl AsFd) -> u64 {
    socket.as_fd().as_raw_fd().unsigned_abs().into()
}

//! Counting connections against their limits.

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use budget::descriptors;
use parking_lot::Mutex;
use settings::Settings;

use crate::end::Refusal;

/// How often the log tells of refused connections.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// The open connections of all ports.
#[derive(Clone, Default)]
pub(crate) struct Admission(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    all: usize,
    by_address: HashMap<IpAddr, usize>,
    warned_at: Option<Instant>,
}

/// One connection's place, until it is dropped.
pub(crate) struct Admitted(Admission, IpAddr);

impl Admission {
    pub(crate) fn admit(&self, socket: impl AsFd, address: IpAddr, settings: &Settings) -> Result<Admitted, Refusal> {
        let mut counts = self.0.lock();
        let from_there = counts.by_address.get(&address).copied().unwrap_or(0);
        let limits = [
            (counts.all, settings.broker_max_connections, "brokerMaxConnections"),
            (from_there, settings.broker_max_connections_per_ip, "brokerMaxConnectionsPerIp"),
        ];
        let reached = match limits.into_iter().find(|&(count, limit, _)| limit > 0 && count >= limit) {
            Some((_, limit, key)) => Some(format!("{key}={limit}")),
            None if descriptors::has_room_for_client(socket) => None,
            None => Some("the broker's limit on open files, `ulimit -n`".into()),
        };
        if let Some(limit) = reached {
            metrics::counter!("pulsar_connection_create_fail_count").increment(1);
            if counts.warned_at.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) {
                counts.warned_at = Some(Instant::now());
                tracing::warn!(open = counts.all, "refusing connections because of {limit}");
            }
            return Err(Refusal::not_allowed(format!("Reached the maximum number of connections ({limit})")));
        }
        counts.all += 1;
        counts.by_address.insert(address, from_there + 1);
        metrics::gauge!("pulsar_active_connections").increment(1);
        metrics::counter!("pulsar_connection_created_total_count").increment(1);
        Ok(Admitted(self.clone(), address))
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        counts.all -= 1;
        if let Some(count @ 2..) = counts.by_address.remove(&self.1) {
            counts.by_address.insert(self.1, count - 1);
        }
        metrics::gauge!("pulsar_active_connections").decrement(1);
        metrics::counter!("pulsar_connection_closed_total_count").increment(1);
    }
}

//! Clients that want more than the broker can give: producers with no window, consumers that never read, and connections.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use client::{Client, Connection};
use futures::future::try_join_all;
use futures::{StreamExt, stream};
use protocol::command::{self, SubType};
use protocol::{Command, Kind, MessageMetadata, request};
use tokio::time::timeout;

use super::rig::STALL_MAX;
use super::traffic::{subscription, topic};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// There is one topic for each size of message.
const SIZES: [usize; 8] = [128, KIB, KIB, 16 * KIB, 16 * KIB, 200 * KIB, MIB, 4 * MIB];
const PRODUCERS_PER_TOPIC: usize = 2;
const DEAF_PER_TOPIC: u64 = 25;
const CONNECTING_AT_ONCE: usize = 100;

/// Producers that never wait for a receipt, on topics whose consumers grant every permit and never read their sockets.
pub(super) struct MessageFlood {
    producers: Vec<(Connection, usize)>,
    _deaf_consumers: Vec<Connection>,
}

impl MessageFlood {
    pub(super) async fn connect(client: &Client) -> Result<Self> {
        let mut producers = Vec::new();
        let mut deaf_consumers = Vec::new();
        for (index, size) in SIZES.into_iter().enumerate() {
            let topic = topic(&format!("flood-{index}"));
            for number in 0..DEAF_PER_TOPIC {
                let mut connection = client.connect_to_owner(&topic).await?;
                let request = subscription(&topic, &format!("deaf-{number}"), SubType::Shared, 0);
                connection.call(Command::Subscribe(request)).await?;
                request::flow(connection.output(), 0, i32::MAX as u32);
                connection.exchange().await?;
                deaf_consumers.push(connection);
            }
            for _ in 0..PRODUCERS_PER_TOPIC {
                let mut connection = client.connect_to_owner(&topic).await?;
                let request = command::Producer { topic: topic.clone(), ..Default::default() };
                connection.call(Command::Producer(request)).await?;
                producers.push((connection, size));
            }
        }
        Ok(Self { producers, _deaf_consumers: deaf_consumers })
    }

    /// Publishes until values of `bytes` in all have their receipts.
    pub(super) async fn run(&mut self, bytes: u64) -> Result<()> {
        let stored = Cell::new(0);
        let flood = async |(connection, size): &mut (Connection, usize)| {
            let mut frames = Vec::new();
            let metadata = MessageMetadata { producer_name: "flood".into(), publish_time: 1, ..Default::default() };
            request::send(&mut frames, 0, &metadata, &vec![0; *size]);
            let frames = frames.repeat(MIB.div_ceil(*size));
            while stored.get() < bytes {
                if connection.unwritten() < MIB {
                    connection.output().extend_from_slice(&frames);
                }
                timeout(STALL_MAX, connection.exchange()).await.context("a producer is not served")??;
                while let Some(frame) = connection.next_frame()? {
                    ensure!(frame.kind() == Some(Kind::SendReceipt), "a producer got {:?}", frame.command());
                    stored.update(|stored| stored + *size as u64);
                }
                tokio::task::yield_now().await;
            }
            Ok(())
        };
        try_join_all(self.producers.iter_mut().map(flood)).await.map(drop)
    }
}

/// Opens connections that do nothing, until there are `count` or the broker takes no more.
pub(super) async fn open_idle(client: &Client, count: u64) -> Vec<Connection> {
    let attempts = stream::iter(0..count).map(|_| client.connect()).buffer_unordered(CONNECTING_AT_ONCE);
    attempts
        .take_while(|attempt| std::future::ready(attempt.is_ok()))
        .filter_map(async |attempt| attempt.ok())
        .collect()
        .await
}

/// Opens connections until the broker refuses one, holds them for a while, and gives their number.
pub(super) async fn exhaust_files(client: &Client, files_max: u64) -> Result<usize> {
    let taken = open_idle(client, files_max).await;
    ensure!((taken.len() as u64) < files_max, "the broker took more connections than it may have files");
    tokio::time::sleep(Duration::from_secs(3)).await;
    Ok(taken.len())
}

/// Fails unless the broker still answers on each connection.
pub(super) async fn check_alive(connections: &mut [Connection]) -> Result<()> {
    for connection in connections {
        let request = command::Lookup { topic: topic("probe"), ..Default::default() };
        connection.call(Command::Lookup(request)).await.context("an idle connection was dropped")?;
    }
    Ok(())
}

//! Brokers on one ZooKeeper and one MinIO.

use std::path::Path;

use anyhow::Result;

use crate::{Broker, Minio, Proxy, ZooKeeper};

/// A broker, and the proxies through which only it reaches the two servers.
pub struct Member {
    /// The broker.
    pub broker: Broker,
    /// Its way to ZooKeeper.
    pub zookeeper: Proxy,
    /// Its way to the object store.
    pub store: Proxy,
}

/// A whole cluster.
pub struct Cluster {
    /// The brokers.
    pub members: Vec<Member>,
    /// The metadata and lock store.
    pub zookeeper: ZooKeeper,
    /// The object store.
    pub minio: Minio,
}

impl Cluster {
    /// Starts `count` brokers with the same `key=value` settings. Each process gets a folder in `folder`.
    pub async fn start(program: &Path, folder: &Path, count: usize, settings: &[String]) -> Result<Self> {
        let zookeeper = folder.join("zookeeper");
        let minio = folder.join("minio");
        let (zookeeper, minio) = tokio::try_join!(ZooKeeper::start(&zookeeper), Minio::start(&minio))?;
        let mut members = Vec::new();
        for index in 0..count {
            let zookeeper = Proxy::start(zookeeper.port).await?;
            let store = Proxy::start(minio.port).await?;
            let urls =
                [format!("metadataStoreUrl=zk:127.0.0.1:{}", zookeeper.port), format!("objectStoreUrl={}", Minio::URL)];
            let folder = folder.join(format!("broker-{index}"));
            let settings = [&urls, settings].concat();
            let broker = Broker::start(program, "broker", &folder, &settings, &Minio::environment(store.port)).await?;
            members.push(Member { broker, zookeeper, store });
        }
        Ok(Self { members, zookeeper, minio })
    }

    /// The brokers' ports for the binary protocol.
    pub fn ports(&self) -> Vec<u16> {
        self.members.iter().map(|member| member.broker.port).collect()
    }
}

//! The faults, and a seeded order for them.

use std::time::Duration;

use anyhow::{Context, Result};
use harness::{Cluster, Fault, Proxy, Signal, eventually};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::Value;
use tokio::time::sleep;

use crate::clients::Topic;
use crate::workload::{NAMESPACE, STUCK_AFTER};

pub(crate) const SESSION: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(crate) enum Kind {
    Kill,
    KillAndWipe,
    Terminate,
    Pause,
    ZookeeperRestart,
    ZookeeperSilent,
    ZookeeperDropsReplies,
    ZookeeperCutsReplies,
    StoreSlow,
    StoreRejects,
    StoreCutsReplies,
    StoreDown,
    UnloadTopic,
    UnloadNamespace,
    Split,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Step {
    pub(crate) kind: Kind,
    /// Chooses the topic, whose owner is the victim.
    pub(crate) target: usize,
    /// From 0 to 1: how long the fault lasts, within the range for its kind.
    length: f64,
    /// The next fault comes while the cluster is still recovering.
    pub(crate) hurried: bool,
}

/// Deals the kinds like a deck, so that even a short run repeats none.
pub(crate) fn steps(kinds: &[Kind], count: usize, seed: u64) -> Vec<Step> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut deck = Vec::new();
    let deal = || {
        if deck.is_empty() {
            deck = kinds.to_vec();
            deck.shuffle(&mut rng);
        }
        let target = rng.random_range(0..1 << 20);
        let length = rng.random();
        let hurried = rng.random_ratio(1, 3);
        Some(Step { kind: deck.pop()?, target, length, hurried })
    };
    std::iter::from_fn(deal).take(count).collect()
}

/// The index of the member that owns the topic.
pub(crate) async fn owner(cluster: &Cluster, topic: &Topic) -> Result<usize> {
    let connection = eventually(STUCK_AFTER, || topic.connect(STUCK_AFTER)).await.context("the topic has no owner")?;
    let is_owner = |port: &u16| connection.address() == format!("127.0.0.1:{port}");
    cluster.ports().iter().position(is_owner).context("the owner is no member")
}

async fn disturb(proxy: &Proxy, fault: Fault, length: Duration) {
    proxy.set(fault);
    sleep(length).await;
    proxy.set(Fault::None);
}

impl Step {
    /// Applies the fault and takes it away again.
    pub(crate) async fn apply(&self, cluster: &mut Cluster, victim: usize, topic: &Topic) -> Result<()> {
        // From well within a session timeout to well past it.
        let length = SESSION.mul_f64(0.1 + 1.7 * self.length);
        let member = &mut cluster.members[victim];
        match self.kind {
            Kind::Kill | Kind::KillAndWipe | Kind::Terminate => {
                match self.kind {
                    Kind::Terminate => member.broker.terminate().await?,
                    _ => member.broker.kill()?,
                }
                if self.kind == Kind::KillAndWipe {
                    member.broker.wipe()?;
                }
                sleep(length / 2).await;
                member.broker.restart().await?;
            }
            Kind::Pause => {
                member.broker.signal(Signal::STOP)?;
                sleep(SESSION * 3 / 2 + length / 2).await;
                member.broker.signal(Signal::CONT)?;
            }
            Kind::ZookeeperRestart => {
                cluster.zookeeper.kill();
                sleep(length / 2).await;
                cluster.zookeeper.restart().await?;
            }
            Kind::ZookeeperSilent => disturb(&member.zookeeper, Fault::Silence, length).await,
            Kind::ZookeeperDropsReplies => disturb(&member.zookeeper, Fault::DropReplies, length).await,
            Kind::ZookeeperCutsReplies => disturb(&member.zookeeper, Fault::CutReplies(0.05), length).await,
            Kind::StoreSlow => disturb(&member.store, Fault::Delay(length / 4), length).await,
            Kind::StoreRejects => disturb(&member.store, Fault::Reject(0.5), length).await,
            Kind::StoreCutsReplies => disturb(&member.store, Fault::CutReplies(0.3), length).await,
            Kind::StoreDown => disturb(&member.store, Fault::Refuse, length).await,
            Kind::UnloadTopic | Kind::UnloadNamespace | Kind::Split => {
                // Any broker must be able to take the call.
                let admin = &cluster.members[self.target / 7 % cluster.members.len()].broker;
                let call = async || {
                    let path = match self.kind {
                        Kind::UnloadTopic => format!("{}/unload", topic.name.replace("://", "/")),
                        Kind::UnloadNamespace => format!("namespaces/{NAMESPACE}/unload"),
                        _ => self.split_path(
                            &admin.admin("GET", &format!("namespaces/{NAMESPACE}/bundles"), "").await?,
                            topic,
                        )?,
                    };
                    admin.admin("PUT", &path, "").await
                };
                eventually(STUCK_AFTER, call).await?;
            }
        }
        Ok(())
    }

    /// Splits the topic's bundle, or unloads it once it is down to a few hashes.
    fn split_path(&self, bundles: &str, topic: &Topic) -> Result<String> {
        let bundles: Value = serde_json::from_str(bundles)?;
        let boundaries = bundles["boundaries"].as_array().context("no boundaries")?.iter();
        let parse = |boundary: &Value| u32::from_str_radix(boundary.as_str()?.strip_prefix("0x")?, 16).ok();
        let boundaries: Vec<_> = boundaries.map(parse).collect::<Option<_>>().context("a bad boundary")?;
        let hash = crc32fast::hash(topic.name.as_bytes());
        let bundle = boundaries.array_windows().find(|[_, end]| hash < *end);
        let [start, end] = bundle.context("the topic is in no bundle")?;
        let action = if end - start < 8 { "unload".into() } else { format!("split?unload={}", self.length < 0.5) };
        Ok(format!("namespaces/{NAMESPACE}/{start:#010x}_{end:#010x}/{action}"))
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    #[test]
    fn a_seed_fixes_the_schedule_and_every_kind_is_dealt() {
        let all = Kind::value_variants();
        assert_eq!(steps(all, 40, 7), steps(all, 40, 7));
        assert_ne!(steps(all, 40, 7), steps(all, 40, 8));
        let mut kinds: Vec<_> = steps(all, all.len(), 7).iter().map(|step| step.kind).collect();
        kinds.sort();
        assert_eq!(kinds, all);
    }
}

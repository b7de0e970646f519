//! Finding a topic's partitions, and the broker that owns it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use protocol::command::{self, LookupType};
use protocol::{Command, Kind};

use crate::backoff::Backoff;
use crate::{Client, Connection, Error, Result};

const REDIRECTS_MAX: usize = 20;

/// A broker that a lookup has named. Topics with equal owners can share a connection.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner {
    pub(crate) address: String,
    pub(crate) is_behind_proxy: bool,
}

/// The connections that one lookup has made.
type Connections = BTreeMap<Owner, Connection>;

impl Client {
    /// How many partitions a topic has, which is 0 if it is not partitioned.
    ///
    /// A service that cannot be reached is an error at once. Later failures are tried again, if they are temporary.
    pub async fn partitions(&self, topic: &str) -> Result<u32> {
        let mut connection = Ok(self.connect().await?);
        let mut backoff = Backoff::default();
        loop {
            match async { ask_for_partitions(connection?, topic).await }.await {
                Ok(count) => return Ok(count),
                Err(error) => tokio::time::sleep(backoff.pause_after(error, &self.options)?).await,
            }
            connection = self.connect().await;
        }
    }

    /// The owner of each topic, in the order of the topics. It tries once.
    pub async fn look_up(&self, topics: &[impl AsRef<str>]) -> Result<Vec<Owner>> {
        let topics: Vec<_> = topics.iter().map(AsRef::as_ref).collect();
        self.follow_redirects(&topics, &mut Connections::new()).await
    }

    /// Looks a topic up, and connects to its owner. It tries once.
    pub async fn connect_to_owner(&self, topic: &str) -> Result<Connection> {
        let mut connections = Connections::new();
        let owners = self.follow_redirects(&[topic], &mut connections).await?;
        match connections.remove(&owners[0]) {
            Some(connection) => Ok(connection),
            None => self.connect_to(&owners[0]).await,
        }
    }

    async fn follow_redirects(&self, topics: &[&str], connections: &mut Connections) -> Result<Vec<Owner>> {
        let first = self.connect().await?;
        let seed = Owner { address: first.address().into(), is_behind_proxy: false };
        connections.insert(seed.clone(), first);
        let request = |index: usize, authoritative| {
            Command::Lookup(command::Lookup {
                topic: topics[index].into(),
                request_id: index as u64,
                authoritative,
                advertised_listener_name: self.options.listener.clone(),
            })
        };
        let mut owners = vec![None; topics.len()];
        let mut questions = BTreeMap::from([(seed, Vec::from_iter((0..topics.len()).map(|at| request(at, None))))]);
        for _ in 0..REDIRECTS_MAX {
            for (broker, requests) in std::mem::take(&mut questions) {
                let connection = match connections.entry(broker) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => {
                        let connection = self.connect_to(new.key()).await?;
                        new.insert(connection)
                    }
                };
                for reply in connection.call_all(requests).await? {
                    let reply = match reply {
                        Command::LookupResponse(reply) if reply.request_id < topics.len() as u64 => reply,
                        other => return Err(Error::unexpected(other.kind())),
                    };
                    let index = reply.request_id as usize;
                    let named = self.broker_in(&reply)?;
                    if reply.response() == LookupType::Connect {
                        owners[index] = Some(named);
                    } else {
                        questions.entry(named).or_default().push(request(index, reply.authoritative));
                    }
                }
            }
            if questions.is_empty() {
                return owners.into_iter().collect::<Option<_>>().ok_or(Error::unexpected(Kind::LookupResponse));
            }
        }
        Err(Error::Disconnected(format!("a lookup was redirected {REDIRECTS_MAX} times")))
    }

    fn broker_in(&self, reply: &command::LookupResponse) -> Result<Owner> {
        if reply.response() == LookupType::Failed {
            return Err(Error::refused(reply.error, reply.message()));
        }
        // A client that came over TLS never falls back to a plain port.
        let url = if self.options.tls.is_some() { reply.broker_service_url_tls() } else { reply.broker_service_url() };
        let Some((_, address)) = url.split_once("://") else {
            return Err(Error::Invalid("the topic's broker has no port of this URL's kind".into()));
        };
        Ok(Owner { address: address.into(), is_behind_proxy: reply.proxy_through_service_url() })
    }
}

async fn ask_for_partitions(mut connection: Connection, topic: &str) -> Result<u32> {
    let request = command::PartitionedMetadata { topic: topic.into(), ..Default::default() };
    match connection.call(Command::PartitionedMetadata(request)).await? {
        Command::PartitionedMetadataResponse(reply) if reply.error.is_some() => {
            Err(Error::refused(reply.error, reply.message()))
        }
        Command::PartitionedMetadataResponse(reply) => Ok(reply.partitions()),
        other => Err(Error::unexpected(other.kind())),
    }
}

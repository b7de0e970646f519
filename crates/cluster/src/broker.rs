//! A broker as clients and other brokers see it: its id and its listeners.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use settings::Settings;

use crate::addresses::Addresses;
use crate::error::{Error, ErrorKind, excerpt};

/// A member of the cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Broker {
    /// As in Pulsar, the host and port of its web address.
    pub id: String,
    /// For clients that name no listener.
    pub addresses: Addresses,
    /// Its `advertisedListeners`.
    #[serde(default)]
    listeners: BTreeMap<String, Addresses>,
}

impl Broker {
    pub(crate) fn new(own: Addresses, settings: &Settings) -> Result<Self, Error> {
        let invalid = |text: &str| Error::new(ErrorKind::BadRequest, text);
        let id = own.authority().ok_or_else(|| invalid("the broker has no address: all its ports are off"))?;
        let mut listeners = BTreeMap::<String, Addresses>::new();
        for listener in &settings.advertised_listeners {
            let addresses = listeners.entry(listener.name.clone()).or_default();
            *match listener.scheme {
                "pulsar" => &mut addresses.broker_url,
                "pulsar+ssl" => &mut addresses.broker_url_tls,
                "http" => &mut addresses.web_url,
                _ => &mut addresses.web_url_tls,
            } = Some(listener.url.clone());
        }
        listeners.values_mut().for_each(|addresses| *addresses = addresses.clone().or_web_of(&own));
        let addresses = match &settings.internal_listener_name {
            Some(name) => listeners.entry(name.clone()).or_insert_with(|| own.clone()).clone(),
            None => own.clone(),
        };
        Ok(Self { id: id.into(), addresses, listeners })
    }

    /// The addresses for clients of a listener, or of none.
    pub fn listener(&self, name: Option<&str>) -> Result<&Addresses, Error> {
        let Some(name) = name else { return Ok(&self.addresses) };
        self.listeners.get(name).ok_or_else(|| {
            let text = format!("The broker '{}' does not have '{}' listener configured.", self.id, excerpt(name));
            Error::new(ErrorKind::BadRequest, text)
        })
    }
}

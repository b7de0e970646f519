//! How clients reach a broker.

use serde::{Deserialize, Serialize};

/// A broker's URLs on one network. A port that is switched off has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Addresses {
    /// `pulsar://host:port`
    pub broker_url: Option<String>,
    /// `pulsar+ssl://host:port`
    pub broker_url_tls: Option<String>,
    /// `http://host:port`
    pub web_url: Option<String>,
    /// `https://host:port`
    pub web_url_tls: Option<String>,
}

impl Addresses {
    /// The `host:port` of the first URL that is set, with the web addresses first.
    pub(crate) fn authority(&self) -> Option<&str> {
        let urls = [&self.web_url, &self.web_url_tls, &self.broker_url, &self.broker_url_tls];
        urls.into_iter().flatten().find_map(|url| Some(url.split_once("://")?.1.trim_end_matches('/')))
    }

    /// Takes the web addresses of `other`, if this has none.
    pub(crate) fn or_web_of(mut self, other: &Self) -> Self {
        if self.web_url.is_none() && self.web_url_tls.is_none() {
            self.web_url.clone_from(&other.web_url);
            self.web_url_tls.clone_from(&other.web_url_tls);
        }
        self
    }
}

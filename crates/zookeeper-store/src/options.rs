//! Where ZooKeeper is, and how to talk to it.

use std::fmt;
use std::time::Duration;

use zookeeper_client::{Acls, Client, Connector, SaslOptions};

use crate::Error;

/// Every path starts with the root, and the size limit of a transaction leaves this much room for it.
const ROOT_BYTES_MAX: usize = 128;

/// How to reach ZooKeeper.
#[derive(Clone)]
#[non_exhaustive]
pub struct Options {
    pub(crate) servers: String,
    pub(crate) root: String,
    /// How long ZooKeeper keeps the locks of a silent process (30 s by default). The server may clamp it.
    pub session_timeout: Duration,
    /// How long a call may take, waiting for a reconnection included (30 s by default).
    pub operation_timeout: Duration,
    /// `user:password` for ZooKeeper's `digest` scheme, which needs no set-up on the server.
    pub digest: Option<String>,
    /// `user:password` for SASL DIGEST-MD5, as listed in the server's JAAS file.
    pub sasl: Option<String>,
}

impl Options {
    /// Reads `zk:host[:port][,host[:port]][/root]`. The port is 2181 and the root `/geminga` unless they are given.
    pub fn new(url: &str) -> Result<Self, Error> {
        let url = url.trim();
        if url.contains('@') {
            return Err(Error::Options("a ZooKeeper URL takes no credentials; give them in their own setting".into()));
        }
        let bad = |why: &str| Error::Options(format!("{url:?} is not zk:host:port[,host:port][/root]: {why}"));
        let rest = url.get(..3).filter(|scheme| scheme.eq_ignore_ascii_case("zk:")).map_or(url, |_| &url[3..]);
        let rest = rest.strip_prefix("//").unwrap_or(rest);
        let (hosts, root) = rest.split_once('/').unwrap_or((rest, ""));
        let servers: Option<Vec<_>> = hosts.split([',', ';']).map(|server| with_port(server.trim())).collect();
        let servers = servers.ok_or_else(|| bad("a server is not a host and a port"))?.join(",");

        let root = Some(root.trim_end_matches('/')).filter(|root| !root.is_empty()).unwrap_or("geminga");
        let odd = |name: &str| matches!(name, "" | "." | "..") || !name.bytes().all(|byte| byte.is_ascii_graphic());
        if root.len() > ROOT_BYTES_MAX || root.split('/').any(odd) {
            return Err(bad(&format!("the root must be a plain ASCII path of at most {ROOT_BYTES_MAX} bytes")));
        }
        let root = format!("/{root}");
        let timeout = Duration::from_secs(30);
        Ok(Self { servers, root, session_timeout: timeout, operation_timeout: timeout, digest: None, sasl: None })
    }

    pub(crate) fn connector(&self) -> Result<Connector, Error> {
        let limits = Duration::from_millis(1)..=Duration::from_secs(24 * 3600);
        if !limits.contains(&self.session_timeout) || !limits.contains(&self.operation_timeout) {
            return Err(Error::Options("ZooKeeper's session and operation timeouts must be from 1 ms to 24 h".into()));
        }
        let split = |credentials: &str| match credentials.split_once(':') {
            Some((user, password)) if !user.is_empty() => Ok((user.to_owned(), password.to_owned())),
            _ => Err(Error::Options("ZooKeeper credentials must have the form user:password".into())),
        };
        let mut connector = Client::connector().with_session_timeout(self.session_timeout);
        if let Some(digest) = &self.digest {
            split(digest)?;
            connector = connector.with_auth("digest", digest.as_bytes());
        }
        if let Some(sasl) = &self.sasl {
            let (user, password) = split(sasl)?;
            connector = connector.with_sasl(SaslOptions::digest_md5(user, password));
        }
        Ok(connector)
    }

    /// The servers, repeated. The client doubles its pause after each pass through the list, without a limit, so with a
    /// short list it would sleep through much of a long session timeout while ZooKeeper is back.
    pub(crate) fn connect_string(&self) -> String {
        let wanted = (self.session_timeout.as_secs() as usize * 2 / 3).clamp(1, 20);
        vec![self.servers.as_str(); wanted.div_ceil(self.servers.split(',').count())].join(",")
    }

    pub(crate) fn has_credentials(&self) -> bool {
        self.digest.is_some() || self.sasl.is_some()
    }

    pub(crate) fn acls(&self) -> Acls<'static> {
        if self.has_credentials() { Acls::creator_all() } else { Acls::anyone_all() }
    }
}

fn with_port(server: &str) -> Option<String> {
    let (host, port) = server.rsplit_once(':').filter(|_| !server.ends_with(']')).unwrap_or((server, "2181"));
    let plain = !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_[]:".contains(&byte));
    let port = port.parse::<u16>().ok().filter(|&port| plain && port != 0)?;
    Some(format!("{host}:{port}"))
}

impl fmt::Debug for Options {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut options = formatter.debug_struct("Options");
        options.field("servers", &self.servers).field("root", &self.root).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_read_as_people_write_them() {
        for (url, servers, root) in [
            ("zk:a:1", "a:1", "/geminga"),
            (" ZK://a:1, b;[::1]/x/y/ ", "a:1,b:2181,[::1]:2181", "/x/y"),
            ("a:1/", "a:1", "/geminga"),
        ] {
            let options = Options::new(url).unwrap();
            assert_eq!((&*options.servers, &*options.root), (servers, root));
        }
        for url in ["", "zk:", "zk:a:x", "zk:a:0", "zk:a:1,,b:1", "zk:a:1/x//y", "zk:a:1/..", "etcd://a:1", "é"] {
            assert!(Options::new(url).is_err(), "{url}");
        }
    }

    #[test]
    fn credentials_are_never_shown() {
        assert!(!Options::new("zk:me:secret@a:1").unwrap_err().to_string().contains("secret"));
        let mut options = Options::new("zk:a:1").unwrap();
        options.digest = Some("secret".into());
        assert!(!format!("{options:?} {}", options.connector().err().unwrap()).contains("secret"));
    }
}

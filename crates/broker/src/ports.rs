//! Opens the ports, and works out the URLs under which clients reach them.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use auth::{Port, Tls};
use cluster::Addresses;
use settings::Settings;
use tokio::net::{TcpListener, TcpSocket};

use crate::Error;

/// Enough for every client of a restarted broker to come back at once. The system may lower it.
const BACKLOG: u32 = 8192;

/// The ports that are on: each one's setting, number, service and TLS files.
pub(crate) struct Ports(Vec<(&'static str, u16, Port, Option<Tls>)>);

impl Ports {
    pub(crate) fn new(settings: &Settings) -> Result<Self, settings::Error> {
        let all = [
            ("brokerServicePort", settings.broker_service_port, Port::Broker, false),
            ("brokerServicePortTls", settings.broker_service_port_tls, Port::Broker, true),
            ("webServicePort", settings.web_service_port, Port::Web, false),
            ("webServicePortTls", settings.web_service_port_tls, Port::Web, true),
        ];
        let mut ports = Vec::new();
        for (key, number, port, has_tls) in all {
            if let Some(number) = number {
                ports.push((key, number, port, has_tls.then(|| Tls::new(settings, port)).transpose()?));
            }
        }
        Ok(Self(ports))
    }

    pub(crate) fn tls(&self) -> Vec<Tls> {
        self.0.iter().filter_map(|(.., tls)| tls.clone()).collect()
    }

    pub(crate) async fn bind(
        self,
        settings: &Settings,
    ) -> Result<(Vec<(Port, TcpListener, Option<Tls>)>, Addresses), Error> {
        let ip = resolve(&settings.bind_address).await?;
        let host = advertised_host(settings, ip)?;
        let mut listeners = Vec::new();
        let mut addresses = Addresses::default();
        for (key, number, port, tls) in self.0 {
            let address = SocketAddr::new(ip, number);
            let (listener, number) = listen(address).map_err(|error| match error.kind() {
                ErrorKind::AddrInUse => Error::PortInUse { key, address },
                ErrorKind::AddrNotAvailable => {
                    settings::Error::of("bindAddress", format!("{ip} is not an address of this machine")).into()
                }
                _ => settings::Error::of(key, format!("cannot listen on {address}: {error}")).into(),
            })?;
            let (url, scheme) = match (port, tls.is_some()) {
                (Port::Broker, false) => (&mut addresses.broker_url, "pulsar"),
                (Port::Broker, true) => (&mut addresses.broker_url_tls, "pulsar+ssl"),
                (Port::Web, false) => (&mut addresses.web_url, "http"),
                (Port::Web, true) => (&mut addresses.web_url_tls, "https"),
            };
            *url = Some(format!("{scheme}://{host}:{number}"));
            listeners.push((port, listener, tls));
        }
        warn_if_open(settings, ip);
        Ok((listeners, addresses))
    }
}

/// Warns of what callers without credentials can do.
pub(crate) fn warn_if_open(settings: &Settings, ip: IpAddr) {
    if !ip.is_loopback() && !settings.authentication_enabled {
        tracing::warn!(
            "listening on {ip} with no authentication: anyone who can reach this machine can read, write and \
             delete everything; set authenticationEnabled=true, or bindAddress=127.0.0.1"
        );
    }
    let has_web_port = settings.web_service_port.is_some() || settings.web_service_port_tls.is_some();
    if settings.authentication_enabled && has_web_port {
        let remedy = match (settings.authenticate_metrics_endpoint, &settings.anonymous_user_role) {
            (true, None) => return,
            (true, Some(_)) => "remove anonymousUserRole",
            (false, _) => "set authenticateMetricsEndpoint=true",
        };
        tracing::warn!(
            "/metrics shows the names of every tenant's namespaces, topics and subscriptions to anybody who can \
             reach the web port; {remedy} to require a login for it"
        );
    }
}

fn listen(address: SocketAddr) -> io::Result<(TcpListener, u16)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Otherwise the connections of the last run would keep the port for a minute.
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    let listener = socket.listen(BACKLOG)?;
    let number = listener.local_addr()?.port();
    Ok((listener, number))
}

/// Of a name's addresses, one of IPv4 is taken if there is any, as that is what Pulsar's clients try first.
async fn resolve(host: &str) -> Result<IpAddr, settings::Error> {
    let fail = |why: String| settings::Error::of("bindAddress", format!("cannot resolve {host:?}: {why}"));
    let found = tokio::net::lookup_host((host, 0)).await.map_err(|error| fail(error.to_string()))?;
    found.map(|address| address.ip()).min_by_key(IpAddr::is_ipv6).ok_or_else(|| fail("it has no address".into()))
}

/// The host that clients are given, as it stands in a URL.
fn advertised_host(settings: &Settings, ip: IpAddr) -> Result<String, settings::Error> {
    let host = match &settings.advertised_address {
        Some(host) => host.clone(),
        None if ip.is_unspecified() => machine_name().ok_or_else(|| {
            settings::Error::of("advertisedAddress", "this machine's name is unknown; give one that clients can reach")
        })?,
        None => settings.bind_address.clone(),
    };
    Ok(if host.parse::<Ipv6Addr>().is_ok() { format!("[{host}]") } else { host })
}

fn machine_name() -> Option<String> {
    rustix::system::uname().nodename().to_str().ok().filter(|name| !name.is_empty()).map(str::to_owned)
}

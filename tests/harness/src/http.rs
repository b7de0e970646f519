//! Just enough HTTP for admin calls and readiness checks. It talks to loopback only.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

/// Splits a URL such as `pulsar://127.0.0.1:6650/x` into its port and path, and refuses any other host.
pub fn loopback_target(url: &str) -> Result<(u16, &str)> {
    let (_, rest) = url.split_once("://").with_context(|| format!("{url:?} is not a URL"))?;
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    match authority.rsplit_once(':') {
        Some(("127.0.0.1" | "localhost", port)) => Ok((port.parse()?, path)),
        _ => bail!("{url:?} is not on loopback"),
    }
}

/// Makes a request with a JSON body, follows redirects, and gives the body of a successful reply.
pub async fn call(port: u16, method: &str, path: &str, body: &str) -> Result<String> {
    let mut port = port;
    let mut path = path.to_owned();
    for _ in 0..10 {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
        // HTTP/1.0 rules out chunked replies.
        let head = format!("{method} {path} HTTP/1.0\r\nHost: 127.0.0.1:{port}\r\nContent-Type: application/json");
        socket.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes()).await?;
        let mut reply = String::new();
        socket.read_to_string(&mut reply).await?;
        let (head, reply) = reply.split_once("\r\n\r\n").context("the reply was cut short")?;
        let status = head.split(' ').nth(1).unwrap_or_default();
        let mut headers = head.lines().filter_map(|line| line.split_once(": "));
        if let Some((_, location)) = headers.find(|(name, _)| status == "307" && name.eq_ignore_ascii_case("location"))
        {
            (port, path) = loopback_target(location).map(|(port, path)| (port, path.to_owned()))?;
            continue;
        }
        ensure!(status.starts_with('2'), "{method} {path}: {status} {reply}");
        return Ok(reply.to_owned());
    }
    bail!("{method} {path}: too many redirects")
}

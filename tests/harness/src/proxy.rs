//! A TCP proxy in front of one loopback server, which fails on demand.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::sleep;

/// How a [`Proxy`] misbehaves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// It does not.
    None,
    /// Closes every connection.
    Refuse,
    /// Swallows all bytes, both ways.
    Silence,
    /// Passes requests on, and swallows the replies.
    DropReplies,
    /// Passes requests on, and closes the connection in place of this share of the replies.
    CutReplies(f64),
    /// Holds each HTTP request back for this long.
    Delay(Duration),
    /// Answers this share of the HTTP requests with status 503, without passing them on.
    Reject(f64),
}

/// The HTTP requests that a [`Proxy`] has seen.
#[derive(Clone, Copy, Debug, Default)]
pub struct Requests {
    /// GET and HEAD.
    pub reads: u64,
    /// PUT, POST and DELETE.
    pub writes: u64,
}

/// Stands between clients and a server.
pub struct Proxy {
    /// Where clients connect.
    pub port: u16,
    fault: watch::Sender<Fault>,
    requests: Arc<Mutex<Requests>>,
    task: JoinHandle<()>,
}

impl Proxy {
    /// Starts one in front of the server on loopback port `target`.
    pub async fn start(target: u16) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let port = listener.local_addr()?.port();
        let (fault, faults) = watch::channel(Fault::None);
        let requests = Arc::<Mutex<Requests>>::default();
        let counts = requests.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(relay(client, target, faults.clone(), counts.clone()));
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Self { port, fault, requests, task })
    }

    /// Changes the fault. Connections that lost bytes to the last one are closed.
    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }

    /// The requests so far.
    pub fn requests(&self) -> Requests {
        *self.requests.lock()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn relay(
    mut client: TcpStream,
    target: u16,
    fault: watch::Receiver<Fault>,
    counts: Arc<Mutex<Requests>>,
) -> io::Result<()> {
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, target)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = server.split();
    let lost_bytes = AtomicBool::new(false);

    // Ends with true if the client is owed a rejection.
    let requests = async {
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = from_client.read(&mut buffer).await? {
            let bytes = &buffer[..count];
            let fault = *fault.borrow();
            let begins_request = count_request(bytes, &counts);
            match fault {
                Fault::Refuse => break,
                Fault::Silence => {
                    lost_bytes.store(true, Ordering::SeqCst);
                    continue;
                }
                Fault::Delay(delay) if begins_request => sleep(delay).await,
                Fault::Reject(share) if begins_request && rand::random_bool(share) => return Ok(true),
                _ => {}
            }
            to_server.write_all(bytes).await?;
        }
        io::Result::Ok(false)
    };
    let replies = async {
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = from_server.read(&mut buffer).await? {
            let fault = *fault.borrow();
            match fault {
                Fault::Silence | Fault::DropReplies => lost_bytes.store(true, Ordering::SeqCst),
                Fault::CutReplies(share) if rand::random_bool(share) => break,
                _ => to_client.write_all(&buffer[..count]).await?,
            }
        }
        io::Result::Ok(())
    };
    let changes = async {
        let mut fault = fault.clone();
        while *fault.borrow_and_update() != Fault::Refuse && !lost_bytes.load(Ordering::SeqCst) {
            if fault.changed().await.is_err() {
                break;
            }
        }
    };
    let reject = tokio::select! {
        biased;
        () = changes => false,
        reject = requests => reject?,
        result = replies => result.map(|()| false)?,
    };
    if reject {
        client.write_all(b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").await?;
        tokio::io::copy(&mut client, &mut tokio::io::sink()).await?;
    }
    Ok(())
}

/// Clients do not pipeline, so a request begins where a read does.
fn count_request(bytes: &[u8], counts: &Mutex<Requests>) -> bool {
    let begins = |methods: &[&str]| methods.iter().any(|method| bytes.starts_with(method.as_bytes()));
    let read = begins(&["GET /", "HEAD /"]);
    let write = begins(&["PUT /", "POST /", "DELETE /"]);
    let mut counts = counts.lock();
    counts.reads += u64::from(read);
    counts.writes += u64::from(write);
    read || write
}

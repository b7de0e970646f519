//! This machine's limit: the least that anything must do to pass the load generator's messages on, synced.
//!
//! Each connection's thread reads what has arrived, writes it to a file, syncs, and forwards it. There are no permits,
//! acks, cursors or checksums, and the file is a ring that nothing reads.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use anyhow::{Context, Result, bail};
use protocol::command::{self, LookupType};
use protocol::{Command, Frame, Kind, MessageId, reply, view};

const GROUP_BYTES: usize = 4 << 20;
const FRAME_BYTES_MAX: usize = 64 << 20;

type Writer = Arc<Mutex<TcpStream>>;

struct Relay {
    file: File,
    ring_bytes: u64,
    position: Mutex<u64>,
    /// Each topic's consumers.
    topics: Mutex<HashMap<String, Vec<(Writer, u64)>>>,
}

/// Serves until the process ends. `ring_bytes` of the file are written first, since overwriting syncs faster.
pub fn serve(listener: TcpListener, mut file: File, ring_bytes: u64) -> Result<()> {
    let zeroes = vec![0; 64 << 10];
    (0..ring_bytes.div_ceil(zeroes.len() as u64)).try_for_each(|_| file.write_all(&zeroes))?;
    file.sync_all()?;
    let relay = Arc::new(Relay { file, ring_bytes, position: Mutex::default(), topics: Mutex::default() });
    loop {
        let (socket, _) = listener.accept()?;
        let relay = relay.clone();
        thread::spawn(move || relay.serve_connection(&socket).inspect_err(|error| eprintln!("relay: {error:#}")));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Where one connection's producers send. Each has one consumer, which keeps its keys in order.
#[derive(Default)]
struct Routes {
    /// By producer id: a place in `outputs`, and the consumer's id.
    producers: Vec<Option<(usize, u64)>>,
    outputs: Vec<(Writer, Vec<u8>)>,
}

impl Relay {
    fn serve_connection(&self, mut socket: &TcpStream) -> Result<()> {
        socket.set_nodelay(true)?;
        let own = Arc::new(Mutex::new(socket.try_clone()?));
        let mut input = vec![0; GROUP_BYTES];
        let mut filled = 0;
        let mut replies = Vec::new();
        let mut routes = Routes::default();
        let mut id = MessageId::default();
        loop {
            if filled == input.len() {
                input.resize(2 * filled, 0);
            }
            match socket.read(&mut input[filled..])? {
                0 => return Ok(()),
                count => filled += count,
            }
            let first_id = id;
            let mut taken = 0;
            while let Some((frame, size)) = Frame::next(&input[taken..filled], FRAME_BYTES_MAX)? {
                taken += size;
                match frame.kind() {
                    Some(Kind::Send) => {
                        let send = view::Send::read(frame.body)?;
                        let route = routes.producers.get(send.producer_id as usize).copied().flatten();
                        let (output, consumer) = route.context("no such producer")?;
                        reply::send_receipt(&mut replies, send.producer_id, send.sequence_id, 0, id);
                        let (_, out) = &mut routes.outputs[output];
                        reply::message_head(out, consumer, id, -1, 0, &[], None, frame.entry.len());
                        out.extend_from_slice(frame.entry);
                        id.entry += 1;
                    }
                    Some(Kind::Ack | Kind::Flow) => {}
                    _ => self.answer(frame.command()?, &own, &mut routes, &mut replies)?,
                }
            }
            if id > first_id {
                self.sync(&input[..taken])?;
            }
            input.copy_within(taken..filled, 0);
            filled -= taken;
            let outputs = routes.outputs.iter_mut().map(|(writer, bytes)| (&*writer, bytes));
            for (writer, bytes) in outputs.chain([(&own, &mut replies)]).filter(|(_, bytes)| !bytes.is_empty()) {
                lock(writer).write_all(bytes)?;
                bytes.clear();
            }
        }
    }

    fn sync(&self, group: &[u8]) -> Result<()> {
        let start = {
            let mut position = lock(&self.position);
            let start = if *position + group.len() as u64 > self.ring_bytes { 0 } else { *position };
            *position = start + group.len() as u64;
            start
        };
        self.file.write_all_at(group, start)?;
        Ok(self.file.sync_data()?)
    }

    fn answer(&self, request: Command, own: &Writer, routes: &mut Routes, replies: &mut Vec<u8>) -> Result<()> {
        match request {
            Command::Connect(_) => Command::Connected(command::Connected {
                server_version: "relay".into(),
                protocol_version: Some(protocol::VERSION),
                ..Default::default()
            })
            .write(replies),
            Command::Ping(_) => Command::Pong(command::Pong {}).write(replies),
            Command::Lookup(lookup) => Command::LookupResponse(command::LookupResponse {
                request_id: lookup.request_id,
                response: Some(LookupType::Connect.into()),
                broker_service_url: Some(format!("pulsar://{}", lock(own).local_addr()?)),
                proxy_through_service_url: Some(true),
                ..Default::default()
            })
            .write(replies),
            Command::Subscribe(subscribe) => {
                lock(&self.topics).entry(subscribe.topic).or_default().push((own.clone(), subscribe.consumer_id));
                reply::success(replies, subscribe.request_id);
            }
            Command::Producer(request) => {
                let topics = lock(&self.topics);
                let producer = request.producer_id as usize;
                let Some(consumers) = topics.get(&request.topic).filter(|_| producer < 1 << 20) else {
                    bail!("the relay serves only the load generator");
                };
                let (writer, consumer) = &consumers[producer % consumers.len()];
                let output =
                    routes.outputs.iter().position(|(known, _)| Arc::ptr_eq(known, writer)).unwrap_or_else(|| {
                        routes.outputs.push((writer.clone(), Vec::new()));
                        routes.outputs.len() - 1
                    });
                routes.producers.resize(routes.producers.len().max(producer + 1), None);
                routes.producers[producer] = Some((output, *consumer));
                reply::producer_success(replies, request.request_id, request.producer_name(), -1, &[], None, true);
            }
            Command::CloseProducer(close) => reply::success(replies, close.request_id),
            Command::CloseConsumer(close) => {
                // The generator closes all of its consumers together.
                lock(&self.topics).clear();
                reply::success(replies, close.request_id);
            }
            other => bail!("the relay serves only the load generator, which sends no {:?}", other.kind()),
        }
        Ok(())
    }
}

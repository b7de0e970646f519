//! The load generator against the relay, directly and through a proxy that misbehaves.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use benches::load::{Kind, Load, Phase, Publish, Shape, Until};

fn listen() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

fn relay() -> String {
    let (listener, address) = listen();
    thread::spawn(|| benches::relay::serve(listener, tempfile::tempfile().unwrap(), 1 << 20));
    address
}

/// Passes the tenth message on each connection through `tamper`.
fn proxy(tamper: fn(&mut Vec<u8>)) -> String {
    const MESSAGE: [u8; 2] = [8, 9];
    let (listener, address) = listen();
    let upstream = relay();
    thread::spawn(move || {
        for client in listener.incoming() {
            let mut client = client.unwrap();
            let mut server = TcpStream::connect(&upstream).unwrap();
            let mut from = client.try_clone().unwrap();
            let mut to = server.try_clone().unwrap();
            thread::spawn(move || io::copy(&mut from, &mut to));
            thread::spawn(move || -> io::Result<()> {
                let mut length = [0; 4];
                let mut messages = 0;
                loop {
                    server.read_exact(&mut length)?;
                    let mut frame = [&length[..], &vec![0; u32::from_be_bytes(length) as usize]].concat();
                    server.read_exact(&mut frame[4..])?;
                    messages += usize::from(frame[8..10] == MESSAGE);
                    if frame[8..10] == MESSAGE && messages == 10 {
                        tamper(&mut frame);
                    }
                    client.write_all(&frame)?;
                }
            });
        }
    });
    address
}

#[test]
fn every_shape_of_load_arrives() {
    let address = relay();
    for shape in [
        Shape::QUEUE,
        Shape { kind: Kind::KeyShared, producers: 50, consumers: 7, keys: 3, window: 4, ..Shape::QUEUE },
        Shape { kind: Kind::Exclusive, topics: 20, producers: 1, consumers: 1, size: 24, ..Shape::QUEUE },
        Shape { batch: 100, size: 3000, ..Shape::QUEUE },
    ] {
        let mut load = Load::connect(&format!("pulsar://{address}"), "t", &shape).unwrap();
        let measured = load.run(Phase::new(Publish::Count(2000), Until::Delivered)).unwrap();
        assert_eq!([measured.sent, measured.receipted, measured.received], [2000; 3], "{shape:?}");
        load.finish().unwrap();
    }
}

#[test]
fn a_duplicate_or_a_changed_byte_fails_the_run() {
    let check = |tamper| {
        let mut load = Load::connect(&proxy(tamper), "t", &Shape::QUEUE).unwrap();
        let outcome = load.run(Phase::new(Publish::Count(1000), Until::Receipted)).and_then(|_| load.finish());
        outcome.unwrap_err().to_string()
    };
    assert!(check(|frame| frame.extend_from_within(..)).contains("arrived twice"));
    assert!(check(|frame| *frame.last_mut().unwrap() ^= 1).contains("bad checksum"));
}

/// With a window of one, only one message is on its way during the stall. The others are late all the same.
#[test]
fn latency_counts_from_when_a_message_was_due() {
    let shape = Shape { producers: 1, consumers: 1, window: 1, ..Shape::QUEUE };
    let (listener, address) = listen();
    let upstream = relay();
    thread::spawn(move || {
        for client in listener.incoming() {
            let mut client = client.unwrap();
            let mut server = TcpStream::connect(&upstream).unwrap();
            let mut from = server.try_clone().unwrap();
            let mut to = client.try_clone().unwrap();
            thread::spawn(move || io::copy(&mut from, &mut to));
            thread::spawn(move || {
                // A kilobyte is the handshake and the first few messages.
                io::copy(&mut (&mut client).take(1000), &mut server)?;
                thread::sleep(Duration::from_millis(600));
                io::copy(&mut client, &mut server)
            });
        }
    });
    let mut load = Load::connect(&address, "t", &shape).unwrap();
    let paced = Publish::Paced { rate: 100, time: Duration::from_millis(400) };
    let measured = load.run(Phase::new(paced, Until::Delivered)).unwrap();
    assert_eq!(measured.received, 40);
    assert!(measured.end_to_end.p50_ms > 300.0 && measured.receipt.p50_ms > 300.0, "{measured:?}");
}

#[test]
fn a_shape_that_cannot_run_is_refused_by_name() {
    let address = relay();
    let refusal = |url: &str, shape| Load::connect(url, "t", &shape).err().unwrap().to_string();
    assert!(refusal(&address, Shape { size: 8, ..Shape::QUEUE }).starts_with("--size must be from 24"));
    assert!(refusal(&address, Shape { topics: 0, ..Shape::QUEUE }).starts_with("--topics"));
    assert!(refusal(&address, Shape { kind: Kind::KeyShared, ..Shape::QUEUE }).contains("needs --keys"));
    assert!(refusal(&format!("http://{address}"), Shape::QUEUE).contains("is not like pulsar://"));
}

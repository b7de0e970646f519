//! Any bytes are refused, or give a command that reads back as itself and on which the fast paths agree with prost.

#![no_main]

use protocol::{Command, Frame, MessageId, view};

fn written(command: &Command) -> Vec<u8> {
    let mut out = Vec::new();
    command.write(&mut out);
    out
}

fn check(frame: Frame<'_>) {
    frame.field_count();
    let mut bits = Vec::new();
    let mut read = |id: Result<view::Id<'_>, _>| {
        let id = id.ok()?;
        id.unacked_bits(&mut bits, usize::MAX).ok().map(|()| (id.id, bits.clone()))
    };
    // The fast paths see every body, whether or not prost takes it.
    let send = view::Send::read(frame.body);
    let flow = view::Flow::read(frame.body);
    let acked = view::Ack::read(frame.body).map(|ack| (ack.request_id, ack.ids.map(&mut read).collect::<Vec<_>>()));
    let _ = view::Redeliver::read(frame.body).map(|redeliver| redeliver.ids.map(&mut read).count());
    let _ = (view::Receipt::read(frame.body), view::Message::read(frame.body));

    let Ok(command) = frame.command() else { return };
    let bytes = written(&command);
    let again = Frame::next(&bytes, usize::MAX).unwrap().unwrap().0.command().unwrap();
    assert_eq!(written(&again), bytes);
    // Only prost takes protobuf's long-dropped groups, so a fast path may refuse more, but must never differ.
    match (command, send, flow, acked) {
        (Command::Send(slow), Ok(fast), _, _) => {
            assert_eq!((fast.producer_id, fast.sequence_id), (slow.producer_id, slow.sequence_id));
            assert_eq!(fast.highest_sequence_id, slow.highest_sequence_id());
        }
        (Command::Flow(slow), _, Ok(fast), _) => {
            assert_eq!((fast.consumer_id, fast.permits), (slow.consumer_id, slow.message_permits));
        }
        (Command::Ack(slow), _, _, Ok((request_id, ids))) => {
            assert_eq!((request_id, ids.len()), (slow.request_id, slow.message_id.len()));
            for (fast, slow) in ids.into_iter().zip(slow.message_id) {
                assert!(fast.is_none_or(|fast| fast == (MessageId::from(&slow), slow.ack_set)));
            }
        }
        _ => {}
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let size = bytes.len() as u32;
    let as_command = [&(size + 4).to_be_bytes(), &size.to_be_bytes(), bytes].concat();
    for mut stream in [bytes, &as_command] {
        while let Ok(Some((frame, size))) = Frame::next(stream, 1 << 20) {
            check(frame);
            stream = &stream[size..];
        }
    }
});

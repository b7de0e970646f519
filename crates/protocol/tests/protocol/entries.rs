use std::io::Write;

use protocol::entry::{self, EntryError};
use protocol::{CompressionType, Frame, KeyValue, MessageMetadata, SingleMessageMetadata, request, view};

const MESSAGES: [(Option<&str>, &str); 3] = [(Some("a"), "one"), (None, "two"), (Some("b"), "")];

fn entry_of(metadata: &MessageMetadata, payload: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    entry::write(&mut out, metadata, payload);
    out
}

fn batch(compression: CompressionType) -> Vec<u8> {
    let mut plain = Vec::new();
    for (key, value) in MESSAGES {
        let partition_key = key.map(Into::into);
        let payload_size = value.len() as i32;
        let single = SingleMessageMetadata { partition_key, payload_size, ..Default::default() };
        entry::write_single(&mut plain, &single, value.as_bytes());
    }
    let payload = match compression {
        CompressionType::Lz4 => lz4_flex::block::compress(&plain),
        CompressionType::Zstd => zstd::bulk::compress(&plain, 1).unwrap(),
        CompressionType::Snappy => snap::raw::Encoder::new().compress_vec(&plain).unwrap(),
        CompressionType::Zlib => {
            // Flushed and not finished, as the Java client leaves it.
            let mut stream = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
            stream.write_all(&plain).and_then(|()| stream.flush()).unwrap();
            stream.get_ref().clone()
        }
        _ => plain.clone(),
    };
    let metadata = MessageMetadata {
        compression: Some(compression.into()),
        uncompressed_size: Some(plain.len() as u32),
        num_messages_in_batch: Some(3),
        producer_name: "p".into(),
        ..Default::default()
    };
    entry_of(&metadata, &payload)
}

/// A message's key, whether it is a tombstone, and whether it is compacted out.
type Keyed = (Option<Vec<u8>>, bool, bool);

fn keyed(key: Option<&str>, tombstone: bool, compacted_out: bool) -> Keyed {
    (key.map(Into::into), tombstone, compacted_out)
}

fn keys(entry: &[u8], bytes_max: usize) -> Result<Option<Vec<Keyed>>, EntryError> {
    let parts = |one: entry::Keyed| (one.key, one.tombstone, one.compacted_out);
    Ok(entry::keys(entry, bytes_max)?.map(|all| all.into_iter().map(parts).collect()))
}

#[test]
fn a_batch_is_compacted_in_each_compression() {
    for compression in (0..5).map(|number| CompressionType::try_from(number).unwrap()) {
        let expected = vec![keyed(Some("a"), false, false), keyed(None, false, false), keyed(Some("b"), true, false)];
        assert_eq!(keys(&batch(compression), 100), Ok(Some(expected)));

        let compacted = entry::compact(&batch(compression), &[false, true, false], 100).unwrap();
        let expected = vec![keyed(None, false, true), keyed(None, false, false), keyed(None, false, true)];
        assert_eq!((entry::verify(&compacted), keys(&compacted, 100)), (Ok(true), Ok(Some(expected))));
        let metadata = entry::parse(&compacted).unwrap().0;
        let plain = entry::payload(&compacted, 100).unwrap();
        assert_eq!((metadata.compression(), &*metadata.producer_name), (compression, "p"));
        let values: Vec<_> = entry::singles(&plain, 3).map(|single| single.unwrap().1).collect();
        assert_eq!(values, [&b""[..], b"two", b""]);
    }
}

#[test]
fn sizes_and_counts_are_checked_before_they_are_trusted() {
    let too_large = keys(&batch(CompressionType::Zstd), 10);
    assert!(matches!(too_large, Err(EntryError::TooLarge { bytes_max: 10, .. })));
    assert_eq!(entry::compact(&batch(CompressionType::None), &[true], 100), Err(EntryError::Batch));
    let counted = MessageMetadata { num_messages_in_batch: Some(i32::MAX), ..Default::default() };
    assert_eq!(keys(&entry_of(&counted, &[0; 64]), 100), Err(EntryError::Batch));
    assert_eq!(entry::singles(&[], i32::MAX).count(), 1);
}

#[test]
fn an_encrypted_batch_has_no_keys_but_an_encrypted_message_has() {
    let mut metadata = MessageMetadata { encryption_keys: vec![Default::default()], ..Default::default() };
    metadata.partition_key = Some("k".into());
    metadata.uncompressed_size = Some(0);
    assert_eq!(keys(&entry_of(&metadata, b"tag"), 9), Ok(Some(vec![keyed(Some("k"), true, false)])));
    metadata.num_messages_in_batch = Some(1);
    assert_eq!(keys(&entry_of(&metadata, b"tag"), 9), Ok(None));
}

#[test]
fn any_changed_byte_fails_the_checksum() {
    let sound = batch(CompressionType::None);
    for index in 2..sound.len() {
        let mut damaged = sound.clone();
        damaged[index] ^= 1;
        assert_eq!(entry::verify(&damaged), Err(EntryError::Checksum));
    }
    assert_eq!((entry::verify(&sound[6..]), entry::add_checksum(&sound[6..])), (Ok(false), sound));
}

#[test]
fn text_that_is_not_utf8_is_still_shown() {
    let properties = vec![KeyValue { key: "k".into(), value: "#".into() }];
    let metadata = MessageMetadata { partition_key: Some("#".into()), properties, ..Default::default() };
    let bytes: Vec<u8> = entry_of(&metadata, b"").iter().map(|byte| if *byte == b'#' { 0xff } else { *byte }).collect();
    let read = entry::parse(&bytes).unwrap().0;
    assert_eq!((read.partition_key(), &*read.properties[0].value), ("\u{fffd}", "\u{fffd}"));
}

#[test]
fn the_fast_path_reads_what_a_client_sends() {
    let metadata = MessageMetadata {
        sequence_id: 300,
        highest_sequence_id: Some(302),
        publish_time: 1 << 40,
        ordering_key: Some(b"o".into()),
        deliver_at_time: Some(-5),
        uuid: Some("u".into()),
        num_chunks_from_msg: Some(4),
        chunk_id: Some(2),
        ..Default::default()
    };
    let mut bytes = Vec::new();
    request::send(&mut bytes, 9, &metadata, b"body");
    let (frame, _) = Frame::next(&bytes, 1000).unwrap().unwrap();
    let send = view::Send::read(frame.body).unwrap();
    assert_eq!((send.producer_id, send.sequence_id, send.highest_sequence_id), (9, 300, 302));
    let (encoded, payload) = entry::split(frame.entry).unwrap();
    let read = view::Metadata::read(encoded).unwrap();
    assert_eq!((read.publish_time, read.ordering_key, read.deliver_at), (1 << 40, Some(&b"o"[..]), -5));
    assert_eq!((read.uuid, read.chunk_count, read.chunk_index, payload), (Some(&b"u"[..]), 4, 2, &b"body"[..]));
}

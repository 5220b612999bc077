//! Each kind of HTTP/3 stream comes to the same wherever it is cut.

#![no_main]

use bytes::Bytes;
use farspan_wire::http3::*;

fn message(side: Side, stream: &[u8], cut: usize) -> Result<Vec<u8>, Fault> {
    let (mut reader, mut seen) = (MessageReader::new(side), Vec::new());
    for mut piece in stream.chunks(cut).map(Bytes::copy_from_slice) {
        while let Some(item) = reader.next(&mut piece)? {
            match item {
                Item::Data(data) => seen.extend(data),
                head => seen.extend(format!("{head:?}").bytes()),
            }
        }
    }
    reader.end().map(|()| seen)
}

fn control(side: Side, input: &[u8], cut: usize) -> Result<Vec<Notice>, Fault> {
    let (mut control, mut stream, mut notices) =
        (Control::new(side), Unidirectional::default(), Vec::new());
    input
        .chunks(cut)
        .try_for_each(|piece| control.read(&mut stream, piece.to_vec().into(), &mut notices))?;
    Ok(notices)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = (decode_datagram(input.to_vec().into()), urgency(input));
    for side in [Side::Client, Side::Server] {
        assert_eq!(message(side, input, 3), message(side, input, usize::MAX));
        assert_eq!(control(side, input, 3), control(side, input, usize::MAX));
    }
});

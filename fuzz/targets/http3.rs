//! Each kind of HTTP/3 stream comes to the same wherever it is cut.

#![no_main]

use bytes::Bytes;
use farspan_http::proto::h3::*;

fn message(side: Side, stream: &[u8], cut: usize) -> Result<Vec<u8>, Http3Error> {
    let mut reader = MessageReader::new(side);
    let mut seen = Vec::new();
    for mut piece in stream.chunks(cut).map(Bytes::copy_from_slice) {
        while let Some(item) = reader.next(&mut piece)? {
            match item {
                MessagePart::Data(data) => seen.extend(data),
                head => seen.extend(format!("{head:?}").bytes()),
            }
        }
    }
    reader.on_eof().map(|()| seen)
}

fn control(side: Side, input: &[u8], cut: usize) -> Result<Vec<ControlEvent>, Http3Error> {
    let mut control = ControlReader::new(side);
    let mut stream = UniStream::default();
    let mut events = Vec::new();
    input
        .chunks(cut)
        .try_for_each(|piece| control.read(&mut stream, piece.to_vec().into(), &mut events))?;
    Ok(events)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = (decode_datagram(input.to_vec().into()), urgency(input));
    for side in [Side::Client, Side::Server] {
        assert_eq!(message(side, input, 3), message(side, input, usize::MAX));
        assert_eq!(control(side, input, 3), control(side, input, usize::MAX));
    }
});

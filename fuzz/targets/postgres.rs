//! PostgreSQL's codecs, the analysis of SQL, and a session in which both sides say anything.

#![no_main]

use bytes::BytesMut;
use farspan_mesh::proto::requests::DialTimeRequest;
use farspan_model::codec::{Message as _, Parsed};
use farspan_postgres::proto::wire::request::{CancelRequest, PoolRequest};
use farspan_postgres::proto::wire::scram::{ClientFirst, ServerFirst};
use farspan_postgres::proto::wire::startup::StartupPacket;
use farspan_postgres::proto::wire::{ErrorResponse, Message, PoolMessage, QueryBatch};
use farspan_postgres::proto::{BackendState, Catalog, NextStep, PoolMessageLevel, ProtocolState};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(Parsed::Complete((StartupPacket::Startup(mut startup), _))) =
        StartupPacket::parse(input)
    {
        startup.negotiate(&mut Vec::new());
        let _ = startup.into_settings();
    }
    let _ = ClientFirst::parse(input).map(|first| first.parse_final(input, ""));
    let _ = ServerFirst::parse(input, "");
    let _ = (ErrorResponse::decode(input), PoolMessage::decode(input));
    let request = bytes::Bytes::copy_from_slice(input);
    let _ = (
        PoolRequest::decode(request.clone()),
        CancelRequest::decode(request.clone()),
        DialTimeRequest::decode(request),
    );
    assert!(QueryBatch::peek(input).is_none_or(|batch| batch.length <= input.len()));

    let catalog = Catalog::new([[&b"r"[..], b"t", b""], [b"C", b"f", input]].into_iter());
    let analysis = catalog.analyze(input);
    assert!(analysis.reads.is_none() || analysis.effects == Default::default());

    let mut state = ProtocolState::new([1; 32], 1, PoolMessageLevel::All);
    let mut backend = BackendState::default();
    let mut up = BytesMut::new();
    let mut down = BytesMut::new();
    let mut to_backend = Vec::new();
    let mut to_client = Vec::new();
    for (turn, piece) in input.split(|&byte| byte == 0xff).enumerate() {
        let is_sound = if turn % 2 == 0 {
            up.extend_from_slice(piece);
            if state.is_idle() {
                match state.answer_idle(&mut up, &mut to_client) {
                    Ok(NextStep::Backend) => {}
                    Ok(NextStep::Input) => continue,
                    Ok(NextStep::Terminate) | Err(_) => return,
                }
                QueryBatch::peek(&up).and_then(|batch| state.parse_key(&batch));
                state.analyze_next(&up, &catalog);
                if piece.len() % 8 == 7 {
                    state.reject(&ErrorResponse::fatal("53300", "full"), &up, &mut to_client);
                    continue;
                }
            }
            state.on_client_data(&mut up, &mut backend, &catalog, &mut to_backend).is_ok()
        } else {
            down.extend_from_slice(piece);
            state.on_backend_data(&mut down, &mut backend, &mut to_client).is_ok()
        };
        if !is_sound {
            return;
        }
    }
    let whole: usize = Message::iter(&to_client).map(|message| message.length).sum();
    assert!(!state.is_between_replies() || whole == to_client.len());
});

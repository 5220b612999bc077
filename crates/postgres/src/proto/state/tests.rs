//! Each test is a transcript. The client's messages are written as `P name|B name|E|S`, and all
//! others as type bytes. An error has its SQLSTATE, and `z` is ReadyForQuery in a transaction.

use super::*;
use crate::proto::analyze::tests::catalog;

/// What the client sends, the backend receives, the backend sends and the client receives.
type Exchange = [&'static str; 4];

/// The client's next turn is on a backend that it has not used.
const MOVE: Exchange = ["move", "", "", ""];
const PREPARE: Exchange = ["P s|S", "PDS", "1 t T Z", "1 Z"];

struct Transcript {
    protocol: ProtocolState,
    backend: BackendState,
}

/// Plays `exchanges`, after which the client must be idle. Replies arrive one byte at a time.
fn play(exchanges: &[Exchange]) -> Transcript {
    let catalog = catalog();
    let mut protocol = ProtocolState::new([0; 32], 1, PoolMessageLevel::None);
    let mut backend = BackendState::default();
    let mut input = BytesMut::new();
    for exchange @ &[sent, to_backend, replies, to_client] in exchanges {
        if *exchange == MOVE {
            assert!(protocol.is_idle());
            backend = BackendState::default();
            continue;
        }
        let mut out = Vec::new();
        input.extend(sent.split_terminator('|').flat_map(frontend_message));
        if protocol.is_idle() {
            protocol.end_turn();
        }
        protocol.on_client_data(&mut input, &mut backend, &catalog, &mut out).unwrap();
        let tags: String = Message::iter(&out).map(|message| char::from(message.tag)).collect();
        assert_eq!(tags, to_backend, "{exchange:?}");

        out.clear();
        let mut pending = BytesMut::new();
        for byte in replies.split_whitespace().flat_map(backend_message) {
            pending.extend([byte]);
            protocol.on_backend_data(&mut pending, &mut backend, &mut out).unwrap();
        }
        let expected: Vec<_> = to_client.split_whitespace().map(String::from).collect();
        assert_eq!(Message::iter(&out).map(show).collect::<Vec<_>>(), expected, "{exchange:?}");
    }
    assert!(protocol.is_idle() && input.is_empty());
    Transcript { protocol, backend }
}

fn frontend_message(text: &str) -> Vec<u8> {
    let argument = text[1..].trim();
    let body = match &text[..1] {
        "Q" => format!("{argument}\0"),
        "P" => format!("{argument}\0SELECT 1\0\0\0"),
        "B" => format!("\0{argument}\0\0\0\0\0\0\0"),
        "C" => format!("S{argument}\0"),
        "E" => "\0".repeat(5),
        _ => String::new(),
    };
    let mut out = Vec::new();
    put(&mut out, text.as_bytes()[0], &[body.as_bytes()]);
    out
}

fn backend_message(text: &str) -> Vec<u8> {
    let mut out = Vec::new();
    match text.as_bytes()[0] {
        b'E' => ErrorResponse::new(&text[1..], "failed").put(&mut out),
        b'Z' => out.extend(READY),
        b'z' => put(&mut out, b'Z', &[b"T"]),
        b'C' => put(&mut out, b'C', &[&text.as_bytes()[1..], &[0]]),
        b'T' => put(&mut out, b'T', &[b"\0\x01a\0", &[0; 18]]),
        other => put(&mut out, other, &[&[0; 2]]),
    }
    out
}

fn show(message: Message<'_>) -> String {
    match (message.tag, message.body) {
        (b'E', body) => format!("E{}", ErrorResponse::decode(body).code),
        (b'Z', b"T") => "z".into(),
        (other, _) => char::from(other).into(),
    }
}

#[test]
fn only_one_statement_on_the_unnamed_portal_up_to_its_sync_is_a_cacheable_batch() {
    for (messages, is_batch) in [
        ("Q SELECT 1", true),
        ("P s|S", true),
        ("P|B|E|H|S", true),
        ("B s|E|S", true),
        ("P|B|E", false),
        ("P s|B other|E|S", false),
        ("B s|E|B s|E|S", false),
        ("B s|S", false),
    ] {
        let input: Vec<_> = messages.split('|').flat_map(frontend_message).collect();
        let length = QueryBatch::peek(&input).map(|batch| batch.length);
        assert_eq!(length, is_batch.then_some(input.len()), "{messages}");
    }
}

#[test]
fn a_pipeline_is_sent_without_waiting_for_replies() {
    play(&[[
        "P|B|E|S|P|B|E|S|Q SELECT 1",
        "PBESPBESQ",
        "1 2 D C Z 1 2 C Z T C Z",
        "1 2 D C Z 1 2 C Z T C Z",
    ]]);
}

#[test]
fn a_client_is_not_idle_until_its_transaction_ends() {
    let mut transcript = play(&[
        ["Q BEGIN", "Q", "C z", "C z"],
        ["Q DELETE FROM users", "Q", "C z", "C z"],
        ["Q COMMIT", "Q", "CCOMMIT Z", "C Z"],
    ]);
    assert_eq!(transcript.protocol.turn.batch, 3);
    assert_eq!(transcript.protocol.take_written(), TableSet::of(b"users"));
}

#[test]
fn after_an_error_messages_are_dropped_up_to_the_next_sync() {
    play(&[
        ["P|B|E|H", "PBEH", "1 E22012", "1 E22012"],
        ["B|E|S|Q SELECT 1", "SQ", "Z C Z", "Z C Z"],
    ]);
}

#[test]
fn a_statement_exists_only_if_the_server_has_run_its_parse_and_not_its_close() {
    for (exchanges, exists) in [
        (&[PREPARE][..], true),
        (&[["P s|B s|E|S", "PDBES", "E42601 Z", "E42601 Z"]], false),
        (&[["P|P s|S", "PPDS", "E42601 Z", "E42601 Z"]], false),
        (&[PREPARE, ["C s|S", "CS", "3 Z", "3 Z"]], false),
        (&[PREPARE, ["P|C s|S", "PCS", "E42601 Z", "E42601 Z"]], true),
        (&[PREPARE, ["P s|S", "PDS", "1 E26000 Z", "E42P05 Z"]], true),
        (&[PREPARE, ["Q DEALLOCATE s", "CPQH", "3 1 CDEALLOCATE Z", "C Z"]], false),
    ] {
        let mut transcript = play(exchanges);
        assert_eq!(transcript.protocol.statement_identity(b"s").is_some(), exists, "{exchanges:?}");
        assert!(!transcript.backend.is_dirty, "{exchanges:?}");
    }
}

#[test]
fn a_statement_is_prepared_again_only_on_a_backend_that_lacks_it() {
    let run = ["B s|E|S", "BES", "2 D C Z", "2 D C Z"];
    play(&[
        PREPARE,
        run,
        MOVE,
        ["B s|E|S", "PDH", "1 t T", ""],
        ["", "BES", "2 C Z", "2 C Z"],
        run,
    ]);
}

#[test]
fn a_statement_whose_columns_differ_on_another_backend_fails_as_on_a_direct_connection() {
    play(&[PREPARE, MOVE, ["B s|E|S", "PDH", "1 t n", ""], ["", "DES", "E26000 Z", "E0A000 Z"]]);
}

#[test]
fn a_backend_is_dirty_only_if_it_has_lost_a_statement_of_the_pool() {
    for (exchange, is_dirty) in [
        (["B s|E|S", "BES", "E26000 Z", "E26000 Z"], true),
        (["B other|E|S", "BES", "E26000 Z", "E26000 Z"], false),
        (["B s|E|S", "BES", "2 E26000 Z", "2 E26000 Z"], false),
    ] {
        assert_eq!(play(&[PREPARE, exchange]).backend.is_dirty, is_dirty, "{exchange:?}");
    }
}

#[test]
fn copy_data_waits_for_the_server_and_is_dropped_after_an_error() {
    let start = ["Q COPY users FROM STDIN|d", "QH", "G", "G"];
    play(&[start, ["S|d|c", "ddcH", "C Z", "C Z"]]);
    play(&[start, ["", "d", "E22P02 Z", "E22P02 Z"], ["d|c|Q SELECT 1", "Q", "C Z", "C Z"]]);
}

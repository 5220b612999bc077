//! PostgreSQL's codecs, the judge of SQL, and a conversation in which both sides say anything.

#![no_main]

use bytes::BytesMut;
use farspan_logic::postgres::{Catalog, Conversation, Demand, Mirror, Notes};
use farspan_wire::Parsed;
use farspan_wire::postgres::request::{Cancel, Consult};
use farspan_wire::postgres::scram::{Challenge, First};
use farspan_wire::postgres::startup::Opening;
use farspan_wire::postgres::{Batch, Error, Message, Note};
use farspan_wire::requests::{Measure, Request};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(Parsed::Complete((Opening::Startup(mut startup), _))) = Opening::parse(input) {
        startup.negotiate(&mut Vec::new());
        let _ = startup.into_settings();
    }
    let _ = First::parse(input).map(|first| first.sequel(input, ""));
    let _ = Challenge::parse(input, "");
    let _ = (Error::decode(input), Note::decode(input));
    let request = bytes::Bytes::copy_from_slice(input);
    let _ = (
        Consult::decode(request.clone()),
        Cancel::decode(request.clone()),
        Measure::decode(request),
    );
    assert!(Batch::find(input).is_none_or(|batch| batch.length <= input.len()));

    let catalog = Catalog::new([[&b"r"[..], b"t", b""], [b"C", b"f", input]].into_iter());
    let verdict = catalog.judge(input);
    assert!(verdict.reads.is_none() || verdict.effects == Default::default());

    let (mut conversation, mut mirror) =
        (Conversation::new([1; 32], 1, Notes::All), Mirror::default());
    let ([mut up, mut down], [mut to_backend, mut to_client]) =
        ([(); 2].map(|()| BytesMut::new()), [(); 2].map(|()| Vec::new()));
    for (turn, piece) in input.split(|&byte| byte == 0xff).enumerate() {
        let is_sound = if turn % 2 == 0 {
            up.extend_from_slice(piece);
            if conversation.is_at_rest() {
                match conversation.idle(&mut up, &mut to_client) {
                    Ok(Demand::Backend) => {}
                    Ok(Demand::Input) => continue,
                    Ok(Demand::Leave) | Err(_) => return,
                }
                Batch::find(&up).and_then(|batch| conversation.parse_key(&batch));
                conversation.preview(&up, &catalog);
                if piece.len() % 8 == 7 {
                    conversation.refuse(&Error::fatal("53300", "full"), &up, &mut to_client);
                    continue;
                }
            }
            conversation.forward(&mut up, &mut mirror, &catalog, &mut to_backend).is_ok()
        } else {
            down.extend_from_slice(piece);
            conversation.backward(&mut down, &mut mirror, &mut to_client).is_ok()
        };
        if !is_sound {
            return;
        }
    }
    let whole: usize = Message::each(&to_client).map(|message| message.length).sum();
    assert!(!conversation.is_between_replies() || whole == to_client.len());
});

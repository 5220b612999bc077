//! The request to probe a service that a node publishes, and the steps in the reply.

use std::time::Duration;

use bytes::Bytes;
use farspan_model::codec::{Decoded, Flag, Format, Inline, Printable, Text, WireReader, encoded};
use farspan_model::{formats, message};

use super::requests::{MeshRequest, kind};

/// The most steps in one reply.
const MAX_STEPS: usize = 256;

message! {
    /// Names the service or one of its targets. The reply comes from [`encode_steps`].
    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct ProbeRequest(name: String as Text): MeshRequest = kind::PROBE;

    #[derive(Debug, Clone, PartialEq, Eq)]
    pub struct ProbeStep {
        name: String as Printable,
        ok: bool as Flag,
        detail: String as Printable,
        /// This is absent for a step that was not timed on its own.
        time: Option<Duration> as Microseconds,
    }
}

/// A time in microseconds, where zero stands for none.
struct Microseconds;

formats! {
    Option<Duration> as Microseconds {
        write(time, out) => {
            out.varint(time.map_or(0, |time| time.as_micros().clamp(1, u32::MAX.into()) as u64))
        },
        read(input) => {
            let micros = input.varint()?;
            Ok((micros > 0).then(|| Duration::from_micros(micros)))
        },
    }
}

/// Failed steps come first, so that they are kept when there are too many.
pub fn encode_steps(mut steps: Vec<ProbeStep>) -> Bytes {
    steps.sort_by_key(|step| step.ok);
    steps.truncate(MAX_STEPS);
    encoded(|out| out.list(&steps, Inline::write))
}

pub fn decode_steps(reply: Bytes) -> Decoded<Vec<ProbeStep>> {
    WireReader(reply).list(MAX_STEPS, Inline::read)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_survives_a_reply_that_is_too_long_and_a_cut_reply_is_refused() {
        let step = |ok| ProbeStep {
            name: "dial".into(),
            ok,
            detail: "why".into(),
            time: Some(Duration::from_millis(3)),
        };
        let reply = encode_steps((0..=MAX_STEPS).map(|index| step(index < MAX_STEPS)).collect());
        let steps = decode_steps(reply.clone()).unwrap();
        assert_eq!((steps.len(), &steps[0]), (MAX_STEPS, &step(false)));
        assert!((0..reply.len()).all(|length| decode_steps(reply.slice(..length)).is_err()));
    }
}

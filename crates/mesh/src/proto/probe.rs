//! Asking a node to probe a service that it publishes on the asker, and the steps that it reports.

use std::time::Duration;

use bytes::Bytes;
use farspan_model::codec::{Malformed, WireReader, encoded};
use farspan_model::printable;

use crate::proto::requests::MeshRequest;

/// The most steps in one reply.
pub const MAX_STEPS: usize = 256;

/// The name of the service, or one of its targets. The reply is [`encode_steps`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ProbeRequest(pub String);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ProbeStep {
    pub name: String,
    pub ok: bool,
    pub detail: String,
    /// Absent for a step that was not timed on its own.
    pub time: Option<Duration>,
}

impl MeshRequest for ProbeRequest {
    const KIND: u64 = 19;

    fn encode(&self) -> Bytes {
        encoded(|out| _ = out.text(&self.0))
    }

    fn decode(request: Bytes) -> Result<Self, Malformed> {
        WireReader(request).text().map(Self)
    }
}

/// Failed steps come first, so that they are kept when there are too many.
pub fn encode_steps(mut steps: Vec<ProbeStep>) -> Bytes {
    steps.sort_by_key(|step| step.ok);
    steps.truncate(MAX_STEPS);
    encoded(|out| {
        out.varint(steps.len() as u64);
        for ProbeStep { name, ok, detail, time } in &steps {
            let micros = time.map_or(0, |time| time.as_micros().clamp(1, u32::MAX.into()) as u64);
            out.text(name).varint((*ok).into()).text(detail).varint(micros);
        }
    })
}

pub fn decode_steps(reply: Bytes) -> Result<Vec<ProbeStep>, Malformed> {
    WireReader(reply).list(MAX_STEPS, |fields| {
        Ok(ProbeStep {
            name: printable(&fields.text::<String>()?),
            ok: fields.varint()? & 1 != 0,
            detail: printable(&fields.text::<String>()?),
            time: Some(fields.varint()?).filter(|&micros| micros > 0).map(Duration::from_micros),
        })
    })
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

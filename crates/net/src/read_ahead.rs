//! Reading what precedes a stream's data, and keeping what was read past it.

use std::time::Duration;

use bytes::Bytes;
use farspan_flow::{Budget, Charge, Stream};
use farspan_model::codec::{Malformed, Parsed};
use farspan_model::{CloseCode, CloseReason, Party};

/// For all that a client says before its service has it, and again for its first request.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The least that a read asks for. Most handshakes fit.
const MIN_READ: usize = 2 << 10;

/// What has been read from a stream, and not yet dealt with.
pub struct ReadAhead {
    pub bytes: Vec<u8>,
    side: Party,
    charge: Charge,
}

impl ReadAhead {
    /// For a stream that faces `side`.
    pub fn new(side: Party, budget: &Budget) -> Self {
        Self { bytes: Vec::new(), side, charge: budget.charge(0) }
    }

    /// Reads until `parse` is satisfied. It sets the limit on size.
    pub async fn read<T>(
        &mut self,
        stream: &Stream,
        parse: impl Fn(&[u8]) -> Result<Parsed<T>, Malformed>,
    ) -> Result<T, CloseReason> {
        let side = self.side;
        let bad = |why| CloseReason::new(CloseCode::BadHandshake, side).with_detail(why);
        loop {
            let needed = match parse(&self.bytes).map_err(|Malformed(why)| bad(why))? {
                Parsed::Complete(value) => return Ok(value),
                Parsed::Incomplete(needed) => needed,
            };
            while self.bytes.len() < needed {
                let read = stream.attend(side, |cx| {
                    let mut buffer = [0; MIN_READ];
                    stream.poll_read(cx, &mut buffer).map_ok(|count| {
                        self.bytes.extend(&buffer[..count]);
                        count
                    })
                });
                if read.await? == 0 {
                    return Err(bad("it hung up before its handshake was complete"));
                }
                self.charge.set(self.bytes.capacity());
                // While new flows are refused, there is no memory for a long head either.
                if self.bytes.len() > 2 * MIN_READ && !self.charge.budget().usage().admits_flows() {
                    return Err(CloseReason::new(CloseCode::OutOfMemory, Party::Node));
                }
            }
        }
    }

    /// As [`Self::read`], and drops as many bytes as `parse` says that it has used.
    pub async fn take<T>(
        &mut self,
        stream: &Stream,
        parse: impl Fn(&[u8]) -> Result<Parsed<(T, usize)>, Malformed>,
    ) -> Result<T, CloseReason> {
        let (value, length) = self.read(stream, parse).await?;
        self.bytes.drain(..length);
        Ok(value)
    }

    /// The first byte, which stays.
    pub async fn peek_byte(&mut self, stream: &Stream) -> Result<u8, CloseReason> {
        self.read(stream, |input| {
            Ok(input.first().map_or(Parsed::Incomplete(1), |&byte| Parsed::Complete(byte)))
        })
        .await
    }

    /// What is left, if anything is.
    pub fn into_remaining(self) -> Option<Bytes> {
        (!self.bytes.is_empty()).then(|| self.charge.budget().track(self.bytes))
    }
}

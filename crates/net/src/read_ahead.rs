//! Reads the handshake that precedes a stream's data, and keeps any data that was read past it.

use std::time::Duration;

use bytes::Bytes;
use farspan_flow::{Budget, Charge, Stream};
use farspan_model::codec::{Malformed, Parsed};
use farspan_model::{CloseCode, CloseReason, Party};

/// The time that a client has for its handshakes, and again for its first request.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The size of one read. Most handshakes fit in one.
const READ_SIZE: usize = 2 << 10;

/// Bytes that have been read from a stream, and not consumed yet.
pub struct ReadAhead {
    pub bytes: Vec<u8>,
    side: Party,
    charge: Charge,
}

impl ReadAhead {
    /// Errors are blamed on `side`, which the stream faces.
    pub fn new(side: Party, budget: &Budget) -> Self {
        Self { bytes: Vec::new(), side, charge: budget.charge(0) }
    }

    /// Reads until `parse` returns a value, and consumes nothing. `parse` must limit the size.
    pub async fn read<T>(
        &mut self,
        stream: &Stream,
        parse: impl Fn(&[u8]) -> Result<Parsed<T>, Malformed>,
    ) -> Result<T, CloseReason> {
        let side = self.side;
        let bad_handshake = |why| CloseCode::BadHandshake.by(side).with_detail(why);
        loop {
            let needed = match parse(&self.bytes).map_err(|Malformed(why)| bad_handshake(why))? {
                Parsed::Complete(value) => return Ok(value),
                Parsed::Incomplete(needed) => needed,
            };
            while self.bytes.len() < needed {
                // The buffer lives in the closure, so that a waiting connection does not hold it.
                let read = stream.drive(side, |cx| {
                    let mut buffer = [0; READ_SIZE];
                    stream.poll_read(cx, &mut buffer).map_ok(|count| {
                        self.bytes.extend(&buffer[..count]);
                        count
                    })
                });
                if read.await? == 0 {
                    return Err(bad_handshake("it hung up before its handshake was complete"));
                }
                self.charge.set(self.bytes.capacity());
                // While new flows are refused, there is no memory for a long head either.
                if self.bytes.len() > 2 * READ_SIZE && !self.charge.budget().usage().admits_flows()
                {
                    return Err(CloseCode::OutOfMemory.by(Party::Node));
                }
            }
        }
    }

    /// Like [`Self::read`], but consumes as many bytes as `parse` reports that it has used.
    pub async fn take<T>(
        &mut self,
        stream: &Stream,
        parse: impl Fn(&[u8]) -> Result<Parsed<(T, usize)>, Malformed>,
    ) -> Result<T, CloseReason> {
        let (value, length) = self.read(stream, parse).await?;
        self.bytes.drain(..length);
        Ok(value)
    }

    /// Returns the first byte without consuming it.
    pub async fn peek_byte(&mut self, stream: &Stream) -> Result<u8, CloseReason> {
        self.read(stream, |input| {
            Ok(input.first().map_or(Parsed::Incomplete(1), |&byte| Parsed::Complete(byte)))
        })
        .await
    }

    /// Returns the unconsumed bytes, if there are any.
    pub fn into_remaining(self) -> Option<Bytes> {
        (!self.bytes.is_empty()).then(|| self.charge.budget().track(self.bytes))
    }
}

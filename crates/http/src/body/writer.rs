//! Copies the body of a request to the stream that sends it.

use std::io::IoSlice;
use std::task::{Context, Poll, ready};

use farspan_flow::{Budget, Channel, StreamChannel, UploadMeter, poll_yield};
use farspan_model::CloseReason;

use super::{Body, BodyReader};

/// After this many bytes in one poll, the thread's other tasks get a turn.
const BYTES_PER_POLL: usize = 1 << 20;

pub(crate) struct BodyWriter {
    /// Absent once the whole body is with the sink.
    source: Option<BodyReader>,
    meter: Option<UploadMeter>,
    is_finished: bool,
    pub bytes_written: u64,
}

impl BodyWriter {
    /// `meter` is asked for the flow's bandwidth limit, if there is a body to limit.
    pub fn new(body: Body, budget: &Budget, meter: impl FnOnce() -> Option<UploadMeter>) -> Self {
        let source = (!body.is_empty()).then(|| body.into_reader(budget));
        let meter = source.as_ref().and_then(|_| meter());
        Self { source, meter, is_finished: false, bytes_written: 0 }
    }

    /// Writes what `sink` has room for, and finishes it after the last byte.
    pub fn write(&mut self, cx: &mut Context<'_>, sink: &dyn StreamChannel) {
        if !self.is_finished && self.poll_copy(cx, sink).is_ready() {
            self.is_finished = sink.poll_finish(cx).is_ready();
        }
    }

    /// Returns ready if the body has failed before its end.
    pub fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        self.source.as_ref().map_or(Poll::Pending, |source| source.as_end().poll_reset(cx))
    }

    fn poll_copy(&mut self, cx: &mut Context<'_>, sink: &dyn StreamChannel) -> Poll<()> {
        let mut copied = 0;
        while let Some(source) = self.source.as_ref().and_then(|source| source.as_end().channel()) {
            if copied >= BYTES_PER_POLL {
                return poll_yield(cx);
            }
            let mut allowance = match &mut self.meter {
                Some(meter) => ready!(meter.poll_acquire(cx)),
                None => usize::MAX,
            };
            let mut chunks = Vec::new();
            ready!(source.poll_peek(cx, &mut chunks));
            if chunks.is_empty() {
                source.consume_eof();
                self.source = None;
                self.meter = None;
                break;
            }
            let mut slices = chunks.iter().map(|chunk| {
                let length = chunk.len().min(allowance);
                allowance -= length;
                IoSlice::new(&chunk[..length])
            });
            let count = ready!(match chunks.len() {
                1 => sink.poll_write(cx, slices.next().as_slice()),
                _ => sink.poll_write(cx, &slices.collect::<Vec<_>>()),
            });
            source.consume(count);
            if let Some(meter) = &mut self.meter {
                meter.consume(count);
            }
            copied += count;
            self.bytes_written += count as u64;
        }
        Poll::Ready(())
    }
}

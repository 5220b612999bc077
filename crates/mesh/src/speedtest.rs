//! The speed test: the rate of one flow to or from another node, measured where the bytes arrive.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use farspan_flow::proto::rate_limit::TokenBucket;
use farspan_flow::{Channel, EarlyData, StreamIo};
use farspan_model::{CloseCode, NodeName, Party, Protocol};
use farspan_net::CONNECT_TIMEOUT;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::proto::requests::SpeedtestRequest;
use crate::{IncomingFlow, Mesh};

/// The longest time for which a node serves one test.
pub const MAX_TIME: Duration = Duration::from_secs(60);
/// The most tests that a node serves at once.
const MAX_TESTS: usize = 4;
/// A test needs no grant and fills the link, so a member gets about five minutes of tests an hour.
const QUOTA_PERIOD: Duration = Duration::from_secs(3600);
const TIME_SHARES: u32 = 12;
/// How often the far end of an upload reports how much it has received.
const REPORT_INTERVAL: Duration = Duration::from_millis(10);
const BLOCK: usize = 64 << 10;

/// The time that each member's tests have taken.
#[derive(Default)]
struct SpeedtestQuotas(Mutex<HashMap<NodeName, TokenBucket>>);

impl SpeedtestQuotas {
    /// Reserves the time of the longest test, if `member` has any quota left.
    fn reserve(&self, now: Instant, member: &NodeName) -> bool {
        let mut quotas = self.0.lock();
        quotas.entry(member.clone()).or_default().try_take(
            now,
            MAX_TIME * TIME_SHARES,
            QUOTA_PERIOD,
        )
    }

    /// Returns the part of the reservation that a test which lasted for `used` did not need.
    fn refund(&self, member: &NodeName, used: Duration) {
        if let Some(quota) = self.0.lock().get_mut(member) {
            quota.refund(MAX_TIME.saturating_sub(used) * TIME_SHARES);
        }
    }
}

/// Runs a test and keeps `arrived` up to date, until the future is dropped or the flow fails.
pub async fn run(
    mesh: &Mesh,
    node: &NodeName,
    is_download: bool,
    arrived: &AtomicU64,
) -> io::Result<()> {
    let opened =
        mesh.open(node, Protocol::Tcp, &SpeedtestRequest { is_download }, CONNECT_TIMEOUT).await;
    let (mut reader, writer) = tokio::io::split(opened.map_err(io::Error::other)?.into_io());
    let count = async {
        let mut block = vec![0; BLOCK];
        loop {
            match is_download {
                true => _ = arrived.fetch_add(read(&mut reader, &mut block).await?, Relaxed),
                false => arrived.store(reader.read_u64().await?, Relaxed),
            }
        }
    };
    tokio::select! {
        failure = count => failure,
        failure = send_zeros(writer), if !is_download => failure,
    }
}

pub(crate) fn serve(mesh: &Mesh) {
    let slots = Arc::new(Semaphore::new(MAX_TESTS));
    let quotas = Arc::new(SpeedtestQuotas::default());
    mesh.serve(move |flow: IncomingFlow<SpeedtestRequest>| {
        let IncomingFlow { entry, request, channel, .. } = flow;
        let refuse = |code: CloseCode, detail: &str| {
            channel.close(&code.by(Party::Node).with_detail(detail));
        };
        let Ok(slot) = slots.clone().try_acquire_owned() else {
            return refuse(CloseCode::FlowLimit, "it is busy with other speed tests");
        };
        let start = Instant::now();
        if !quotas.reserve(start, &entry) {
            let detail =
                format!("{entry} has used up its time for speed tests; try again in 15 minutes");
            return refuse(CloseCode::RateLimit, &detail);
        }
        channel.confirm_connected();
        let quotas = quotas.clone();
        tokio::spawn(async move {
            let stream = channel.into_io();
            let test = async {
                if request.is_download {
                    send_zeros(stream).await
                } else {
                    count_received(stream).await
                }
            };
            let _ = timeout(MAX_TIME + CONNECT_TIMEOUT, test).await;
            quotas.refund(&entry, start.elapsed());
            drop(slot);
        });
    });
}

async fn send_zeros(mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let block = vec![0; BLOCK];
    loop {
        to.write_all(&block).await?;
        tokio::task::coop::consume_budget().await;
    }
}

async fn count_received(mut stream: StreamIo) -> io::Result<()> {
    let mut block = vec![0; BLOCK];
    let mut total = 0;
    let mut reported = Instant::now();
    loop {
        total += read(&mut stream, &mut block).await?;
        if reported.elapsed() >= REPORT_INTERVAL {
            stream.write_u64(total).await?;
            reported = Instant::now();
        }
    }
}

async fn read(from: &mut (impl AsyncRead + Unpin), block: &mut [u8]) -> io::Result<u64> {
    tokio::task::coop::consume_budget().await;
    match from.read(block).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        count => Ok(count as u64),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_that_tests_without_a_break_gets_a_twelfth_of_the_time() {
        let quotas = SpeedtestQuotas::default();
        let member = "ams".parse().unwrap();
        let start = Instant::now();
        let test = Duration::from_secs(10);
        let mut served = Duration::ZERO;
        for round in 0..3600 {
            if quotas.reserve(start + test * round, &member) {
                quotas.refund(&member, test);
                served += test;
            }
        }
        // That is a twelfth of ten hours, plus the initial five minutes.
        assert_eq!(served.as_secs() / 60, 55);
        assert!(quotas.reserve(start, &"fra".parse().unwrap()));
    }
}

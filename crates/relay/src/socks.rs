//! The SOCKS5 client. Each flow has its own connection to the relay.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use farspan_flow::{
    Channel, DatagramChannel, Datagrams, DropReport, End, Socket, Stream, close_reason_for,
};
use farspan_http::http1;
use farspan_http::proto::proxy_status;
use farspan_model::{Authority, CloseCode, CloseReason, Host, Party};
use farspan_net::ReadAhead;
use farspan_net::proto::socks;
use farspan_net::proto::socks::{ReplyCode, SocksMessage};
use farspan_sys::udp::SendOutcome;
use parking_lot::Mutex;

use crate::RelayChain;
use crate::hop::TunnelTarget;

/// A UDP association, which lasts as long as its control connection (RFC 1928 §6).
struct SocksUdpClient {
    control: Stream,
    end: Datagrams,
    header: Vec<u8>,
    failure: Mutex<Option<CloseReason>>,
}

/// A connection on which the relay has granted a request.
struct SocksGrant {
    stream: Stream,
    read_ahead: ReadAhead,
    reply: SocksMessage,
}

impl RelayChain {
    pub(super) async fn socks_stream(
        &self,
        index: usize,
        target: &Authority,
    ) -> Result<Stream, CloseReason> {
        let request = SocksMessage::new(socks::CONNECT, target);
        let SocksGrant { stream, read_ahead, .. } =
            self.socks_request(index, request, target).await?;
        Ok(http1::with_read_ahead(stream, read_ahead, self.state.budget()))
    }

    pub(super) async fn socks_datagrams(
        &self,
        index: usize,
        target: &Authority,
    ) -> Result<Datagrams, CloseReason> {
        let hop = &self.hops[index];
        let request = SocksMessage { code: socks::UDP_ASSOCIATE, host: None, port: 0 };
        let SocksGrant { stream: control, reply, .. } =
            self.socks_request(index, request, target).await?;
        let host = reply.host.filter(|host| !matches!(host, Host::Ip(ip) if ip.is_unspecified()));
        let host = host.unwrap_or_else(|| hop.url.authority.host.clone());
        let relay = Authority { host, port: reply.port };
        let (end, _) =
            self.datagrams(index, &relay, &[]).await.map_err(|error| hop.relay_error(error))?;
        let header = socks::datagram_header(target);
        Ok(End::Boxed(Box::new(SocksUdpClient { control, end, header, failure: None.into() })))
    }

    async fn socks_request(
        &self,
        index: usize,
        request: SocksMessage,
        target: &Authority,
    ) -> Result<SocksGrant, CloseReason> {
        let hop = &self.hops[index];
        let mut read_ahead = ReadAhead::new(Party::Peer, self.state.budget());
        let handshake = async {
            let (stream, _) = self.stream(index, &hop.url.authority, &[]).await?;
            let methods: &[u8] = if hop.socks_login.is_some() {
                &[2, socks::NO_AUTH, socks::PASSWORD]
            } else {
                &[1, socks::NO_AUTH]
            };
            stream.write_all(Party::Peer, &[&[socks::VERSION], methods].concat()).await?;
            let method = read_ahead.take(&stream, socks::parse_auth_reply).await?;
            let is_authenticated = match (method, &hop.socks_login) {
                (socks::PASSWORD, Some(login)) => {
                    stream.write_all(Party::Peer, login).await?;
                    read_ahead.take(&stream, socks::parse_auth_reply).await? == 0
                }
                _ => method == socks::NO_AUTH,
            };
            if !is_authenticated {
                return Err(CloseCode::RelayError
                    .by(Party::Peer)
                    .with_detail("it has refused the login; check its user and `secret`"));
            }
            stream.write_all(Party::Peer, &request.encode()).await?;
            Ok((read_ahead.take(&stream, SocksMessage::parse).await?, stream))
        };
        let (reply, stream) = handshake.await.map_err(|error| hop.relay_error(error))?;
        match ReplyCode(reply.code) {
            ReplyCode::SUCCEEDED => Ok(SocksGrant { stream, read_ahead, reply }),
            code => {
                Err(hop
                    .refusal_error(TunnelTarget::Tcp(target), proxy_status::from_socks_code(code)))
            }
        }
    }
}

impl DatagramChannel for SocksUdpClient {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        let before = out.len();
        let mut received = Vec::new();
        while out.len() == before {
            if let Err(error) = ready!(self.end.poll_receive(cx, &mut received)) {
                *self.failure.lock() = Some(close_reason_for(&error, Party::Peer));
                return Poll::Pending;
            }
            out.extend(received.drain(..).filter_map(|datagram| {
                Some(datagram.slice_ref(socks::parse_datagram(&datagram)?.1))
            }));
        }
        Poll::Ready(())
    }

    fn send(&self, datagrams: &[&[u8]]) -> SendOutcome {
        self.end.send_after(&self.header, datagrams)
    }
}

impl Channel for SocksUdpClient {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<CloseReason> {
        // The relay sends nothing more on the control connection, so any event ends the association.
        if self.control.poll_chunk(cx).is_ready() || self.control.poll_reset(cx).is_ready() {
            return Poll::Ready(CloseCode::Finished.by(Party::Peer));
        }
        self.failure.lock().clone().map_or_else(|| self.end.poll_reset(cx), Poll::Ready)
    }

    fn close(&self, reason: &CloseReason) {
        self.end.close(reason);
        self.control.close(&CloseCode::Finished.by(Party::Node));
    }

    fn socket(&self) -> Option<&Socket> {
        self.end.socket()
    }

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        self.end.report_drops(is_last, report);
    }
}

//! Going through a SOCKS5 relay. Each flow has a connection of its own.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use farspan_flow::{
    DatagramChannel, Datagrams, DropReport, End, FarEnd, Socket, Stream, ending_for,
};
use farspan_model::{Authority, Ending, Host, Party, Reason};
use farspan_sys::udp::Sent;
use farspan_wire::refusal;
use farspan_wire::socks::{self, Code, Message};
use parking_lot::Mutex;

use super::Relays;
use crate::Ahead;
use crate::http::one;

/// It lasts as long as its TCP connection.
struct Association {
    control: Stream,
    end: Datagrams,
    header: Vec<u8>,
    failure: Mutex<Option<Ending>>,
}

impl Relays {
    pub(super) async fn socks_stream(
        &self,
        index: usize,
        target: &Authority,
    ) -> Result<Stream, Ending> {
        let (stream, ahead, _) =
            self.socks_ask(index, Message::new(socks::CONNECT, target), target).await?;
        Ok(one::rejoin(stream, ahead, self.account.budget()))
    }

    pub(super) async fn socks_datagrams(
        &self,
        index: usize,
        target: &Authority,
    ) -> Result<Datagrams, Ending> {
        let hop = &self.hops[index].0;
        let (control, _, reply) = self
            .socks_ask(index, Message { code: socks::UDP_ASSOCIATE, host: None, port: 0 }, target)
            .await?;
        let host = reply.host.filter(|host| !matches!(host, Host::Ip(ip) if ip.is_unspecified()));
        let place = Authority {
            host: host.unwrap_or_else(|| hop.url.authority.host.clone()),
            port: reply.port,
        };
        let (end, _) = self.datagrams(index, &place, &[]).await.map_err(|why| hop.failure(why))?;
        Ok(End::Boxed(Box::new(Association {
            control,
            end,
            header: socks::datagram_header(target),
            failure: None.into(),
        })))
    }

    async fn socks_ask(
        &self,
        index: usize,
        request: Message,
        target: &Authority,
    ) -> Result<(Stream, Ahead, Message), Ending> {
        let (hop, mut ahead) =
            (&self.hops[index].0, Ahead::new(Party::Peer, self.account.budget()));
        let converse = async {
            let (stream, _) = self.stream(index, &hop.url.authority, &[]).await?;
            let methods: &[u8] = if hop.socks_login.is_some() {
                &[2, socks::NO_PASSWORD, socks::PASSWORD]
            } else {
                &[1, socks::NO_PASSWORD]
            };
            stream.write_all(Party::Peer, &[&[socks::VERSION], methods].concat()).await?;
            let is_welcome =
                match (ahead.take(&stream, socks::parse_answer).await?, &hop.socks_login) {
                    (socks::PASSWORD, Some(login)) => {
                        stream.write_all(Party::Peer, login).await?;
                        ahead.take(&stream, socks::parse_answer).await? == 0
                    }
                    (method, _) => method == socks::NO_PASSWORD,
                };
            if !is_welcome {
                return Err(Ending::new(Reason::RelayError, Party::Peer)
                    .because("it has refused the login; check its user and `secret`"));
            }
            stream.write_all(Party::Peer, &request.encode()).await?;
            Ok((ahead.take(&stream, Message::parse).await?, stream))
        };
        let (reply, stream) = converse.await.map_err(|why| hop.failure(why))?;
        match Code(reply.code) {
            Code::GRANTED => Ok((stream, ahead, reply)),
            code => Err(hop.refusal(super::Purpose::Tcp(target), refusal::from_socks_code(code))),
        }
    }
}

impl DatagramChannel for Association {
    fn poll_receive(&self, cx: &mut Context<'_>, out: &mut Vec<Bytes>) -> Poll<()> {
        let (before, mut received) = (out.len(), Vec::new());
        while out.len() == before {
            if let Err(error) = ready!(self.end.poll_receive(cx, &mut received)) {
                *self.failure.lock() = Some(ending_for(&error, Party::Peer));
                return Poll::Pending;
            }
            out.extend(received.drain(..).filter_map(|datagram| {
                Some(datagram.slice_ref(socks::parse_datagram(&datagram)?.1))
            }));
        }
        Poll::Ready(())
    }

    fn send(&self, datagrams: &[&[u8]]) -> Sent {
        self.end.send_after(&self.header, datagrams)
    }
}

impl FarEnd for Association {
    fn poll_reset(&self, cx: &mut Context<'_>) -> Poll<Ending> {
        // The relay has nothing more to say on it, other than to close it.
        if self.control.poll_chunk(cx).is_ready() || self.control.poll_reset(cx).is_ready() {
            return Poll::Ready(Ending::new(Reason::Finished, Party::Peer));
        }
        self.failure.lock().clone().map_or_else(|| self.end.poll_reset(cx), Poll::Ready)
    }

    fn close(&self, ending: &Ending) {
        self.end.close(ending);
        self.control.close(&Ending::new(Reason::Finished, Party::Node));
    }

    fn carrier(&self) -> Option<&Socket> {
        self.end.carrier()
    }

    fn report_drops(&self, is_last: bool, report: DropReport<'_>) {
        self.end.report_drops(is_last, report);
    }
}

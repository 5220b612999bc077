//! A member that speaks the trunk protocol frame by frame, to say what no node would.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use farspan_mesh::proto::frame::{
    ALPN, CircuitMessage, ControlFrame, FlowFrame, HOP_PREFIX, OpenFrame, TrafficClass, TrunkFrame,
    VERSION,
};
use farspan_mesh::proto::gossip::{Advertisement, Signed};
use farspan_mesh::proto::record::FramedRecord;
use farspan_mesh::proto::requests::{DialRequest, MeshRequest};
use farspan_model::codec::Message as _;
use farspan_model::{CloseCode, FlowId, Generation, Protocol};
use rcgen::{KeyPair, SigningKey};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::Value;

use crate::support::*;

pub struct MockMember {
    name: String,
    key: KeyPair,
    certificate: Vec<u8>,
    ca: Vec<u8>,
}

/// A trunk by TLS.
pub struct MockTrunk {
    tls: StreamOwned<ClientConnection, TcpStream>,
    input: Vec<u8>,
    received: u64,
    /// Without this, the trunk stays alive but its window never opens.
    pub acknowledges_data: bool,
    arrivals: VecDeque<Arrival>,
    next_flow: u64,
    next_hop: u64,
}

/// A frame about a flow.
pub struct Arrival {
    pub layer: Layer,
    pub flow: u64,
    pub body: FlowFrame,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layer {
    EndToEnd,
    /// The trunk's own flows, which carry circuits.
    Hop,
}

pub fn dial(target: &str) -> DialRequest {
    DialRequest {
        id: FlowId(1),
        service: "mock".into(),
        client: address("192.0.2.1:1"),
        target: target.parse().unwrap(),
        policy: None,
        dont_fragment: false,
    }
}

pub fn first_data(payload: Bytes) -> FlowFrame {
    FlowFrame::Data { offset: 0, fin: false, is_incomplete: false, ack_now: false, payload }
}

pub fn circuit_message(payload: Bytes) -> FlowFrame {
    FlowFrame::Message(CircuitMessage { class: TrafficClass::Bulk, is_marked: false, payload })
}

impl MockMember {
    pub fn join(name: &str, hub: &Node) -> Self {
        let node = Node::new(name, "");
        node.cli(&format!("mesh join {}", hub.invite(name))).success();
        let read = |file| fs::read_to_string(node.path(file)).unwrap();
        let identity: Value = serde_json::from_str(&read("state/identity.json")).unwrap();
        let der = |field: &str| BASE64_STANDARD.decode(identity[field].as_str().unwrap()).unwrap();
        Self {
            name: name.into(),
            key: KeyPair::from_pem(&read("state/node.key")).unwrap(),
            certificate: der("certificate"),
            ca: der("ca"),
        }
    }

    /// A trunk to the node that [`start_hub`] makes.
    pub fn trunk(&self) -> MockTrunk {
        self.connect("hub", 7443, 0).unwrap()
    }

    /// A trunk to `node` at a `port` of loopback, from this member's worker number `worker`.
    pub fn connect(&self, node: &str, port: u16, worker: u64) -> io::Result<MockTrunk> {
        let mut roots = RootCertStore::empty();
        roots.add(self.ca.clone().into()).unwrap();
        let key = PrivateKeyDer::Pkcs8(self.key.serialize_der().into());
        let mut config = ClientConfig::builder_with_provider(farspan_net::tls::provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_client_auth_cert(vec![self.certificate.clone().into()], key)
            .unwrap();
        config.alpn_protocols = vec![ALPN.into()];
        let name = format!("{node}.node.farspan.invalid").try_into().unwrap();
        let tls = ClientConnection::new(config.into(), name).unwrap();
        let first_flow = u64::from(*self.name > *node);
        let mut trunk = MockTrunk {
            tls: StreamOwned::new(tls, connect(([127, 0, 0, 1], port).into())),
            input: Vec::new(),
            received: 0,
            acknowledges_data: true,
            arrivals: VecDeque::new(),
            next_flow: first_flow,
            next_hop: first_flow,
        };
        trunk.send_frame(ControlFrame::Hello {
            version: VERSION,
            generation: Generation { run: 1, number: worker },
            clock: SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs(),
            is_draining: false,
            trunk: Default::default(),
            resources: Default::default(),
        })?;
        while trunk.received == 0 {
            trunk.read(TIMEOUT)?;
        }
        Ok(trunk)
    }

    /// An advertisement that offers transit.
    pub fn notice(&self, serial: u64, addresses: &[&str], links: &[&str]) -> ControlFrame {
        let notice = Advertisement {
            name: self.name.parse().unwrap(),
            serial,
            generation: Generation { run: 1, number: 0 },
            is_transit: true,
            certificate: self.certificate.clone().into(),
            addresses: addresses.iter().map(|text| text.parse().unwrap()).collect(),
            links: links.iter().map(|name| (name.parse().unwrap(), 1000)).collect(),
            is_multihomed: false,
        };
        let content = notice.encode();
        let signature = self.key.sign(&[Advertisement::CONTEXT, &content].concat()).unwrap().into();
        ControlFrame::Advertisement(Signed { content, signature }.encode())
    }
}

impl MockTrunk {
    pub fn send_frame(&mut self, frame: ControlFrame) -> io::Result<()> {
        self.write(FramedRecord::Message(&frame.encode()))
    }

    pub fn send(&mut self, layer: Layer, flow: u64, body: FlowFrame) {
        let mut message = if layer == Layer::Hop { HOP_PREFIX.to_vec() } else { Vec::new() };
        TrunkFrame::Flow { flow, body }.encode(&mut message);
        self.write(FramedRecord::Message(&message)).unwrap();
    }

    /// The number for a new flow.
    pub fn number(&mut self, layer: Layer) -> u64 {
        let next = if layer == Layer::Hop { &mut self.next_hop } else { &mut self.next_flow };
        *next += 2;
        *next - 2
    }

    pub fn open<R: MeshRequest>(&mut self, layer: Layer, protocol: Protocol, request: &R) -> u64 {
        let flow = self.number(layer);
        let open = OpenFrame { kind: R::KIND, protocol, request: request.encode() };
        self.send(layer, flow, FlowFrame::Open(open.into()));
        flow
    }

    /// Opens a stream, and returns its number once it is accepted.
    pub fn ask(&mut self, request: &impl MeshRequest) -> Result<u64, CloseCode> {
        self.ask_by(Protocol::Tcp, request)
    }

    pub fn ask_by(
        &mut self,
        protocol: Protocol,
        request: &impl MeshRequest,
    ) -> Result<u64, CloseCode> {
        let flow = self.open(Layer::EndToEnd, protocol, request);
        self.await_frame(Layer::EndToEnd, flow, |body| match body {
            FlowFrame::Connected => Some(Ok(flow)),
            FlowFrame::Reset { close_reason, .. } => Some(Err(close_reason.code)),
            _ => None,
        })
    }

    pub fn await_reset(&mut self, layer: Layer, flow: u64) -> CloseCode {
        self.await_frame(layer, flow, |body| match body {
            FlowFrame::Reset { close_reason, .. } => Some(close_reason.code),
            _ => None,
        })
    }

    /// Skips all frames until `pick` takes one of `flow`.
    pub fn await_frame<T>(
        &mut self,
        layer: Layer,
        flow: u64,
        pick: impl Fn(FlowFrame) -> Option<T>,
    ) -> T {
        let start = Instant::now();
        loop {
            assert!(start.elapsed() < TIMEOUT, "waited in vain for a frame of flow {flow}");
            let arrival = self
                .poll()
                .unwrap()
                .filter(|arrival| arrival.layer == layer && arrival.flow == flow);
            if let Some(picked) = arrival.and_then(|arrival| pick(arrival.body)) {
                return picked;
            }
        }
    }

    /// The next frame about a flow, if one comes in a moment. A trunk that the node has closed
    /// fails with the node's words.
    pub fn poll(&mut self) -> io::Result<Option<Arrival>> {
        if self.arrivals.is_empty() {
            match self.read(Duration::from_millis(2)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => outcome?,
            }
        }
        Ok(self.arrivals.pop_front())
    }

    fn read(&mut self, timeout: Duration) -> io::Result<()> {
        let mut buffer = [0; 16 << 10];
        self.tls.sock.set_read_timeout(Some(timeout))?;
        match self.tls.read(&mut buffer)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count => self.input.extend(&buffer[..count]),
        }
        let before = self.received;
        let input = std::mem::take(&mut self.input);
        let mut rest = &input[..];
        while let Some(record) = FramedRecord::decode(&mut rest, usize::MAX).unwrap() {
            match record {
                FramedRecord::Message(message) => {
                    self.decode_message(Bytes::copy_from_slice(message))
                }
                FramedRecord::Close(why) => {
                    return Err(io::Error::other(why.escape_ascii().to_string()));
                }
                FramedRecord::Ack(_) => {}
            }
        }
        self.input = rest.to_vec();
        // HELLO is not acknowledged, and stands for one byte here.
        if self.received > before.max(1) {
            self.write(FramedRecord::Ack(if self.acknowledges_data {
                self.received - 1
            } else {
                0
            }))?;
        }
        Ok(())
    }

    fn decode_message(&mut self, mut message: Bytes) {
        self.received += if self.received == 0 { 1 } else { message.len() as u64 };
        let layer = if message.starts_with(HOP_PREFIX) { Layer::Hop } else { Layer::EndToEnd };
        while let Some(frame) = TrunkFrame::decode(&mut message).unwrap() {
            if let TrunkFrame::Flow { flow, body } = frame {
                self.arrivals.push_back(Arrival { layer, flow, body });
            }
        }
    }

    fn write(&mut self, record: FramedRecord<'_>) -> io::Result<()> {
        let mut bytes = Vec::new();
        record.encode(&[], &mut bytes);
        self.tls.write_all(&bytes)
    }
}

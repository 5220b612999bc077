//! What this crate's unit tests share.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};

use farspan_model::{Protocol, Record};

use crate::{Budget, FlowRegistry, Permit, ServiceState};

/// A service on a node of its own, and the records of its flows.
pub(crate) struct TestService {
    pub state: Arc<ServiceState>,
    pub records: mpsc::Receiver<Record>,
}

impl TestService {
    pub fn new() -> Self {
        let (sender, records) = mpsc::sync_channel(64);
        let recorder = move |record| _ = sender.try_send(record);
        let registry = FlowRegistry::new("node".parse().unwrap(), Budget::new(1 << 30), recorder);
        Self { state: registry.service_state(&"test".into()), records }
    }

    /// Opens a TCP flow from 192.0.2.`host`.
    pub fn open(&self, host: u8) -> Permit {
        self.state.open(Protocol::Tcp, client(host))
    }
}

pub(crate) fn client(host: u8) -> SocketAddr {
    ([192, 0, 2, host], 1024).into()
}

pub(crate) fn block_on<T>(test: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test)
}

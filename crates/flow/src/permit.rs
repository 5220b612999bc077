//! Every flow holds one [`Permit`]. Dropping the permit, for whatever reason, releases the flow's
//! place in the limits, counts the flow, and emits its one record.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use farspan_model::{CloseCode, CloseReason, DropCause, FlowId, Party, Protocol, Record};
use parking_lot::MappedMutexGuard;

use crate::direction::Direction;
use crate::flow::{CURRENT, Flow, FlowFlag, FlowFlags};
use crate::pump::DatagramMeter;
use crate::throttle::{Pacer, Throttle};
use crate::{Budget, Channel, End, FlowHandle, ServiceState, UserQuota, reclaim};

pub struct Permit {
    service: Arc<ServiceState>,
    flow: Arc<Flow>,
    /// The flow's place in the service's flow table.
    slot: u32,
    is_discarded: bool,
    omits_record: AtomicBool,
    quota: Option<Arc<UserQuota>>,
}

/// Throttles and counts the bytes that a flow's client sends, when no pump reads them.
pub struct UploadMeter {
    service: Arc<ServiceState>,
    quota: Option<Arc<UserQuota>>,
    flow: Arc<Flow>,
    pacer: Pacer,
}

impl Permit {
    pub(crate) fn new(
        service: Arc<ServiceState>,
        protocol: Protocol,
        client: SocketAddr,
        flags: FlowFlags,
    ) -> Self {
        let id = FlowId(fastrand::u64(..));
        let node = service.registry.node.clone();
        let client = SocketAddr::new(client.ip().to_canonical(), client.port());
        let record =
            Record::new(id, SystemTime::now(), node, service.name.clone(), protocol, client);
        let flow = Arc::new(Flow::new(record, flags));
        let slot = service.table.lock().insert(&flow);
        Self { service, flow, slot, is_discarded: false, omits_record: false.into(), quota: None }
    }

    /// Runs the flow as a new task on this thread. Closing the flow aborts that task.
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(self, task: impl FnOnce(Self) -> F) {
        let flow = self.flow.clone();
        flow.flags.set(FlowFlag::Inline, false);
        let task = tokio::spawn(CURRENT.scope(flow.clone(), task(self)));
        flow.set_task(Some(task.abort_handle()));
    }

    /// Runs the flow inside the task of the calling connection, which awaits the result. Closing
    /// the flow aborts that task, until the permit is dropped or [spawns](Self::spawn) its own.
    pub fn run<F: Future, T: FnOnce(Self) -> F>(
        self,
        task: T,
    ) -> impl Future<Output = F::Output> + use<F, T> {
        let flow = self.flow.clone();
        flow.flags.set(FlowFlag::Inline, true);
        let connection_task = CURRENT.try_with(|connection| {
            connection.flags.set(FlowFlag::HasInlineFlow, true);
            connection.task()
        });
        flow.set_task(connection_task.ok().flatten());
        CURRENT.scope(flow, task(self))
    }

    /// Returns a handle by which any thread can close the flow.
    pub fn handle(&self) -> FlowHandle {
        FlowHandle(Some(self.flow.clone()))
    }

    /// Locks the flow's record. Its `client` must not change once the flow is admitted.
    pub fn record(&self) -> MappedMutexGuard<'_, Record> {
        self.flow.record()
    }

    /// Moves a flow that is not admitted yet to the service that its handshake has named.
    pub fn transfer(&mut self, service: &Arc<ServiceState>) {
        if !Arc::ptr_eq(&self.service, service) {
            self.record().service = service.name.clone();
            let slot = service.table.lock().insert(&self.flow);
            self.service.table.lock().remove(self.slot, &self.flow);
            self.service = service.clone();
            self.slot = slot;
        }
    }

    /// Checks the flow against the limits of the node and the service, unless it is admitted.
    pub fn admit(&self) -> Result<(), CloseReason> {
        self.try_admit(true)
    }

    /// Admits a flow that an earlier worker has admitted, without counting it in its client's rate.
    pub fn readmit(&self) -> Result<(), CloseReason> {
        self.try_admit(false)
    }

    /// Checks the flow against the limits of its user.
    pub fn admit_user(&mut self, quota: &Arc<UserQuota>) -> Result<(), CloseReason> {
        let client = self.record().client;
        quota.admission.lock().acquire(client.ip(), true)?;
        self.quota = Some(quota.clone());
        Ok(())
    }

    /// Neither counts nor records the flow, which has turned out to be a connection.
    pub fn discard(&mut self) {
        self.is_discarded = true;
    }

    /// Counts the flow when it ends, but emits no record.
    pub fn omit_record(&self) {
        self.omits_record.store(true, Relaxed);
    }

    pub fn upload_meter(&self) -> UploadMeter {
        UploadMeter {
            service: self.service.clone(),
            quota: self.quota.clone(),
            flow: self.flow.clone(),
            pacer: Pacer::default(),
        }
    }

    pub(crate) fn datagram_meter(&self) -> DatagramMeter {
        DatagramMeter {
            service: self.service.clone(),
            quota: self.quota.clone(),
            flow: self.flow.clone(),
        }
    }

    pub(crate) fn throttles(
        &self,
        direction: Direction,
    ) -> impl Iterator<Item = &Arc<Throttle>> + Clone {
        enabled_throttles(&self.service, self.quota.as_deref(), direction)
    }

    fn try_admit(&self, is_new: bool) -> Result<(), CloseReason> {
        let node = &self.service.registry.node;
        let client = self.record().client;
        let within_caps = self.service.registry.shedder.check_flow(&self.flow);
        let mut table = self.service.table.lock();
        if self.flow.is_admitted() {
            return Ok(());
        }
        within_caps?;
        if table.is_draining {
            return Err(CloseCode::Shutdown
                .by(Party::Node)
                .with_detail(format_args!("node {node} is stopping")));
        }
        if !self.budget().usage().admits_flows() {
            return Err(CloseCode::OutOfMemory.by(Party::Node).with_detail(format_args!(
                "the flows of node {node} are close to its memory_limit"
            )));
        }
        table.admission.acquire(client.ip(), is_new)?;
        self.flow.set_admitted();
        Ok(())
    }

    pub fn budget(&self) -> &Budget {
        self.service.budget()
    }

    pub fn age(&self) -> Duration {
        self.flow.age()
    }

    /// Records how the flow ended, unless it has a close reason already, and closes `ends`.
    pub fn close<C: Channel + ?Sized>(&self, ends: &[&End<C>], reason: CloseReason) {
        let mut reason = self.record().close_reason.get_or_insert(reason).clone();
        // A reset would discard data in flight, and the ends have already omitted `close_notify`.
        if reason.code == CloseCode::IncompleteClose {
            reason = CloseCode::Finished.by(reason.by);
        }
        ends.iter().for_each(|end| self.close_end(end, &reason));
    }

    /// Ends a flow that has no ends to close.
    pub fn end(self, reason: CloseReason) {
        self.record().close_reason.get_or_insert(reason);
    }

    /// Records the transit nodes on the path to `end`, if there are any.
    pub fn record_path<C: Channel + ?Sized>(&self, end: &End<C>) {
        if let Some(via) = end.via() {
            self.record().via = Some(via.to_vec().into());
        }
    }

    /// Counts the datagrams that `end` has dropped, and closes it.
    pub(crate) fn close_end<C: Channel + ?Sized>(&self, end: &End<C>, reason: &CloseReason) {
        if self.flow.protocol != Protocol::Tcp {
            end.report_drops(true, &mut |cause, count| self.count_drops(cause, count));
        }
        self.record_path(end);
        end.close(reason);
    }

    pub(crate) fn count_drops(&self, cause: DropCause, count: u64) {
        self.flow.count_drops(&self.service, cause, count);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        reclaim::request();
        if self.flow.flags.has(FlowFlag::Inline) {
            // A late close must not abort the connection's next request.
            self.flow.set_task(None);
        }
        let mut record = self.flow.snapshot();
        // A connection counts only if it has failed.
        let is_uncounted =
            self.is_discarded || self.flow.is_connection() && record.close_reason.is_none();
        let reason = record.close_reason.take().unwrap_or(CloseCode::Shutdown.by(Party::Node));
        let mut table = self.service.table.lock();
        table.remove(self.slot, &self.flow);
        if self.flow.is_admitted() {
            table.admission.release(record.client.ip());
        }
        if let Some(quota) = &self.quota {
            quota.admission.lock().release(record.client.ip());
        }
        if is_uncounted {
            return;
        }
        table.count_closed(&record, &reason);
        drop(table);
        let registry = &self.service.registry;
        let has_dialled = self.flow.is_admitted() && !self.flow.flags.has(FlowFlag::Shed);
        if has_dialled && reason.code == CloseCode::OutOfPorts && reason.by == Party::Node {
            registry.shedder.on_ports_exhausted(&record);
        }
        if !*self.omits_record.get_mut() {
            (registry.recorder)(Record { close_reason: Some(reason), ..record });
        }
    }
}

impl UploadMeter {
    /// Returns how many bytes the bandwidth limits allow now, which is at least one.
    pub fn poll_acquire(&mut self, cx: &mut Context<'_>) -> Poll<usize> {
        self.pacer.refresh(enabled_throttles(&self.service, self.quota.as_deref(), Direction::Up));
        self.pacer.poll_acquire(cx)
    }

    /// Counts bytes that were read from the client.
    pub fn consume(&mut self, count: usize) {
        self.pacer.consume(count);
        self.flow.record().bytes_up += count as u64;
    }
}

/// Returns the service's throttle and the user's, if they have a `bandwidth`.
pub(crate) fn enabled_throttles<'a>(
    service: &'a ServiceState,
    quota: Option<&'a UserQuota>,
    direction: Direction,
) -> impl Iterator<Item = &'a Arc<Throttle>> + Clone {
    std::iter::once(&service.throttles[direction])
        .chain(quota.map(|quota| &quota.throttles[direction]))
        .filter(|throttle| throttle.is_enabled())
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use farspan_model::Limits;
    use tokio::sync::oneshot;

    use super::*;
    use crate::testing::{TestService, block_on, client};

    const CLOSED: CloseReason = CloseCode::Closed.by(Party::Node);

    #[test]
    fn a_dropped_permit_frees_its_place_and_leaves_one_record() {
        let service = TestService::new();
        service.state.set_rules(Arc::default(), Limits { flows: Some(1), ..Limits::default() });
        let first = service.open(1);
        let second = service.open(2);
        first.admit().unwrap();
        assert_eq!(second.admit().unwrap_err().code, CloseCode::FlowLimit);
        drop(first);
        second.admit().unwrap();
        let clients: Vec<_> = service.records.try_iter().map(|record| record.client).collect();
        assert_eq!(clients, [client(1)]);
    }

    #[test]
    fn a_connection_leaves_a_record_only_if_it_fails() {
        let service = TestService::new();
        drop(service.state.open_connection(client(1)));
        service.state.open_connection(client(2)).end(CLOSED);
        let clients: Vec<_> = service.records.try_iter().map(|record| record.client).collect();
        assert_eq!(clients, [client(2)]);
    }

    #[test]
    fn closing_an_inline_flow_aborts_its_connection_only_while_it_runs() {
        let service = TestService::new();
        let first = service.open(1);
        let second = service.open(1);
        let first_handle = first.handle();
        let second_handle = second.handle();
        let (started, has_started) = oneshot::channel();
        let (alive, has_ended) = oneshot::channel::<()>();
        block_on(async {
            service.state.spawn_connection(client(1), async move {
                let _alive = alive;
                first.run(async |permit| drop(permit)).await;
                first_handle.close(&CLOSED);
                tokio::task::yield_now().await;
                started.send(()).unwrap();
                second.run(async |_permit| pending::<()>().await).await;
            });
            has_started.await.unwrap();
            second_handle.close(&CLOSED);
            has_ended.await.unwrap_err();
        });
        assert_eq!(service.records.try_iter().last().unwrap().close_reason, Some(CLOSED));
    }
}

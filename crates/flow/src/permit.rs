//! Every flow holds one [`Permit`]. Dropping it, however that comes about, frees the flow's place
//! in the limits, counts it, and emits its one record.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use farspan_model::{CloseCode, CloseReason, DropCause, FlowId, Party, Protocol, Record};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::task::AbortHandle;

use crate::idle::{IdleSince, Timestamp};
use crate::owner::{CURRENT, FlowFlag, FlowFlags, MemoryCounter};
use crate::throttle::Throttle;
use crate::{Budget, Channel, End, FlowHandle, ServiceState, UserQuota};

pub struct Permit {
    pub(crate) state: Arc<ServiceState>,
    flow: Arc<Flow>,
    /// Where the flow is among the account's open ones.
    slot: u32,
    is_discarded: bool,
    omits_record: AtomicBool,
    /// That of its user.
    quota: Option<Arc<UserQuota>>,
}

/// What other threads can see of an open flow or connection, and close it by.
pub(crate) struct Flow {
    pub protocol: Protocol,
    started: Timestamp,
    pub idle_since: IdleSince,
    /// Changes only under the lock of the account's books.
    is_admitted: AtomicBool,
    pub flags: FlowFlags,
    pub memory: MemoryCounter,
    state: Mutex<State>,
}

struct State {
    record: Record,
    task: Option<AbortHandle>,
}

impl Permit {
    pub(crate) fn new(
        account: Arc<ServiceState>,
        protocol: Protocol,
        client: SocketAddr,
        flags: FlowFlags,
    ) -> Self {
        let record = Record {
            id: FlowId(fastrand::u64(..)),
            start: SystemTime::now(),
            duration: Duration::ZERO,
            node: account.registry.node.clone(),
            service: account.name.clone(),
            protocol,
            client: SocketAddr::new(client.ip().to_canonical(), client.port()),
            user: None,
            would_refuse: false,
            sni: None,
            target: None,
            address: None,
            entry: None,
            request: None,
            via: None,
            bytes_up: 0,
            bytes_down: 0,
            dropped: 0,
            connect: None,
            close_reason: None,
        };
        let state = Mutex::new(State { record, task: None });
        let started = Timestamp::now();
        let idle_since = match flags.has(FlowFlag::Connection) {
            true => IdleSince::for_connection(started),
            false => IdleSince::for_flow(),
        };
        let flow = Arc::new(Flow {
            protocol,
            started,
            idle_since,
            is_admitted: false.into(),
            flags,
            memory: MemoryCounter::default(),
            state,
        });
        let slot = account.table.lock().insert(&flow);
        Self {
            state: account,
            flow,
            slot,
            is_discarded: false,
            omits_record: false.into(),
            quota: None,
        }
    }

    /// Runs the flow as a task on this thread. Closing the flow drops that task.
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(self, task: impl FnOnce(Self) -> F) {
        let flow = self.flow.clone();
        let task = tokio::spawn(CURRENT.scope(flow.clone(), task(self))).abort_handle();
        let mut state = flow.state.lock();
        if state.record.close_reason.is_some() {
            task.abort();
        }
        state.task = Some(task);
    }

    /// What another thread can close the flow by.
    pub fn owner(&self) -> FlowHandle {
        FlowHandle(Some(self.flow.clone()))
    }

    /// Filled in along the way. The client must not change once the flow is admitted.
    pub fn record(&self) -> MappedMutexGuard<'_, Record> {
        self.flow.record()
    }

    /// Hands a flow that is not admitted yet to the service that its handshake has named.
    pub fn transfer(&mut self, account: &Arc<ServiceState>) {
        if !Arc::ptr_eq(&self.state, account) {
            self.record().service = account.name.clone();
            let slot = account.table.lock().insert(&self.flow);
            self.state.table.lock().remove(self.slot, &self.flow);
            (self.state, self.slot) = (account.clone(), slot);
        }
    }

    /// Decides whether the node and the service take the flow on, unless that has been decided.
    pub fn admit(&self) -> Result<(), CloseReason> {
        self.try_admit(true)
    }

    /// For a flow that an earlier worker admitted, which is no new one to its client's rate.
    pub fn readmit(&self) -> Result<(), CloseReason> {
        self.try_admit(false)
    }

    /// Decides whether the flow's user may have it, too.
    pub fn admit_user(&mut self, quota: &Arc<UserQuota>) -> Result<(), CloseReason> {
        let client = self.record().client;
        quota.admission.lock().acquire(client.ip(), true)?;
        self.quota = Some(quota.clone());
        Ok(())
    }

    /// For a connection that has turned out to be no flow itself, but to carry some. It leaves no record.
    pub fn discard(&mut self) {
        self.is_discarded = true;
    }

    /// Has the flow counted when it ends, but leave no record.
    pub fn omit_record(&self) {
        self.omits_record.store(true, Relaxed);
    }

    /// The service's and the user's, for the direction that leads from the client or the target.
    pub(crate) fn throttles(&self, way: usize) -> impl Iterator<Item = &Throttle> {
        let of_user = self.quota.as_ref().map(|quota| &quota.throttles[way]);
        [&self.state.throttles[way]]
            .into_iter()
            .chain(of_user)
            .filter(|throttle| throttle.is_enabled())
    }

    fn try_admit(&self, is_new: bool) -> Result<(), CloseReason> {
        let node = &self.state.registry.node;
        let client = self.record().client;
        let has_share = self.state.registry.shedder.check_flow(&self.flow);
        let mut books = self.state.table.lock();
        if self.flow.is_admitted() {
            return Ok(());
        }
        has_share?;
        if books.is_draining {
            return Err(CloseReason::new(CloseCode::Shutdown, Party::Node)
                .with_detail(format_args!("node {node} is stopping")));
        }
        if !self.budget().usage().admits_flows() {
            return Err(CloseReason::new(CloseCode::OutOfMemory, Party::Node).with_detail(
                format_args!("the flows of node {node} are close to its memory_limit"),
            ));
        }
        books.admission.acquire(client.ip(), is_new)?;
        self.flow.is_admitted.store(true, Relaxed);
        Ok(())
    }

    pub fn budget(&self) -> &Budget {
        self.state.budget()
    }

    pub fn age(&self) -> Duration {
        self.flow.age()
    }

    /// Notes how the flow ended, unless it was closed first, and tells its `ends`.
    pub fn close<C: Channel + ?Sized>(&self, ends: &[&End<C>], close_reason: CloseReason) {
        let mut close_reason = self.record().close_reason.get_or_insert(close_reason).clone();
        // A reset would discard what is still on its way. The ends have been told not to vouch.
        if close_reason.code == CloseCode::IncompleteClose {
            close_reason = CloseReason::new(CloseCode::Finished, close_reason.by);
        }
        ends.iter().for_each(|end| self.close_end(end, &close_reason));
    }

    /// Ends a flow whose ends, if it has any, need no telling.
    pub fn end(self, close_reason: CloseReason) {
        self.record().close_reason.get_or_insert(close_reason);
    }

    /// Notes the transit nodes on the way to `end`, if it has any.
    pub(crate) fn record_path<C: Channel + ?Sized>(&self, end: &End<C>) {
        if let Some(via) = end.via() {
            self.record().via = Some(via.to_vec().into());
        }
    }

    /// Counts what `end` has dropped, and closes it.
    pub(crate) fn close_end<C: Channel + ?Sized>(&self, end: &End<C>, close_reason: &CloseReason) {
        if self.flow.protocol != Protocol::Tcp {
            end.report_drops(true, &mut |cause, count| self.count_drops(cause, count));
        }
        self.record_path(end);
        end.close(close_reason);
    }

    pub(crate) fn count_drops(&self, cause: DropCause, count: u64) {
        if count > 0 {
            self.record().dropped += count;
            self.state.count_drops(cause, count);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut record = self.flow.snapshot();
        // A connection leaves a record only if it fails.
        let is_dismissed =
            self.is_discarded || self.flow.is_connection() && record.close_reason.is_none();
        let close_reason = record
            .close_reason
            .take()
            .unwrap_or(CloseReason::new(CloseCode::Shutdown, Party::Node));
        let mut books = self.state.table.lock();
        books.remove(self.slot, &self.flow);
        if self.flow.is_admitted() {
            books.admission.release(record.client.ip());
        }
        if let Some(quota) = &self.quota {
            quota.admission.lock().release(record.client.ip());
        }
        if is_dismissed {
            return;
        }
        books.count_closed(&record, &close_reason);
        drop(books);
        let has_dialled = self.flow.is_admitted() && !self.flow.flags.has(FlowFlag::Shed);
        if (close_reason.code, close_reason.by) == (CloseCode::OutOfPorts, Party::Node)
            && has_dialled
        {
            self.state.registry.shedder.on_ports_exhausted(&record);
        }
        if !*self.omits_record.get_mut() {
            (self.state.registry.recorder)(Record { close_reason: Some(close_reason), ..record });
        }
    }
}

impl Flow {
    pub fn record(&self) -> MappedMutexGuard<'_, Record> {
        MutexGuard::map(self.state.lock(), |state| &mut state.record)
    }

    pub fn snapshot(&self) -> Record {
        Record { duration: self.started.elapsed(), ..self.record().clone() }
    }

    pub fn is_admitted(&self) -> bool {
        self.is_admitted.load(Relaxed)
    }

    pub fn is_connection(&self) -> bool {
        self.flags.has(FlowFlag::Connection)
    }

    pub fn age(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn has_task(&self) -> bool {
        self.state.lock().task.is_some()
    }

    /// Drops its task to make room, even if it is only delivering its last words.
    pub fn shed(&self, close_reason: &CloseReason) {
        self.flags.set(FlowFlag::Shed, true);
        let State { record, task } = &mut *self.state.lock();
        record.close_reason.get_or_insert_with(|| close_reason.clone());
        task.iter().for_each(AbortHandle::abort);
    }

    /// Returns whether `judge` gave an ending to a flow that had none.
    pub fn close_if(&self, judge: impl FnOnce(&Record) -> Option<CloseReason>) -> bool {
        let State { record, task } = &mut *self.state.lock();
        let Some(close_reason) = judge(record).filter(|_| record.close_reason.is_none()) else {
            return false;
        };
        record.close_reason = Some(close_reason);
        task.iter().for_each(AbortHandle::abort);
        true
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_other_threads_see_of_a_flow_stays_small() {
        // With the two counts of its `Arc`, it then fits the allocator's class of 320.
        assert!(size_of::<super::Flow>() <= 304, "it takes {} bytes", size_of::<super::Flow>());
    }
}

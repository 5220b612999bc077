//! The threads that carry flows. Each has its own runtime, epoll set and listening sockets, and a
//! flow stays on the thread where it began, so the data path shares almost nothing.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

thread_local!(static INDEX: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });

#[derive(Clone)]
pub struct Runtimes(Arc<Shared>);

struct Shared {
    handles: Vec<Handle>,
    next: AtomicUsize,
    threads: Mutex<Vec<RuntimeThread>>,
}

struct RuntimeThread {
    join_handle: JoinHandle<()>,
    /// The thread runs until this is dropped.
    _keep_running: oneshot::Sender<()>,
}

impl Runtimes {
    pub fn start(count: usize) -> io::Result<Self> {
        let mut handles = Vec::new();
        let mut threads = Vec::new();
        for index in 0..count {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            runtime.spawn(farspan_flow::reclaim_memory());
            handles.push(runtime.handle().clone());
            let (keep_running, stopped) = oneshot::channel();
            let run = move || {
                INDEX.set(index);
                let _ = runtime.block_on(stopped);
            };
            let join_handle = thread::Builder::new().name(format!("core-{index}")).spawn(run)?;
            threads.push(RuntimeThread { join_handle, _keep_running: keep_running });
        }
        Ok(Self(Arc::new(Shared { handles, next: AtomicUsize::new(0), threads: threads.into() })))
    }

    pub fn count(&self) -> usize {
        self.0.handles.len()
    }

    /// Returns the index of the calling thread's runtime. Any other thread counts as the first.
    pub fn current_index() -> usize {
        INDEX.get()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Handle> {
        self.0.handles.iter()
    }

    /// Cycles through the runtimes without end. Each call starts one further on.
    pub fn cycle(&self) -> impl Iterator<Item = &Handle> {
        self.0.handles.iter().cycle().skip(self.0.next.fetch_add(1, Relaxed) % self.count())
    }

    /// Returns each runtime in turn.
    pub fn next(&self) -> &Handle {
        &self.0.handles[self.0.next.fetch_add(1, Relaxed) % self.count()]
    }

    /// Drops every task, which resets its flow and emits its record, and waits for the threads.
    pub fn stop(&self) {
        let threads: Vec<_> =
            self.0.threads.lock().drain(..).map(|thread| thread.join_handle).collect();
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}

//! The part of an HTTP request that a record and the shield keep. It has no query string and no
//! header, since those may hold secrets.

use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

/// A method and a path are truncated to these lengths in bytes.
const MAX_METHOD: usize = 32;
const MAX_PATH: usize = 512;

/// The serialized form is part of the state that a worker hands to its successor.
#[derive(Debug, Serialize, Deserialize)]
pub struct RequestSummary {
    /// The method, the host and the path in one allocation.
    text: Box<str>,
    /// The offsets in `text` at which the method and the host end.
    ends: [usize; 2],
    /// Zero until the response has started.
    status: AtomicU16,
}

impl RequestSummary {
    pub fn new(method: &str, host: &str, path: &str) -> Self {
        let method = &method[..method.floor_char_boundary(MAX_METHOD)];
        let path = &path[..path.floor_char_boundary(MAX_PATH)];
        Self {
            text: [method, host, path].concat().into(),
            ends: [method.len(), method.len() + host.len()],
            status: 0.into(),
        }
    }

    pub fn method(&self) -> &str {
        self.text.get(..self.ends[0]).unwrap_or_default()
    }

    pub fn host(&self) -> &str {
        self.text.get(self.ends[0]..self.ends[1]).unwrap_or_default()
    }

    pub fn path(&self) -> &str {
        self.text.get(self.ends[1]..).unwrap_or_default()
    }

    pub fn status(&self) -> Option<u16> {
        Some(self.status.load(Relaxed)).filter(|&status| status > 0)
    }

    pub fn set_status(&self, status: u16) {
        self.status.store(status, Relaxed);
    }
}

impl PartialEq for RequestSummary {
    fn eq(&self, other: &Self) -> bool {
        (&self.text, self.ends, self.status()) == (&other.text, other.ends, other.status())
    }
}

impl Eq for RequestSummary {}

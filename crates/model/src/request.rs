//! What a record and the shield keep of an HTTP request. It has no query and no header, since those
//! may hold secrets.

use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

/// Of a method and of a path. The rest is cut off.
const MAX_METHOD: usize = 32;
const MAX_PATH: usize = 512;

#[derive(Debug, Serialize, Deserialize)]
pub struct RequestSummary {
    /// The method, the host and the path, which end at `ends`.
    text: Box<str>,
    ends: [usize; 2],
    /// Zero until it is answered.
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

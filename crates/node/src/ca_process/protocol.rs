//! What a worker and the CA's process say to each other. Both are the same binary.
//!
//! The worker sends a [`CaInit`] and then one [`CaCall`] at a time, each as a line of JSON. Each answer
//! is one byte, which may carry a descriptor, and a line of JSON.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Room for the largest revision of a fleet, escaped twice.
const MAX_LINE: u64 = 64 << 20;

/// The worker sends it before it has read anything from the network, so it is trusted.
#[derive(Serialize, Deserialize)]
pub struct CaInit {
    pub state_dir: OsString,
    pub user: Option<String>,
    pub has_sandbox: bool,
    /// The operator's files that the worker may read, and that its sandbox may hide.
    pub named: Vec<OsString>,
}

/// The first four are the methods of `RemoteAuthority`, and the others those of `StateProxy`.
/// Requests and replies are as they go on the wire.
#[derive(Serialize, Deserialize)]
pub enum CaCall {
    Answer {
        request: Vec<u8>,
    },
    Renew {
        name: String,
    },
    KeyOf {
        name: String,
    },
    Listing,
    /// Yields a descriptor, or else the number of an error.
    Open {
        path: OsString,
    },
    /// Yields the number of an error, if there was one.
    Replace {
        path: OsString,
        text: String,
    },
}

#[derive(Serialize, Deserialize)]
pub struct CaListing {
    pub members: Vec<String>,
    pub revocations: Vec<Vec<u8>>,
}

pub fn write_line(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    if line.len() as u64 > MAX_LINE {
        return Err(ErrorKind::FileTooLarge.into());
    }
    stream.write_all(&line)
}

/// Nothing follows a line until it has been answered, so no buffer is kept.
pub fn read_line<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut line = Vec::new();
    BufReader::new(stream.take(MAX_LINE)).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

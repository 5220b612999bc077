//! The protocol between a worker and the CA's process. Both run the same binary.
//!
//! The worker sends a [`CaInit`] and then one [`CaCall`] at a time, each as a line of JSON. Each
//! reply is one byte, which may carry a descriptor, followed by a line of JSON.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Room for the largest revision of a fleet, escaped twice.
const MAX_LINE: u64 = 64 << 20;

/// The first message. It is trusted, because the worker has read nothing from the network yet.
#[derive(Serialize, Deserialize)]
pub struct CaInit {
    pub state_dir: OsString,
    pub user: Option<String>,
    pub has_sandbox: bool,
    /// The operator's files that the worker may read, and that its sandbox may hide.
    #[serde(rename = "named")]
    pub referenced: Vec<OsString>,
}

/// The methods of `RemoteCa` and `StateProxy`. An enrolment is encoded as it is between nodes.
#[derive(Serialize, Deserialize)]
pub enum CaCall {
    #[serde(rename = "Answer")]
    Enrol {
        request: Vec<u8>,
    },
    Renew {
        name: String,
    },
    KeyOf {
        name: String,
    },
    #[serde(rename = "Listing")]
    Snapshot,
    /// Returns null with a descriptor, or else an `errno`.
    Open {
        path: OsString,
    },
    /// Returns null, or else an `errno`.
    Replace {
        path: OsString,
        text: String,
    },
}

#[derive(Serialize, Deserialize)]
pub struct CaSnapshot {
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

/// No buffer is kept between calls, since nothing follows a line until it has been answered.
pub fn read_line<T: DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    let mut line = Vec::new();
    BufReader::new(stream.take(MAX_LINE)).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

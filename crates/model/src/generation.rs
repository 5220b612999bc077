//! The identity of a worker, which tells the workers of one node apart during an upgrade.

use crate::codec::{Malformed, WireReader, WireWriter};

/// One worker of a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Generation {
    /// Drawn when the node starts, and kept through upgrades.
    pub run: u64,
    /// Rises with each upgrade.
    pub number: u64,
}

impl Generation {
    pub fn encode<'w, 'a>(self, out: &'w mut WireWriter<'a>) -> &'w mut WireWriter<'a> {
        out.array(&self.run.to_be_bytes()).varint(self.number)
    }

    pub fn decode(fields: &mut WireReader) -> Result<Self, Malformed> {
        Ok(Self { run: u64::from_be_bytes(fields.array()?), number: fields.varint()? })
    }
}

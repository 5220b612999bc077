//! The identity of a worker, which tells the workers of one node apart during an upgrade.

use crate::codec::{Fixed, Varint};

crate::message! {
    /// One worker of a node.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Generation {
        /// A random number that is drawn when the node starts, and kept through upgrades.
        run: u64 as Fixed,
        /// This rises with each upgrade.
        number: u64 as Varint,
    }
}

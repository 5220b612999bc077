//! Transaction pooling and caching for PostgreSQL. A [`ProtocolState`] has all that is one client's, and
//! a [`BackendState`] all that is one backend's. The [`Catalog`] judges what a statement may do to either, and
//! to the [`QueryCache`].

mod cache;
mod catalog;
mod classify;
mod conversation;
mod effects;
mod mirror;
mod sequences;
mod settings;
mod substitute;
pub mod wire;

pub use cache::{CachedResult, MAX_RESULT, QueryCache, WriteEpoch, cache_key, statement_identity};
pub use catalog::Catalog;
pub use classify::is_relative_time;
pub use conversation::{NextStep, PoolMessageLevel, ProtocolState};
pub use effects::{Analysis, Effects, SessionEffect};
pub use mirror::BackendState;
pub use sequences::{SequenceSet, SequenceState};
pub use settings::{ProbeResult, ServerParamsCache, SessionSettings};
use sha2::{Digest as _, Sha256};
use wire::Digest;

/// Each piece counts with its length.
pub fn digest(pieces: &[&[u8]]) -> Digest {
    let mut context = Sha256::new();
    for piece in pieces {
        context.update((piece.len() as u32).to_be_bytes());
        context.update(piece);
    }
    context.finalize().into()
}

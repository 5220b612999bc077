//! The logic of pooling and caching, with no I/O and no clock.
//!
//! `wire` has the codecs. A [`ProtocolState`] (in `state`) follows one client's messages, and a
//! [`BackendState`] is what one backend is known to have. `analyze` reads SQL against the
//! [`Catalog`] to find its [`Effects`], which decide what is read back from a backend (`settings`,
//! `sequences`), what is rewritten (`rewrite`), and what the [`QueryCache`] may store.

mod analyze;
mod backend_state;
mod cache;
mod catalog;
mod effects;
mod lexer;
mod rewrite;
pub mod select;
mod sequences;
mod settings;
mod state;
pub mod wire;

pub use analyze::is_relative_time;
pub use backend_state::BackendState;
pub use cache::{CachedResult, MAX_RESULT, QueryCache, WriteEpoch, cache_key, statement_identity};
pub use catalog::Catalog;
pub use effects::{Analysis, Effects, SessionEffect};
pub use sequences::{SequenceSet, SequenceState};
pub use settings::{ProbeResult, ServerParamsCache, SessionSettings};
use sha2::{Digest as _, Sha256};
pub use state::{NextStep, PoolMessageLevel, ProtocolState, TurnOutcome};
use wire::Digest;

/// Hashes `pieces`, each with its length, so that moving a boundary changes the digest.
pub fn digest(pieces: &[&[u8]]) -> Digest {
    let mut hasher = Sha256::new();
    for piece in pieces {
        hasher.update((piece.len() as u32).to_be_bytes());
        hasher.update(piece);
    }
    hasher.finalize().into()
}

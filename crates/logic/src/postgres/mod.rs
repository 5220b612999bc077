//! Transaction pooling and caching for PostgreSQL. A [`Conversation`] has all that is one client's, and
//! a [`Mirror`] all that is one backend's. The [`Catalog`] judges what a statement may do to either, and
//! to the [`Cache`].

mod cache;
mod catalog;
mod conversation;
mod effects;
mod judge;
mod mirror;
mod sequences;
mod settings;
mod substitute;

pub use cache::{Cache, Kept, MAX_RESULT, Stamp, key, statement_identity};
pub use catalog::Catalog;
pub use conversation::{Conversation, Demand, Notes};
pub use effects::{Effects, Residue, Verdict};
use farspan_wire::postgres::Digest;
pub use judge::names_a_moment;
pub use mirror::Mirror;
pub use sequences::{SequenceSet, Sequences};
pub use settings::{Greetings, Probed, Settings};
use sha2::{Digest as _, Sha256};

/// Each piece counts with its length.
pub fn digest(pieces: &[&[u8]]) -> Digest {
    let mut context = Sha256::new();
    for piece in pieces {
        context.update((piece.len() as u32).to_be_bytes());
        context.update(piece);
    }
    context.finalize().into()
}

//! Transaction pooling and caching for PostgreSQL. A [`Conversation`] has all that is one client's, and
//! a [`Mirror`] all that is one backend's. The [`Catalog`] judges what a statement may do to either, and
//! to the [`Cache`].

mod cache;
mod catalog;
mod conversation;
mod effects;
mod judge;
mod mirror;
mod settings;

use aws_lc_rs::digest::{Context, SHA256};
pub use cache::{Cache, Kept, MAX_RESULT, Stamp, key, statement_identity};
pub use catalog::Catalog;
pub use conversation::{Conversation, Demand, Notes};
pub use effects::{Effects, Residue, Verdict};
use farspan_wire::postgres::Digest;
pub use judge::names_a_moment;
pub use mirror::Mirror;
pub use settings::{Greetings, Probed, Settings};

/// Each piece counts with its length.
pub fn digest(pieces: &[&[u8]]) -> Digest {
    let mut context = Context::new(&SHA256);
    for piece in pieces {
        context.update(&(piece.len() as u32).to_be_bytes());
        context.update(piece);
    }
    context.finish().as_ref().try_into().unwrap_or_default()
}

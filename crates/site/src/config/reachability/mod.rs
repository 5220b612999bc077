//! Refuses the parts of a site that no request can reach. A slip in a filter would otherwise turn a
//! login or a limit off silently.

pub(super) mod modules;
pub(super) mod routes;

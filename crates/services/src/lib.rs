//! What a node offers. A service is only a way in that yields a target; [`route`] takes the flow
//! from there, so that any way in works with any way out.

pub mod exit;
pub mod forward;
mod route;

pub use route::Router;

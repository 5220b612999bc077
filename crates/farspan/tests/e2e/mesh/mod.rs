//! Membership, trunks and routing between nodes.

mod authority;
mod commands;
mod draining;
mod enrolment;
mod hole_punching;
mod invitations;
mod lossy_links;
mod member_limits;
mod member_rights;
mod members;
mod mock_member;
mod multipath;
mod outages;
mod proxies;
pub mod routes;
mod transports;
mod trunks;

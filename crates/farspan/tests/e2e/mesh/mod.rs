//! Membership, trunks and routing between nodes.

mod authority;
mod commands;
mod draining;
mod enrolment;
mod invitations;
mod lossy_links;
mod member_limits;
mod member_rights;
mod members;
mod mock_member;
pub mod routes;
mod transports;
mod trunks;

//! What the tests share. A test file imports all of it, and gets the lab's common items with it.

mod clock;
mod dns;
pub mod http2;
mod mesh;
mod origins;
mod postgres;
mod programs;
mod proxy;
mod records;
mod released;
mod shield;
mod site;
mod testbed;
mod tls;
mod traffic;

pub use farspan_lab::load::LoadGenerator;
pub use farspan_lab::open_loop::{ClientRequest, OpenLoop, minimal_hello};
pub use farspan_lab::peers::{app, masque};
pub use farspan_lab::{
    self as lab, Ca, EmulatedLink, Host, Issued, LISTENS, LinkParams, Network, Node, Output,
    Process, ProcessHandle, TIMEOUT, build_folder, eventually, farspan, form_mesh, peers,
    privileged_farspan, run, sandbox, tool, wait_until,
};

pub use self::clock::*;
pub use self::dns::*;
pub use self::mesh::*;
pub use self::origins::*;
pub use self::postgres::*;
pub use self::programs::*;
pub use self::proxy::RelayProtocol::*;
pub use self::proxy::*;
pub use self::records::*;
pub use self::released::*;
pub use self::shield::*;
pub use self::site::*;
pub use self::testbed::Topology::*;
pub use self::testbed::*;
pub use self::tls::*;
pub use self::traffic::*;

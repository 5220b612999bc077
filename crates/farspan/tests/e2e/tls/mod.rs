//! TLS on both sides of a node, and its certificates.

use crate::support::*;

mod acme;
mod closing;
mod sni;
mod termination;
mod trust;

fn terminating(topology: Topology) -> (Testbed, Origin, Ca) {
    let ca = Ca::new("ca");
    let (testbed, origin) = Testbed::with_origin(
        topology,
        ForwardOptions { forward: &ca.issue("localhost").setting(), ..TCP },
    );
    (testbed, origin, ca)
}

//! Links that are cut and nodes that restart, in random order, under flows that must arrive whole.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use crate::mesh::routes::{DETOUR, cut, shape, start_transfer, triangle};
use crate::support::*;

/// Echoes random data on a new flow. A reset is an error, and a short or changed echo is a panic.
fn checked_echo() -> std::io::Result<()> {
    let stream = with_timeouts(TcpStream::connect("127.0.0.1:8080")?);
    let data = random_bytes(fastrand::u64(..), fastrand::usize(..400_000));
    let mut back = Vec::new();
    std::thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(&data).and_then(|()| stream.shutdown(Shutdown::Write)));
        (&stream).read_to_end(&mut back)
    })?;
    assert!(
        back.get(1..) == Some(&data),
        "{} bytes of {} looked complete",
        back.len(),
        data.len() + 1
    );
    Ok(())
}

#[lab::test]
fn under_chaos_every_flow_arrives_whole_while_any_path_is_left() {
    let (mut network, _origin) = triangle(shape(100));
    let mut rng = fastrand::Rng::with_seed(7);
    network.nodes[0].await_path(&DETOUR);
    let transfer = start_transfer();
    let flows = ClosedLoop::start(4, checked_echo);
    let mut events: Vec<_> = (0..8).collect();
    rng.shuffle(&mut events);
    for event in events {
        let pause = Duration::from_millis(rng.u64(..2500));
        match event {
            0..3 => {
                network.links[event].reshape(cut());
                std::thread::sleep(pause);
                network.links[event].reshape([shape([100, 20, 20][event]); 2]);
            }
            3 => network.nodes[1].start(),
            4 => network.links[rng.usize(..2) * 2].renumber(1),
            _ => _ = network.nodes[event - 5].cli("upgrade").success(),
        }
        flows.await_rounds(8);
        transfer.await_rounds(1);
    }
    transfer.assert_no_failures();
    flows.assert_no_failures();

    // With the exit itself killed, the flows under way are reset, and none is short.
    let flows = ClosedLoop::start(4, checked_echo);
    flows.await_rounds(4);
    network.nodes[2].start();
    flows.await_rounds(12);
    assert!(flows.stop().iter().all(|(_, error)| error.kind() != std::io::ErrorKind::WouldBlock));
}

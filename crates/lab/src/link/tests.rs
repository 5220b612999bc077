use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};

use farspan_sys::{egress, udp};

use super::*;
use crate::sandbox::{self, Root};
use crate::{TIMEOUT, wait_until};

fn lossy() -> LinkParams {
    LinkParams { loss: 0.05, ..LinkParams::new(Duration::from_millis(2), 1000.0) }
}

#[test]
fn loss_falls_on_single_datagrams_of_a_segmented_frame() {
    sandbox::test(Root::Own, || {
        let far = Host::create();
        let link = EmulatedLink::new([&Host::current(), &far], LinkParams { loss: 0.3, ..lossy() });
        let receiver = far.within(|| UdpSocket::bind((link.addresses[1], 0)).unwrap());
        let sender = egress::udp(receiver.local_addr().unwrap(), None).unwrap();
        let sent: Vec<_> = (0..40).map(|number| [number; 1000]).collect();
        udp::send(&sender, None, &sent.iter().map(|datagram| &datagram[..]).collect::<Vec<_>>());
        wait_until("the datagrams to cross", || link.counts()[0].offered >= 40 && link.is_idle());

        receiver.set_nonblocking(true).unwrap();
        let mut buffer = [0; 2000];
        let mut numbers = Vec::new();
        while let Ok(length) = receiver.recv(&mut buffer) {
            assert_eq!(buffer[..length], sent[usize::from(buffer[0])]);
            numbers.push(buffer[0]);
        }
        assert!(numbers.is_sorted_by(|a, b| a < b), "{numbers:?}");
        assert!((20..36).contains(&numbers.len()), "{numbers:?}");
    });
}

#[test]
fn tcp_arrives_whole_although_its_frames_are_cut_and_joined() {
    sandbox::test(Root::Own, || {
        let far = Host::create();
        let shape = LinkParams { reorder: 0.02, ..lossy() };
        let link = EmulatedLink::new([&Host::current(), &far], shape);
        let listener = far.within(|| TcpListener::bind((link.addresses[1], 0)).unwrap());
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut sent = vec![0; 1_000_000];
        fastrand::fill(&mut sent);
        let mut arrived = Vec::new();
        thread::scope(|scope| {
            scope.spawn(|| listener.accept().unwrap().0.write_all(&sent).unwrap());
            client.set_read_timeout(Some(TIMEOUT)).unwrap();
            client.read_to_end(&mut arrived).unwrap();
        });
        assert!(arrived == sent);
        assert!(link.counts()[1].lost > 10);
    });
}

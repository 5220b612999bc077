//! This process's identity and attributes, and passing descriptors to other processes.

use std::ffi::CStr;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::{self, DumpableBehavior, Pid, Signal};

/// A path that leads to the running binary, even after an installer has replaced its file.
pub const OWN_EXECUTABLE: &str = "/proc/self/exe";

/// A message from a Unix socket.
pub struct Received {
    /// Zero means that the peer has closed the socket.
    pub length: usize,
    /// The descriptor that was sent with the message, or the reason why it was lost.
    pub descriptor: Option<io::Result<OwnedFd>>,
}

/// Sends one message over a Unix socket, with `descriptor` if there is one.
pub fn send(
    socket: impl AsFd,
    message: &[u8],
    descriptor: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    net::sendmsg(socket, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Receives what [`send`] has sent.
pub fn receive(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<Received> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(buffer)];
    let message = net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let descriptor = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut descriptors)) => descriptors.next().map(Ok),
        _ => None,
    };
    // The kernel truncates the control message when this process has no free descriptor.
    let lost = message.flags.contains(ReturnFlags::CTRUNC).then(|| Err(Errno::MFILE.into()));
    Ok(Received { length: message.bytes, descriptor: descriptor.or(lost) })
}

pub fn real_uid() -> u32 {
    process::getuid().as_raw()
}

pub fn effective_uid() -> u32 {
    process::geteuid().as_raw()
}

pub fn is_root() -> bool {
    process::geteuid().is_root()
}

pub fn is_own_user_or_root(uid: u32) -> bool {
    uid == 0 || uid == effective_uid()
}

/// Names the calling thread. `ps` shows the main thread's name as that of the process.
pub fn set_thread_name(name: &CStr) -> io::Result<()> {
    Ok(rustix::thread::set_name(name)?)
}

/// Keeps other processes of the same user from reading this one's memory, and disables core dumps.
pub fn set_undumpable() -> io::Result<()> {
    Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Has the kernel kill this process when the thread that started it ends.
pub fn die_with_parent() -> io::Result<()> {
    Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Starts a new session, so that the terminal's signals do not reach this process.
pub fn start_session() -> io::Result<()> {
    Ok(process::setsid().map(drop)?)
}

/// Sends SIGINT to the process `pid`.
pub fn interrupt(pid: u32) -> io::Result<()> {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(Errno::SRCH)?;
    Ok(process::kill_process(pid, Signal::INT)?)
}

/// Runs `work` with the file mode creation mask set to `mask`. All threads share the mask.
pub fn with_umask<T>(mask: u32, work: impl FnOnce() -> T) -> T {
    let previous = process::umask(Mode::from_raw_mode(mask));
    let result = work();
    process::umask(previous);
    result
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn a_descriptor_arrives_with_its_message_only() {
        let (sender, receiver) = UnixStream::pair().unwrap();
        let (mut reader, writer) = io::pipe().unwrap();
        send(&sender, b"+", Some(writer.as_fd())).unwrap();
        send(&sender, b"-", None).unwrap();
        drop(writer);
        let copy = receive(&receiver, &mut [0]).unwrap().descriptor.unwrap().unwrap();
        io::PipeWriter::from(copy).write_all(b"hello").unwrap();
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        assert_eq!(text, "hello");
        let plain = receive(&receiver, &mut [0]).unwrap();
        assert!(plain.length == 1 && plain.descriptor.is_none());
    }
}

//! The `bpf` commands that `aya` lacks: an XDP link as a bare descriptor, which can pass between
//! processes, and filling an array in one call. The attributes are those of `linux/bpf.h`.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

const MAP_UPDATE_BATCH: i32 = 26;
const LINK_CREATE: i32 = 28;
const LINK_UPDATE: i32 = 29;
const ATTACH_XDP: u32 = 37;
const XDP_GENERIC: u32 = 1 << 1;

#[repr(C)]
struct BatchAttr {
    cursors: [u64; 2],
    keys: u64,
    values: u64,
    count: u32,
    map: u32,
    flags: [u64; 2],
}

/// Returns a link. If the driver cannot run the program, the kernel runs it in generic mode.
pub fn attach_xdp(program: BorrowedFd<'_>, interface: u32) -> io::Result<OwnedFd> {
    // SAFETY: the attributes hold no pointer.
    let create =
        |flags| unsafe { bpf(LINK_CREATE, &mut [raw(program), interface, ATTACH_XDP, flags]) };
    let link = create(0).or_else(|first| create(XDP_GENERIC).map_err(|_| first))?;
    // SAFETY: the call has returned a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(link) })
}

/// The swap is atomic, and does nothing if the link already has `program`.
pub fn replace_program(link: BorrowedFd<'_>, program: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the attributes hold no pointer.
    unsafe { bpf(LINK_UPDATE, &mut [raw(link), raw(program), 0, 0]) }.map(drop)
}

/// Writes `values` to the array, starting at index 0.
pub fn fill_array<const N: usize>(
    array: &aya::maps::MapData,
    values: &[[u64; N]],
) -> io::Result<()> {
    let info = array.info().map_err(io::Error::other)?;
    let is_array = info.map_type().is_ok_and(|kind| kind == aya::maps::MapType::Array);
    if !is_array || info.value_size() as usize != size_of::<[u64; N]>() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let keys: Vec<u32> = (0..u32::try_from(values.len()).map_err(io::Error::other)?).collect();
    let mut batch = BatchAttr {
        cursors: [0; 2],
        keys: keys.as_ptr() as u64,
        values: values.as_ptr() as u64,
        count: keys.len() as u32,
        map: raw(std::os::fd::AsFd::as_fd(array.fd())),
        flags: [0; 2],
    };
    // SAFETY: the kernel reads `count` keys and values, which have the sizes of this array's.
    unsafe { bpf(MAP_UPDATE_BATCH, &mut batch) }.map(drop)
}

fn raw(descriptor: BorrowedFd<'_>) -> u32 {
    descriptor.as_raw_fd() as u32
}

/// # Safety
///
/// Any pointer in `attributes` must be valid for what `command` does with it.
unsafe fn bpf<T>(command: i32, attributes: &mut T) -> io::Result<i32> {
    // SAFETY: the pointer and the size describe `attributes`, and the caller vouches for the rest.
    match unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attributes), size_of::<T>())
    } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

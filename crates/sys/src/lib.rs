//! The system calls that the standard library lacks, and all of the project's `unsafe`. What is
//! specific to Linux is here or in `farspan-sandbox`.
//!
//! Every socket and pipe that this crate creates is non-blocking and is closed on `exec`.

#![allow(unsafe_code, reason = "this crate exists to contain it")]

pub mod allocator;
mod linux;

pub use linux::*;

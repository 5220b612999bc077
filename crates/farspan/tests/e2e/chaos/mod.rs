//! Random faults. These tests take the longest, and the harness starts them first because their
//! module comes first in the alphabet.

mod routing;
mod soak;

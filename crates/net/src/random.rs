//! Cryptographically secure random bytes.

#[expect(
    clippy::expect_used,
    reason = "the library itself aborts when the kernel has no randomness"
)]
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("random bytes");
    bytes
}

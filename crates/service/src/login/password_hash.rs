//! Parses and verifies bcrypt and Argon2 hashes. A hash that is damaged or too costly is refused.

use std::fmt;
use std::str::FromStr;

use argon2::{Algorithm, Argon2, Params, PasswordVerifier, Version};

/// bcrypt has no lower cost.
const MIN_BCRYPT_COST: u32 = 4;
/// This cost takes about two seconds. Caddy defaults to 14, and other tools to less.
const MAX_BCRYPT_COST: u32 = 15;
/// In KiB. This is four times what RFC 9106 §4 recommends where memory is scarce.
const MAX_ARGON2_MEMORY: u32 = 256 << 10;
/// The limit on memory in KiB times passes, which takes about as long as the highest bcrypt cost.
const MAX_ARGON2_WORK: u64 = 2 << 20;

pub(super) enum PasswordHash {
    Bcrypt(Box<str>),
    Argon2(Box<argon2::PasswordHash>),
}

/// The messages of these errors never quote the hash.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum InvalidHash {
    OtherKind,
    Damaged,
    TooCostly,
}

impl PasswordHash {
    /// Blocks for up to seconds. bcrypt reads only the first 72 bytes, as the tools that make it
    /// do.
    pub fn verify(&self, password: &[u8]) -> bool {
        match self {
            Self::Bcrypt(hash) => bcrypt::verify(password, hash).unwrap_or(false),
            Self::Argon2(hash) => Argon2::default().verify_password(password, &**hash).is_ok(),
        }
    }

    fn bcrypt(text: &str) -> Result<Self, InvalidHash> {
        match text.parse::<bcrypt::HashParts>().map(|parts| parts.get_cost()) {
            Ok(MIN_BCRYPT_COST..=MAX_BCRYPT_COST) => Ok(Self::Bcrypt(text.into())),
            Ok(..MIN_BCRYPT_COST) | Err(_) => Err(InvalidHash::Damaged),
            Ok(_) => Err(InvalidHash::TooCostly),
        }
    }

    fn argon2(text: &str) -> Result<Self, InvalidHash> {
        let mut hash = argon2::PasswordHash::new(text).map_err(|_| InvalidHash::Damaged)?;
        // Only hashes of the first version omit the version, but the library would assume the
        // latest.
        let version = *hash.version.get_or_insert(Version::V0x10.into());
        let is_complete = Algorithm::try_from(hash.algorithm.as_str()).is_ok()
            && Version::try_from(version).is_ok()
            && hash.hash.is_some();
        let params =
            Params::try_from(&hash).ok().filter(|_| is_complete).ok_or(InvalidHash::Damaged)?;
        let work = u64::from(params.m_cost()) * u64::from(params.t_cost());
        match params.m_cost() <= MAX_ARGON2_MEMORY && work <= MAX_ARGON2_WORK {
            true => Ok(Self::Argon2(hash.into())),
            false => Err(InvalidHash::TooCostly),
        }
    }
}

impl FromStr for PasswordHash {
    type Err = InvalidHash;

    fn from_str(text: &str) -> Result<Self, InvalidHash> {
        match text.strip_prefix('$').and_then(|rest| rest.split('$').next()) {
            Some("2a" | "2b" | "2y") => Self::bcrypt(text),
            Some(kind) if kind.starts_with("argon2") => Self::argon2(text),
            _ => Err(InvalidHash::OtherKind),
        }
    }
}

impl fmt::Display for InvalidHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OtherKind => {
                "it has a password hash that does not start like bcrypt ($2y$) or Argon2 \
                 ($argon2id$); make one with `htpasswd -nB NAME`"
            }
            Self::Damaged => "its password hash is damaged or cut short; copy it again, whole",
            Self::TooCostly => {
                "its password hash would take too long to check; bcrypt may have a cost of up to \
                 15, and Argon2 up to 256 MiB, with memory times passes up to 2 GiB"
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These and the hashes below were made by Python's `bcrypt` and `argon2-cffi`.
    const BCRYPT: &str = "$2b$04$2k4D24EcNbP5NatZuxIRw.qgYoykdfO.nh3frP5XUn8rHemhHaObS";
    const ARGON2: &str = "$argon2id$v=19$m=64,t=1,p=1$c2FsdHNhbHQ$WmgVfIAGT5fud2O30mBJLA";

    #[test]
    fn a_hash_by_another_implementation_matches_its_password_alone() {
        for hash in [
            BCRYPT,
            &BCRYPT.replace("2b", "2a"),
            &BCRYPT.replace("2b", "2y"),
            ARGON2,
            "$argon2i$v=19$m=64,t=2,p=2$c2FsdHNhbHRzYWx0$4oHGbIOTgJMfComjnLs1NULMEz9XO/Z7z8AtsxwdevE",
            "$argon2d$v=19$m=64,t=2,p=2$c2FsdHNhbHRzYWx0$hFOkmC6mZ4N/Nf0q4s6Tu0lWAvJOC83MVqJ9CvljZc4",
            "$argon2i$m=64,t=2,p=2$c2FsdHNhbHRzYWx0$zIdyyCUuKvMw3vRLxWP7VaQewYsqHink6uWgUhugAkg",
        ] {
            let parsed: PasswordHash = hash.parse().unwrap();
            let results =
                ["s3cret", "s3cre", "", hash].map(|password| parsed.verify(password.as_bytes()));
            assert_eq!(results, [true, false, false, false], "{hash}");
        }
    }

    #[test]
    fn a_hash_that_cannot_be_checked_is_refused() {
        use InvalidHash::*;
        for (hash, error) in [
            (BCRYPT[..59].into(), Damaged),
            (BCRYPT.replace("04", "03"), Damaged),
            (BCRYPT.replace("04", "16"), TooCostly),
            (BCRYPT.replace("2b", "2x"), OtherKind),
            (BCRYPT.replace('$', "$$"), OtherKind),
            (ARGON2[..39].into(), Damaged),
            (ARGON2.replace("2id", "2x"), Damaged),
            (ARGON2.replace("v=19", "v=20"), Damaged),
            (ARGON2.replace("c2FsdHNhbHQ", "c2FsdA"), Damaged),
            (ARGON2.replace("p=1", "p=4294967295"), Damaged),
            (ARGON2.replace("m=64", "m=262145"), TooCostly),
            (ARGON2.replace("t=1", "t=4294967295"), TooCostly),
        ] {
            assert_eq!(hash.parse::<PasswordHash>().err(), Some(error), "{hash}");
        }
    }
}

//! SCRAM-SHA-256 (RFC 5802 and 7677): its keys, and the server's side of the exchange. The client's
//! side is in `backend/auth.rs`.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::{Arc, LazyLock, Weak};

use aws_lc_rs::{constant_time, digest, hmac, pbkdf2};
use base64::prelude::*;
use farspan_model::Party;
use farspan_model::codec::Malformed;
use farspan_net::random;
use farspan_service::login::SecretTag;
use parking_lot::Mutex;

use crate::connection::PgConnection;
use crate::error::SessionError;
use crate::proto::wire::scram::{ClientFirst, MECHANISM};
use crate::proto::wire::{put, tag};

/// The codes in an Authentication message.
pub const AUTHENTICATION_OK: u32 = 0;
pub const AUTHENTICATION_SASL: u32 = 10;
pub const AUTHENTICATION_SASL_CONTINUE: u32 = 11;
pub const AUTHENTICATION_SASL_FINAL: u32 = 12;
/// PostgreSQL's default for `scram_iterations`.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();
const MAX_MESSAGE: usize = 2 << 10;

/// Every name's salt derives from this key, so a salt does not show whether a user exists.
static SALT_KEY: LazyLock<[u8; 32]> = LazyLock::new(random);

#[derive(Clone, PartialEq, Eq)]
pub struct ScramVerifier {
    stored_key: Vec<u8>,
    server_key: Vec<u8>,
}

/// The keys that a password gives for one salt and number of iterations.
#[derive(Clone)]
pub struct ScramKeys {
    client: Vec<u8>,
    server: Vec<u8>,
}

impl ScramVerifier {
    /// Deriving a verifier takes a millisecond, so a reload reuses those that are in use.
    pub fn cached(user: &[u8], password: &str) -> Arc<Self> {
        static IN_USE: LazyLock<Mutex<HashMap<SecretTag, Weak<ScramVerifier>>>> =
            LazyLock::new(Mutex::default);
        let mut in_use = IN_USE.lock();
        if in_use.len() == in_use.capacity() {
            in_use.retain(|_, verifier| verifier.strong_count() > 0);
        }
        let known = in_use.entry(SecretTag::password(user, password.as_bytes())).or_default();
        known.upgrade().unwrap_or_else(|| {
            let new = Arc::new(Self::derive(user, password));
            *known = Arc::downgrade(&new);
            new
        })
    }

    fn derive(user: &[u8], password: &str) -> Self {
        let keys = ScramKeys::derive(password, &salt(user), ITERATIONS);
        Self { stored_key: hash(&keys.client), server_key: keys.server }
    }
}

impl ScramKeys {
    pub fn derive(password: &str, salt: &[u8], iterations: NonZeroU32) -> Self {
        // As in PostgreSQL, a password that SASLprep refuses is used as it is.
        let password = stringprep::saslprep(password).unwrap_or(password.into());
        let mut salted = [0; 32];
        let algorithm = pbkdf2::PBKDF2_HMAC_SHA256;
        pbkdf2::derive(algorithm, iterations, salt, password.as_bytes(), &mut salted);
        Self { client: sign(&salted, b"Client Key"), server: sign(&salted, b"Server Key") }
    }

    /// The `ClientProof` of RFC 5802 §3.
    pub fn client_proof(&self, auth_message: &str) -> String {
        BASE64_STANDARD
            .encode(xor(&sign(&hash(&self.client), auth_message.as_bytes()), &self.client))
    }

    /// Whether the server's last message proves that it knows the password too.
    pub fn verify_server(&self, last: &[u8], auth_message: &str) -> bool {
        let first = last.split(|&byte| byte == b',').next().unwrap_or_default();
        let signature =
            first.strip_prefix(b"v=").and_then(|signature| BASE64_STANDARD.decode(signature).ok());
        let expected = sign(&self.server, auth_message.as_bytes());
        signature.is_some_and(|signature| {
            constant_time::verify_slices_are_equal(&signature, &expected).is_ok()
        })
    }
}

/// Returns whether the client knows the password. An unknown user gets the same exchange.
pub async fn authenticate(
    client: &mut PgConnection,
    user: &[u8],
    verifier: Option<&ScramVerifier>,
) -> Result<bool, SessionError> {
    let decoy = ScramVerifier { stored_key: random::<32>().into(), server_key: Vec::new() };
    let ScramVerifier { stored_key, server_key } = verifier.unwrap_or(&decoy);
    let malformed = |why| SessionError::malformed(why, Party::Client);
    let first = challenge(client, AUTHENTICATION_SASL, &[MECHANISM, &[0, 0]].concat()).await?;
    let first = ClientFirst::parse(&first).map_err(malformed)?;
    let nonce = format!("{}{}", first.nonce, BASE64_STANDARD.encode(random::<18>()));
    let server_first = format!("r={nonce},s={},i={ITERATIONS}", BASE64_STANDARD.encode(salt(user)));
    let last = challenge(client, AUTHENTICATION_SASL_CONTINUE, server_first.as_bytes()).await?;
    let last = first.parse_final(&last, &nonce).map_err(malformed)?;
    let auth_message = [first.bare, &server_first, last.bare].join(",");
    let client_key = xor(&sign(stored_key, auth_message.as_bytes()), &last.proof);
    let is_valid = constant_time::verify_slices_are_equal(&hash(&client_key), stored_key).is_ok();
    if is_valid {
        let proof = BASE64_STANDARD.encode(sign(server_key, auth_message.as_bytes()));
        put(
            &mut client.output,
            tag::AUTHENTICATION,
            &[&AUTHENTICATION_SASL_FINAL.to_be_bytes(), b"v=", proof.as_bytes()],
        );
    }
    Ok(is_valid)
}

async fn challenge(
    client: &mut PgConnection,
    code: u32,
    data: &[u8],
) -> Result<bytes::Bytes, SessionError> {
    put(&mut client.output, tag::AUTHENTICATION, &[&code.to_be_bytes(), data]);
    match client.read_message(MAX_MESSAGE).await? {
        (tag::PASSWORD, body) => Ok(body),
        _ => Err(SessionError::malformed(
            Malformed("it has not answered the request for a password"),
            Party::Client,
        )),
    }
}

fn salt(user: &[u8]) -> Vec<u8> {
    sign(&*SALT_KEY, user)[..16].into()
}

fn sign(key: &[u8], data: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), data).as_ref().into()
}

fn xor(left: &[u8], right: &[u8]) -> Vec<u8> {
    left.iter().zip(right).map(|(a, b)| a ^ b).collect()
}

fn hash(data: &[u8]) -> Vec<u8> {
    digest::digest(&digest::SHA256, data).as_ref().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proofs_are_those_of_the_example_in_rfc_7677() {
        let nonce = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
        let salt = "W22ZaJ0SNY7soEsUEjb6gQ==";
        let message =
            format!("n=user,r={},r={nonce},s={salt},i=4096,c=biws,r={nonce}", &nonce[..20]);
        let keys = ScramKeys::derive("pencil", &BASE64_STANDARD.decode(salt).unwrap(), ITERATIONS);
        assert_eq!(keys.client_proof(&message), "dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=");
        assert!(keys.verify_server(b"v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=", &message));
        assert!(!keys.verify_server(b"v=", &message));
    }
}

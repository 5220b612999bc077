//! Seals each message of a circuit by itself, so that none waits for another.
//!
//! The construction is that of DTLS 1.3 and WireGuard: AES-GCM with an explicit counter as the
//! nonce, the header as associated data, and a replay window. Each direction has a secret for
//! messages and one for datagrams, from the exporter of the two ends' TLS handshake.

use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, Prk};

use super::ProtocolViolation;
use super::replay_window::{RELIABLE_LEAD, ReplayWindow};

/// The label for the TLS exporter (RFC 8446 §7.5).
pub const EXPORTER_LABEL: &[u8] = b"EXPORTER-farspan circuit";
pub type ExportedSecrets = [u8; 4 * SECRET_SIZE];

/// The first byte of a message that holds one flight of the TLS handshake, and is not sealed.
pub const HANDSHAKE: u8 = 0;

const SECRET_SIZE: usize = 32;
/// A kind, and a counter of eight bytes.
const HEADER_SIZE: usize = 9;
const TAG_SIZE: usize = 16;
/// One key seals this many messages, at most 65 GiB, which is within the limit of RFC 8446 §5.5.
const MESSAGES_PER_KEY: u64 = 1 << 20;
/// A datagram that is overtaken by this many is dropped.
const DATAGRAM_LEAD: u64 = 1 << 14;
const FORGED: ProtocolViolation = ProtocolViolation("a message was changed on the way");

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SealedKind {
    Message = 1,
    /// The total bytes of all messages that have arrived, and whether any had a congestion mark.
    Ack = 2,
    Datagram = 3,
}

pub struct CircuitKeys {
    /// The first of each pair is for messages and acknowledgements, and the second for datagrams.
    sealers: [Sealer; 2],
    openers: [Opener; 2],
}

/// A message that is authentic and new.
#[derive(Debug, PartialEq, Eq)]
pub struct Opened {
    pub kind: SealedKind,
    pub plaintext: Vec<u8>,
}

struct Sealer {
    keys: KeySchedule,
    counter: u64,
}

struct Opener {
    keys: KeySchedule,
    seen: ReplayWindow,
}

/// Derives the key for each run of counters from one secret, and keeps the last that was used.
struct KeySchedule {
    secret: Prk,
    cached: Option<(u64, LessSafeKey)>,
}

impl CircuitKeys {
    pub fn new(secrets: &ExportedSecrets, is_client: bool) -> Self {
        let schedule = |is_from_client: bool, index: usize| {
            let start = (2 * usize::from(!is_from_client) + index) * SECRET_SIZE;
            let secret = Prk::new_less_safe(HKDF_SHA256, &secrets[start..][..SECRET_SIZE]);
            KeySchedule { secret, cached: None }
        };
        let opener = |index, lead| Opener {
            keys: schedule(!is_client, index),
            seen: ReplayWindow::new(lead),
        };
        Self {
            sealers: [0, 1].map(|index| Sealer { keys: schedule(is_client, index), counter: 0 }),
            openers: [opener(0, RELIABLE_LEAD), opener(1, DATAGRAM_LEAD)],
        }
    }

    /// Seals the concatenation of `pieces`.
    pub fn seal(
        &mut self,
        kind: SealedKind,
        pieces: &[&[u8]],
    ) -> Result<Vec<u8>, ProtocolViolation> {
        let sealer = &mut self.sealers[usize::from(kind == SealedKind::Datagram)];
        let counter = sealer.counter;
        sealer.counter += 1;
        let length: usize = pieces.iter().map(|piece| piece.len()).sum();
        let mut sealed = Vec::with_capacity(HEADER_SIZE + length + TAG_SIZE);
        sealed.push(kind as u8);
        sealed.extend(counter.to_be_bytes());
        pieces.iter().for_each(|piece| sealed.extend_from_slice(piece));
        let (header, body) = sealed.split_at_mut(HEADER_SIZE);
        let key = sealer.keys.key(counter)?;
        let tag = key.seal_in_place_separate_tag(nonce(counter), Aad::from(header), body);
        sealed.extend(tag.or(Err(ProtocolViolation("a message cannot be sealed")))?.as_ref());
        Ok(sealed)
    }

    /// Returns `None` for a message that has been opened before.
    pub fn open(&mut self, sealed: &[u8]) -> Result<Option<Opened>, ProtocolViolation> {
        let (header, body) = sealed.split_first_chunk::<HEADER_SIZE>().ok_or(FORGED)?;
        let [kind, counter @ ..] = *header;
        let counter = u64::from_be_bytes(counter);
        let kinds = [SealedKind::Message, SealedKind::Ack, SealedKind::Datagram];
        let kind = kinds.into_iter().find(|&known| known as u8 == kind).ok_or(FORGED)?;
        // A peer has the keys, and a counter this high would overflow the replay window.
        if counter >> 62 != 0 {
            return Err(FORGED);
        }
        let opener = &mut self.openers[usize::from(kind == SealedKind::Datagram)];
        let mut plaintext = body.to_vec();
        let key = opener.keys.key(counter)?;
        let opened = key.open_in_place(nonce(counter), Aad::from(header), &mut plaintext);
        let length = opened.or(Err(FORGED))?.len();
        plaintext.truncate(length);
        Ok(opener.seen.insert(counter).then_some(Opened { kind, plaintext }))
    }

    /// The counter of the oldest message that later ones have overtaken.
    pub fn first_missing(&self) -> Option<u64> {
        self.openers[0].seen.first_gap()
    }

    /// The memory of the replay windows.
    pub fn size(&self) -> usize {
        self.openers.iter().map(|opener| opener.seen.size()).sum()
    }
}

/// Whether `sealed` claims to be the first message in its direction.
pub fn is_first_message(sealed: &[u8]) -> bool {
    sealed.starts_with(&[SealedKind::Message as u8, 0, 0, 0, 0, 0, 0, 0, 0])
}

impl KeySchedule {
    fn key(&mut self, counter: u64) -> Result<&LessSafeKey, ProtocolViolation> {
        let epoch = counter / MESSAGES_PER_KEY;
        let key = match self.cached.take() {
            Some((cached_epoch, key)) if cached_epoch == epoch => key,
            _ => {
                let info = [&epoch.to_be_bytes()[..]];
                let material = self.secret.expand(&info, &AES_128_GCM).or(Err(FORGED))?;
                LessSafeKey::new(UnboundKey::from(material))
            }
        };
        Ok(&self.cached.insert((epoch, key)).1)
    }
}

fn nonce(counter: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[4..].copy_from_slice(&counter.to_be_bytes());
    Nonce::assume_unique_for_key(nonce)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends() -> [CircuitKeys; 2] {
        let secrets = std::array::from_fn(|index| index as u8);
        [true, false].map(|is_client| CircuitKeys::new(&secrets, is_client))
    }

    #[test]
    fn messages_open_once_in_any_order_and_across_a_change_of_key() {
        let [mut client, mut server] = ends();
        client.sealers[0].counter = MESSAGES_PER_KEY - 100;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut sealed = Vec::new();
        for number in 0..=255 {
            let kind = rng.choice([SealedKind::Message, SealedKind::Datagram]).unwrap();
            let message = client.seal(kind, &[b"secret", &[number]]).unwrap();
            assert!(!message.windows(6).any(|window| window == b"secret"));
            sealed.extend(vec![message; rng.usize(1..4)]);
        }
        rng.shuffle(&mut sealed);
        let opened = sealed.iter().filter_map(|message| server.open(message).unwrap());
        let mut numbers: Vec<_> = opened.map(|opened| opened.plaintext[6]).collect();
        numbers.sort();
        assert_eq!(numbers, Vec::from_iter(0..=255));
    }

    #[test]
    fn a_message_that_is_changed_cut_or_reflected_is_refused() {
        let [mut client, mut server] = ends();
        let sealed = client.seal(SealedKind::Message, &[b"hello"]).unwrap();
        assert!(is_first_message(&sealed) && client.open(&sealed).is_err());
        for bit in 0..8 * sealed.len() {
            let mut changed = sealed.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(server.open(&changed).is_err() && server.open(&sealed[..bit / 8]).is_err());
        }
        assert_eq!(server.open(&sealed).unwrap().unwrap().plaintext, b"hello");
    }
}

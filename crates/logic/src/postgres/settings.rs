//! A session's settings: the SQL that puts them on a backend and reads them back, and what a new
//! client is told of them. Names and values travel as hex, so no quoting and no encoding can change them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use farspan_wire::postgres::startup::Parameter;
use farspan_wire::postgres::{Digest, Message, put_parameter};

use super::digest;

/// It affects no result, so it does not tell settings apart.
const APPLICATION: &[u8] = b"application_name";
const ENCODING: &[u8] = b"client_encoding";
/// In this order and after all others, some of which only the login's own role may set.
const IDENTITIES: [&[u8]; 2] = [b"session_authorization", b"role"];
/// More is not moved between backends.
const MAX_SETTINGS: usize = 64 << 10;
const MAX_GREETINGS: usize = 256;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    pub digest: Digest,
    /// By their names in lower case.
    values: BTreeMap<Vec<u8>, Vec<u8>>,
}

/// What a backend has answered to [`Settings::probe`].
pub struct Probed {
    /// It has something that cannot be moved to another.
    pub is_pinned: bool,
    pub settings: Settings,
    /// Those of the startup packet that RESET has taken back too far.
    pub missing: Option<Settings>,
}

/// The ParameterStatus messages that start a session, for each of the settings that were seen.
#[derive(Default)]
pub struct Greetings(HashMap<Digest, Arc<[u8]>>);

impl Settings {
    /// It takes a backend back to what it started with, but for its statements.
    pub const RESET: &str = "SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; CLOSE ALL; UNLISTEN *; DISCARD TEMP; SELECT pg_catalog.pg_advisory_unlock_all();";

    /// Of two with one name, the later counts.
    pub fn new(all: impl IntoIterator<Item = Parameter>) -> Self {
        let mut values: BTreeMap<_, _> =
            all.into_iter().map(|(name, value)| (name.to_ascii_lowercase(), value)).collect();
        // The server too ignores all but letters and digits here, and drivers differ in just that.
        let is_utf8 = |value: &&mut Vec<u8>| {
            value
                .to_ascii_lowercase()
                .iter()
                .filter(|byte| byte.is_ascii_alphanumeric())
                .eq(b"utf8")
        };
        values
            .get_mut(ENCODING)
            .filter(is_utf8)
            .into_iter()
            .for_each(|value| *value = b"UTF8".into());
        let pieces = values
            .iter()
            .filter(|(name, _)| *name != APPLICATION)
            .flat_map(|(name, value)| [&name[..], value]);
        Self { digest: digest(&pieces.collect::<Vec<_>>()), values }
    }

    /// Those under which the catalog is read.
    pub fn for_catalog() -> Self {
        let all = [
            ("client_encoding", "UTF8"),
            ("search_path", "pg_catalog"),
            ("jit", "off"),
            ("statement_timeout", "20s"),
        ];
        Self::new(all.map(|(name, value)| (name.into(), value.into())))
    }

    pub fn parameters(&self) -> Vec<Parameter> {
        self.values.clone().into_iter().collect()
    }

    /// Puts them in force.
    pub fn sql(&self) -> String {
        let ordinary = self.values.iter().filter(|(name, _)| !IDENTITIES.contains(&&name[..]));
        let all =
            ordinary.chain(IDENTITIES.iter().filter_map(|&name| self.values.get_key_value(name)));
        let rows: Vec<_> =
            all.map(|(name, value)| format!("({}, {})", literal(name), literal(value))).collect();
        match rows.is_empty() {
            true => String::new(),
            false => format!(
                "SELECT pg_catalog.set_config(n, v, false) IS NULL FROM (VALUES {}) s(n, v)",
                rows.join(", ")
            ),
        }
    }

    /// Asks a backend for its session's settings, and whether it has anything else. `custom` are
    /// names that it may have beside these.
    pub fn probe(&self, custom: &[Vec<u8>]) -> String {
        let names = self.values.keys().filter(|name| name.contains(&b'.')).chain(custom);
        let names: String = names.map(|name| format!(", ({})", literal(name))).collect();
        format!(
            "SELECT pg_catalog.encode(pg_catalog.convert_to(n, 'UTF8'), 'hex'), pg_catalog.encode(pg_catalog.convert_to(pg_catalog.current_setting(n, true), 'UTF8'), 'hex') \
             FROM (SELECT name FROM pg_catalog.pg_settings WHERE source = 'session' AND name NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable') \
             UNION ALL VALUES ('role'), ('session_authorization'){names}) s(n) \
             UNION ALL SELECT '', '' WHERE EXISTS (SELECT FROM pg_catalog.pg_listening_channels()) \
             OR EXISTS (SELECT FROM pg_catalog.pg_cursors WHERE is_holdable) \
             OR EXISTS (SELECT FROM pg_catalog.pg_prepared_statements WHERE from_sql) \
             OR EXISTS (SELECT FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()) \
             OR EXISTS (SELECT FROM pg_catalog.pg_depend WHERE refclassid = 'pg_catalog.pg_namespace'::pg_catalog.regclass AND refobjid = pg_catalog.pg_my_temp_schema())"
        )
    }

    /// These are the startup packet's, and `user` the login's. Unless the turn `resets`, what
    /// looks like a default has been set to that.
    pub fn read_probe<'a>(
        &self,
        user: &str,
        resets: bool,
        rows: impl Iterator<Item = [Option<&'a [u8]>; 2]>,
    ) -> Probed {
        let (mut found, mut is_pinned) = (BTreeMap::new(), false);
        for (name, value) in rows.filter_map(|[name, value]| Some((unhex(name?)?, unhex(value?)?)))
        {
            let is_reset = match &name[..] {
                b"role" => value == b"none",
                b"session_authorization" => value == user.as_bytes(),
                // A custom setting that has been reset is empty.
                _ => name.contains(&b'.') && value.is_empty() && self.values.contains_key(&name),
            };
            let is_reset = is_reset && (resets || !self.values.contains_key(&name));
            is_pinned |= name.is_empty();
            found.extend(
                (!name.is_empty() && !is_reset).then(|| (name.to_ascii_lowercase(), value)),
            );
        }
        let missing: Vec<_> =
            self.parameters().into_iter().filter(|(name, _)| !found.contains_key(name)).collect();
        Probed {
            is_pinned: is_pinned
                || found.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>()
                    > MAX_SETTINGS,
            settings: Self::new(found.into_iter().chain(missing.clone())),
            missing: (!missing.is_empty()).then(|| Self::new(missing)),
        }
    }

    /// Completes one of the [`Greetings`].
    pub fn put_application(&self, out: &mut Vec<u8>) {
        put_parameter(out, APPLICATION, self.values.get(APPLICATION).map_or(&[], Vec::as_slice));
    }
}

impl Greetings {
    /// From what a backend has reported.
    pub fn compose(reported: &BTreeMap<Vec<u8>, Vec<u8>>) -> Arc<[u8]> {
        let mut out = Vec::new();
        reported
            .iter()
            .filter(|(name, _)| *name != APPLICATION)
            .for_each(|(name, value)| put_parameter(&mut out, name, value));
        out.into()
    }

    pub fn get(&self, settings: &Settings) -> Option<Arc<[u8]>> {
        self.0.get(&settings.digest).cloned()
    }

    pub fn insert(&mut self, settings: &Settings, greeting: &Arc<[u8]>) {
        if self.0.len() >= MAX_GREETINGS {
            self.0.clear();
        }
        self.0.insert(settings.digest, greeting.clone());
        // Most drivers ask for the encoding that they would get anyway.
        if settings.values.is_empty()
            && Message::each(greeting).any(|message| message.body == b"client_encoding\0UTF8\0")
        {
            self.0.insert(
                Settings::new([(ENCODING.into(), b"UTF8".into())]).digest,
                greeting.clone(),
            );
        }
    }
}

fn literal(text: &[u8]) -> String {
    let hex: String = text.iter().map(|byte| format!("{byte:02x}")).collect();
    format!("pg_catalog.convert_from(pg_catalog.decode('{hex}', 'hex'), 'UTF8')")
}

fn unhex(hex: &[u8]) -> Option<Vec<u8>> {
    hex.chunks(2).map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok()).collect()
}

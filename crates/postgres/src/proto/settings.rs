//! A session's settings: the SQL that applies them to a backend and reads them back, and the server
//! parameters that a new client is sent. Names and values travel as hex, so no quoting and no
//! encoding can change them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::digest;
use crate::proto::wire::startup::Parameter;
use crate::proto::wire::{Digest, Message, put_parameter};

/// This setting affects no result, so the digest leaves it out.
const APPLICATION_NAME: &[u8] = b"application_name";
const ENCODING: &[u8] = b"client_encoding";
/// These are applied last and in this order, since only the login's role may set some others.
const IDENTITIES: [&[u8]; 2] = [AUTHORIZATION, ROLE];
const AUTHORIZATION: &[u8] = b"session_authorization";
const ROLE: &[u8] = b"role";
/// A client with more bytes of settings is pinned.
const MAX_SETTINGS: usize = 64 << 10;
const MAX_CACHED_PARAMS: usize = 256;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SessionSettings {
    pub digest: Digest,
    /// The values, by their names in lower case.
    values: BTreeMap<Vec<u8>, Vec<u8>>,
}

/// What a backend has answered to [`SessionSettings::probe`].
pub struct ProbeResult {
    /// The backend has state that cannot be moved to another.
    pub needs_pin: bool,
    pub settings: SessionSettings,
    /// The `application_name` of the startup packet, if RESET has emptied it.
    pub lost_application_name: Option<SessionSettings>,
    /// The names with a dot that belong to an extension, and so are no custom settings.
    pub extension_settings: Vec<Vec<u8>>,
}

/// The ParameterStatus messages that start a session, for each of the settings that were seen.
#[derive(Default)]
pub struct ServerParamsCache(HashMap<Digest, Arc<[u8]>>);

impl SessionSettings {
    /// Returns a backend to its state at login, except for its statements and sequence values.
    pub const RESET: &str = "SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; CLOSE ALL; UNLISTEN *; DISCARD TEMP; SELECT pg_catalog.pg_advisory_unlock_all();";

    /// If a name is repeated, its last value counts.
    pub fn new(settings: impl IntoIterator<Item = Parameter>) -> Self {
        let mut values: BTreeMap<_, _> =
            settings.into_iter().map(|(name, value)| (name.to_ascii_lowercase(), value)).collect();
        // The server too ignores all but letters and digits here, and drivers differ in just that.
        let is_utf8 = |value: &[u8]| {
            let value = value.to_ascii_lowercase();
            value.iter().filter(|byte| byte.is_ascii_alphanumeric()).eq(b"utf8")
        };
        if let Some(encoding) = values.get_mut(ENCODING)
            && is_utf8(encoding)
        {
            *encoding = b"UTF8".into();
        }
        let pieces = values
            .iter()
            .filter(|(name, _)| *name != APPLICATION_NAME)
            .flat_map(|(name, value)| [&name[..], value]);
        Self { digest: digest(&pieces.collect::<Vec<_>>()), values }
    }

    /// The settings under which the catalog is read.
    pub fn for_catalog() -> Self {
        let settings = [
            ("client_encoding", "UTF8"),
            ("search_path", "pg_catalog"),
            ("jit", "off"),
            ("standard_conforming_strings", "on"),
            ("quote_all_identifiers", "off"),
            ("role", "none"),
            ("statement_timeout", "20s"),
        ];
        Self::new(settings.map(|(name, value)| (name.into(), value.into())))
    }

    pub fn parameters(&self) -> Vec<Parameter> {
        self.values.clone().into_iter().collect()
    }

    /// The settings that a backend logs in with for a client that starts with these, so that RESET
    /// returns to them. The digest is the same.
    pub fn for_login(&self) -> Self {
        let mut login = self.clone();
        login.values.remove(APPLICATION_NAME);
        login
    }

    pub fn contains(&self, name: &[u8]) -> bool {
        self.values.contains_key(name)
    }

    /// The names with a dot, which the server accepts without knowing them.
    pub fn custom_names(&self) -> impl Iterator<Item = &Vec<u8>> {
        self.values.keys().filter(|name| name.contains(&b'.'))
    }

    /// The SQL that applies the settings to a backend that has only those of its `login`.
    pub fn sql(&self, login: &Self) -> String {
        let ordinary = self.values.iter().filter(|&(name, value)| {
            !IDENTITIES.contains(&&name[..]) && login.values.get(name) != Some(value)
        });
        let settings =
            ordinary.chain(IDENTITIES.iter().filter_map(|&name| self.values.get_key_value(name)));
        let rows: Vec<_> = settings
            .map(|(name, value)| format!("({}, {})", literal(name), literal(value)))
            .collect();
        let reset_role = if self.contains(ROLE) { "SET ROLE NONE; " } else { "" };
        match rows.is_empty() {
            true => String::new(),
            false => format!(
                "{reset_role}SELECT pg_catalog.set_config(n, v, false) IS NULL FROM (VALUES {}) s(n, v)",
                rows.join(", ")
            ),
        }
    }

    /// The query that reads a backend's session settings, and whether it has state that pins the
    /// client. `custom` are further names that it may have. Each row is a kind, a name and a value.
    pub fn probe(&self, custom: &[Vec<u8>]) -> String {
        let names = self.custom_names().chain(custom);
        let names: String = names.map(|name| format!(", ({})", literal(name))).collect();
        format!(
            "WITH listed AS (SELECT pg_catalog.lower(name) AS n, source FROM pg_catalog.pg_settings) \
             SELECT kind, pg_catalog.encode(pg_catalog.convert_to(n, 'UTF8'), 'hex'), \
             CASE kind WHEN 'set' THEN pg_catalog.encode(pg_catalog.convert_to(pg_catalog.current_setting(n, true), 'UTF8'), 'hex') END \
             FROM (SELECT 'set', n FROM listed WHERE source = 'session' AND n NOT IN ('transaction_isolation', 'transaction_read_only', 'transaction_deferrable') \
             UNION ALL SELECT CASE WHEN n IN (SELECT n FROM listed) THEN 'listed' ELSE 'set' END, n FROM (VALUES ('role'), ('session_authorization'){names}) v(n)) s(kind, n) \
             UNION ALL SELECT 'pin', '', '' WHERE EXISTS (SELECT FROM pg_catalog.pg_listening_channels()) \
             OR EXISTS (SELECT FROM pg_catalog.pg_cursors WHERE is_holdable) \
             OR EXISTS (SELECT FROM pg_catalog.pg_prepared_statements WHERE from_sql) \
             OR EXISTS (SELECT FROM pg_catalog.pg_locks WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()) \
             OR EXISTS (SELECT FROM pg_catalog.pg_depend WHERE refclassid = 'pg_catalog.pg_namespace'::pg_catalog.regclass AND refobjid = pg_catalog.pg_my_temp_schema())"
        )
    }

    /// Reads the rows of [`Self::probe`], for these startup parameters and the role `user`.
    pub fn read_probe<'a>(
        &self,
        user: &str,
        rows: impl Iterator<Item = [Option<&'a [u8]>; 3]>,
    ) -> ProbeResult {
        let mut found = BTreeMap::new();
        let mut extension_settings = Vec::new();
        let mut needs_pin = false;
        for [kind, name, value] in rows {
            match (kind, name.and_then(unhex), value.and_then(unhex)) {
                (Some(b"pin"), ..) => needs_pin = true,
                (Some(b"listed"), Some(name), _) => extension_settings.push(name),
                (_, Some(name), Some(value)) => {
                    let is_default = match &name[..] {
                        ROLE => value == b"none",
                        AUTHORIZATION => value == user.as_bytes(),
                        _ => false,
                    };
                    if !is_default || self.contains(&name) {
                        found.insert(name, value);
                    }
                }
                _ => {}
            }
        }
        let size: usize = found.iter().map(|(name, value)| name.len() + value.len()).sum();
        let lost_application_name = self
            .values
            .get_key_value(APPLICATION_NAME)
            .filter(|_| !found.contains_key(APPLICATION_NAME));
        ProbeResult {
            needs_pin: needs_pin || size > MAX_SETTINGS,
            lost_application_name: lost_application_name
                .map(|(name, value)| Self::new([(name.clone(), value.clone())])),
            settings: Self::new(self.parameters().into_iter().chain(found)),
            extension_settings,
        }
    }

    /// Appends the one parameter that the [`ServerParamsCache`] leaves out.
    pub fn put_application_name(&self, out: &mut Vec<u8>) {
        put_parameter(
            out,
            APPLICATION_NAME,
            self.values.get(APPLICATION_NAME).map_or(&[], Vec::as_slice),
        );
    }
}

impl ServerParamsCache {
    /// Encodes the parameters that a backend has reported.
    pub fn encode(reported: &BTreeMap<Vec<u8>, Vec<u8>>) -> Arc<[u8]> {
        let mut out = Vec::new();
        reported
            .iter()
            .filter(|(name, _)| *name != APPLICATION_NAME)
            .for_each(|(name, value)| put_parameter(&mut out, name, value));
        out.into()
    }

    pub fn get(&self, settings: &SessionSettings) -> Option<Arc<[u8]>> {
        self.0.get(&settings.digest).cloned()
    }

    /// Returns whether the server has reported other parameters for these settings before. All
    /// other entries are then out of date too, and are dropped.
    pub fn insert(&mut self, settings: &SessionSettings, params: &Arc<[u8]>) -> bool {
        let has_changed = self.0.get(&settings.digest).is_some_and(|known| known != params);
        if has_changed || self.0.len() >= MAX_CACHED_PARAMS {
            self.clear();
        }
        self.0.insert(settings.digest, params.clone());
        // Most drivers ask for the encoding that they would get anyway.
        if settings.values.is_empty()
            && Message::iter(params).any(|message| message.body == b"client_encoding\0UTF8\0")
        {
            let utf8 = SessionSettings::new([(ENCODING.into(), b"UTF8".into())]);
            self.0.insert(utf8.digest, params.clone());
        }
        has_changed
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

pub(super) fn literal(text: &[u8]) -> String {
    let hex: String = text.iter().map(|byte| format!("{byte:02x}")).collect();
    format!("pg_catalog.convert_from(pg_catalog.decode('{hex}', 'hex'), 'UTF8')")
}

fn unhex(hex: &[u8]) -> Option<Vec<u8>> {
    hex.chunks(2).map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn probe(rows: &[[&str; 3]]) -> ProbeResult {
        let hex = |text: &str| text.bytes().map(|byte| format!("{byte:02x}")).collect::<String>();
        let rows: Vec<_> =
            rows.iter().map(|&[kind, name, value]| [kind.into(), hex(name), hex(value)]).collect();
        let rows = rows.iter().map(|row| row.each_ref().map(|value| Some(value.as_bytes())));
        SessionSettings::new([]).read_probe("app", rows)
    }

    #[test]
    fn settings_follow_a_client_unless_they_are_too_large_and_other_state_pins_it() {
        let large = "x".repeat(MAX_SETTINGS);
        for (row, is_saved, needs_pin) in [
            (["set", "timezone", "CET"], true, false),
            (["set", "role", "none"], false, false),
            (["set", "session_authorization", "app"], false, false),
            (["listed", "auto_explain.log_timing", ""], false, false),
            (["set", "app.blob", &large], true, true),
            (["pin", "", ""], false, true),
        ] {
            let result = probe(&[row]);
            assert_eq!(result.settings.contains(row[1].as_bytes()), is_saved, "{}", row[1]);
            assert_eq!(result.needs_pin, needs_pin, "{}", row[1]);
        }
    }
}

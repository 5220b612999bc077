//! What statements may do beyond their results.

use super::SequenceSet;
use crate::proto::wire::{MAX_NAME, TableSet};

/// Of one client. Past it, the client is pinned.
const MAX_CUSTOM_SETTINGS: usize = 256;
const MAX_SETTING_NAME: usize = 4 * MAX_NAME;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Effects {
    pub session: SessionEffect,
    /// Settings with a dot in their name, which the server lists nowhere. A backend never forgets
    /// such a name, even if the value ends with the transaction.
    pub custom_settings: Vec<Vec<u8>>,
    /// It may name custom settings other than those.
    pub has_unknown_settings: bool,
    pub writes: TableSet,
    pub changes_catalog: bool,
    /// It runs code that was not seen to leave anything, and yet might.
    pub is_uncertain: bool,
    /// The sequences that it may call `nextval` or `setval` on.
    pub nextvals: SequenceSet,
    /// The sequences that it may call `currval` on. `lastval` counts as any.
    pub currvals: SequenceSet,
    /// Those among them that stored code may ask about before it has drawn from them itself.
    pub stored_currvals: SequenceSet,
    pub dynamic_sql: DynamicSql,
    /// It reads `pg_prepared_statements`.
    pub lists_statements: bool,
    /// It uses a name that the catalog lacks, so that may be out of date.
    pub has_unknown_name: bool,
}

/// What a transaction may leave on its backend.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum SessionEffect {
    #[default]
    None,
    /// Settings that end with it.
    Local,
    /// Whatever it is, the backend can be asked.
    Possible,
    /// The backend cannot be asked, nor cleaned.
    Hidden,
}

/// Whether it runs strings as SQL.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum DynamicSql {
    #[default]
    None,
    /// It completes statements of its own.
    Partial,
    /// It may run any statement.
    Arbitrary,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Analysis {
    pub effects: Effects,
    /// The tables that its result depends on, if it is proven to depend on nothing else.
    pub reads: Option<TableSet>,
    /// How the messages after it are to be treated depends on its outcome.
    pub is_serial: bool,
    /// It asks for its process ID, or signals a process.
    pub uses_process_id: bool,
    /// The statements that it names in DEALLOCATE.
    pub deallocates: Vec<Vec<u8>>,
    pub executes: Vec<ExecuteCall>,
    pub setting_params: Vec<SettingParam>,
}

/// SQL's EXECUTE of a prepared statement.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ExecuteCall {
    pub name: Vec<u8>,
    /// Each is absent unless it is a plain string.
    pub arguments: Vec<Option<Vec<u8>>>,
}

/// A parameter whose value is the name of a setting to change.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SettingParam {
    pub parameter: usize,
    pub scope: SettingScope,
}

/// How long a change to a setting lasts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SettingScope {
    Transaction,
    Session,
}

impl Analysis {
    /// Whether it could read the statements that are prepared on its backend.
    pub(super) fn may_see_statements(&self) -> bool {
        self.effects.lists_statements || self.effects.dynamic_sql == DynamicSql::Arbitrary
    }
}

impl Effects {
    /// Those of something that cannot be read.
    pub fn unknown() -> Self {
        Self {
            session: SessionEffect::Possible,
            writes: TableSet::ALL,
            is_uncertain: true,
            nextvals: SequenceSet::ANY,
            ..Self::default()
        }
    }

    /// Any write counts, since the catalog may lack a default or a trigger that is new.
    pub fn may_nextval(&self) -> bool {
        !self.nextvals.is_empty() || self.writes != TableSet::NONE
    }

    pub fn merge(&mut self, other: &Self) {
        self.mark_session(other.session);
        other.custom_settings.iter().for_each(|name| self.add_setting(name));
        self.has_unknown_settings |= other.has_unknown_settings;
        self.writes |= other.writes;
        self.changes_catalog |= other.changes_catalog;
        self.is_uncertain |= other.is_uncertain;
        self.nextvals.add(&other.nextvals);
        self.currvals.add(&other.currvals);
        self.stored_currvals.add(&other.stored_currvals);
        self.dynamic_sql = self.dynamic_sql.max(other.dynamic_sql);
        self.lists_statements |= other.lists_statements;
        self.has_unknown_name |= other.has_unknown_name;
    }

    pub(super) fn mark_session(&mut self, residue: SessionEffect) {
        self.session = self.session.max(residue);
    }

    /// Notes a change to a setting. Its `name` is in lower case, or absent if it cannot be known.
    pub(super) fn set(&mut self, name: Option<&[u8]>, scope: SettingScope) {
        self.mark_session(match (name, scope) {
            (Some(b"seed"), _) | (None, SettingScope::Session) => SessionEffect::Hidden,
            (_, SettingScope::Session) => SessionEffect::Possible,
            (_, SettingScope::Transaction) => SessionEffect::Local,
        });
        match name {
            Some(name) => self.add_setting(name),
            None => self.has_unknown_settings = true,
        }
    }

    /// Notes a change to the setting that a parameter names, if its `value` is known.
    pub(super) fn set_by_parameter(&mut self, value: Option<&[u8]>, scope: SettingScope) {
        let name = value.filter(|name| name.is_ascii() && name.len() <= MAX_SETTING_NAME);
        self.set(name.map(<[u8]>::to_ascii_lowercase).as_deref(), scope);
    }

    /// Notes a string that dynamic SQL may use as the name of a custom setting.
    pub(super) fn may_set(&mut self, text: &[u8]) {
        let is_word = |part: &[u8]| {
            part.first().is_some_and(|first| !first.is_ascii_digit())
                && part.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_$".contains(byte))
        };
        if text.len() <= MAX_SETTING_NAME
            && text.contains(&b'.')
            && text.split(|&byte| byte == b'.').all(is_word)
        {
            self.set_by_parameter(Some(text), SettingScope::Session);
        }
    }

    fn add_setting(&mut self, name: &[u8]) {
        if !name.contains(&b'.') || self.custom_settings.iter().any(|own| own == name) {
            return;
        }
        if self.custom_settings.len() < MAX_CUSTOM_SETTINGS {
            self.custom_settings.push(name.into());
        } else {
            self.mark_session(SessionEffect::Hidden);
        }
    }
}

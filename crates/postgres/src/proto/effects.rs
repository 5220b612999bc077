//! What statements may do besides returning their results.

use super::SequenceSet;
use crate::proto::wire::{MAX_NAME, TableSet};

/// A client with more custom settings is pinned.
const MAX_CUSTOM_SETTINGS: usize = 256;
const MAX_SETTING_NAME: usize = 4 * MAX_NAME;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Effects {
    pub session: SessionEffect,
    /// The settings with a dot in their names, which the server lists nowhere. A backend never
    /// forgets such a name, even if its value ends with the transaction.
    pub custom_settings: Vec<Vec<u8>>,
    /// The statement may name other custom settings too.
    pub has_unknown_settings: bool,
    pub writes: TableSet,
    pub changes_catalog: bool,
    /// The statement runs code that may leave session state which the analysis cannot see.
    pub is_uncertain: bool,
    /// The sequences that the statement may call `nextval` or `setval` on.
    pub nextvals: SequenceSet,
    /// The sequences that the statement may call `currval` on. `lastval` counts as any.
    pub currvals: SequenceSet,
    /// Those of `currvals` that stored code may read without having advanced them itself.
    pub stored_currvals: SequenceSet,
    pub dynamic_sql: DynamicSql,
    /// The statement reads `pg_prepared_statements`.
    pub lists_statements: bool,
    /// The statement uses a name that the catalog lacks, so the catalog may be out of date.
    pub has_unknown_name: bool,
}

/// What a transaction may leave on its backend.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum SessionEffect {
    #[default]
    None,
    /// Only settings that end with the transaction.
    Local,
    /// State that a probe can find afterwards.
    Possible,
    /// State that can neither be probed nor reset, which pins the client for good.
    Hidden,
}

/// Whether a statement runs strings as SQL.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum DynamicSql {
    #[default]
    None,
    /// The code completes statements of its own.
    Partial,
    /// The code may run any statement.
    Arbitrary,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Analysis {
    /// The version of the catalog that the analysis is valid for.
    pub catalog_version: u64,
    pub effects: Effects,
    /// The tables that the result depends on, if it is proven to depend on nothing else.
    pub reads: Option<TableSet>,
    /// The messages after the statement must wait for its outcome, as after COPY or DEALLOCATE.
    pub is_serial: bool,
    /// The statement asks for its process ID, or signals a process.
    pub uses_process_id: bool,
    /// The names in its DEALLOCATEs.
    pub deallocates: Vec<Vec<u8>>,
    pub executes: Vec<ExecuteCall>,
    pub setting_params: Vec<SettingParam>,
}

/// SQL's EXECUTE of a prepared statement.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ExecuteCall {
    pub name: Vec<u8>,
    /// An argument is `None` unless it is a plain string.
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

impl SettingParam {
    /// The parameter's value among the `values` of a Bind.
    pub(super) fn value<'a>(&self, values: &[Option<&'a [u8]>]) -> Option<&'a [u8]> {
        *values.get(self.parameter.wrapping_sub(1))?
    }
}

impl Analysis {
    /// Whether the statement could read the statements that are prepared on its backend.
    pub(super) fn may_see_statements(&self) -> bool {
        self.effects.lists_statements || self.effects.dynamic_sql == DynamicSql::Arbitrary
    }
}

impl Effects {
    /// The effects that are assumed of code that cannot be analyzed.
    pub fn unknown() -> Self {
        Self {
            session: SessionEffect::Possible,
            writes: TableSet::ALL,
            is_uncertain: true,
            nextvals: SequenceSet::ANY,
            ..Self::default()
        }
    }

    /// Whether a sequence may advance. Any write counts, since the catalog may be out of date.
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

    pub(super) fn mark_session(&mut self, effect: SessionEffect) {
        self.session = self.session.max(effect);
    }

    /// Records a change to a setting. `name` is in lower case, or `None` if it cannot be known.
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

    /// Records a change to the setting that a parameter's `value` names.
    pub(super) fn set_by_parameter(&mut self, value: Option<&[u8]>, scope: SettingScope) {
        let name = value.filter(|name| name.is_ascii() && name.len() <= MAX_SETTING_NAME);
        self.set(name.map(<[u8]>::to_ascii_lowercase).as_deref(), scope);
    }

    /// Records a string that dynamic SQL may use as the name of a custom setting.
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
        if !name.contains(&b'.') || self.custom_settings.iter().any(|known| known == name) {
            return;
        }
        if self.custom_settings.len() < MAX_CUSTOM_SETTINGS {
            self.custom_settings.push(name.into());
        } else {
            self.mark_session(SessionEffect::Hidden);
        }
    }
}

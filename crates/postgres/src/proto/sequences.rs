//! One client's sequence values, which `currval` and `lastval` report. PostgreSQL keeps them in the
//! backend and has no way to set them. So the pool reads them after each transaction that may have
//! advanced a sequence, and discards them before the backend serves another client.

use std::collections::BTreeMap;

use super::Effects;
use super::settings::literal;
use crate::proto::wire::ErrorResponse;

/// A set with more names stands for any sequence.
const MAX_NAMES: usize = 64;
/// A client that has the values of more sequences is pinned.
const MAX_VALUES: usize = 1024;
/// In a database with more sequences, a probe stops at the one that has given `lastval`.
const MAX_SCANNED: usize = 128;
/// The SQLSTATE of the notices that answer [`SequenceState::probe`].
const REPORT: &str = "FS001";
/// A report has this in place of an OID when it is about `lastval`.
const LAST: u32 = 0;

/// Sequences by their names, in whichever schema.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SequenceSet {
    names: Vec<Box<[u8]>>,
    /// The set may hold any other sequence too.
    is_wildcard: bool,
}

#[derive(Default)]
pub struct SequenceState {
    /// The sequences that finished transactions may have advanced since the last probe.
    pub(super) unread: SequenceSet,
    /// Such a transaction may have advanced others too, so no saved value is certain.
    pub(super) is_stale: bool,
    /// The tag of the backend that has the values which are not [moved](SequenceValue::is_moved).
    pub(super) backend_tag: Option<u64>,
    /// The value of each sequence, by its OID.
    pub(super) current: BTreeMap<u32, Sequence>,
    pub(super) last: Option<SequenceValue>,
    /// The client has called `currval` or `lastval` before, and so may again.
    pub(super) uses_currval: bool,
}

pub(super) struct Sequence {
    pub name: Box<[u8]>,
    pub value: SequenceValue,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct SequenceValue {
    /// The number is `None` if the client's role may not read it, or the sequence was locked.
    pub number: Option<i64>,
    /// The client's backend does not have the value.
    pub is_moved: bool,
}

impl SequenceSet {
    pub const ANY: Self = Self { names: Vec::new(), is_wildcard: true };

    pub fn of(name: &[u8]) -> Self {
        Self { names: vec![name.into()], is_wildcard: false }
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty() && !self.is_wildcard
    }

    pub fn may_contain(&self, name: &[u8]) -> bool {
        self.is_wildcard || self.contains(name)
    }

    pub fn add(&mut self, other: &Self) {
        self.is_wildcard |= other.is_wildcard;
        for name in &other.names {
            if self.contains(name) {
                continue;
            } else if self.names.len() < MAX_NAMES {
                self.names.push(name.clone());
            } else {
                self.is_wildcard = true;
            }
        }
    }

    /// Removes what `other` cannot contain.
    pub fn intersect(&mut self, other: &Self) {
        self.is_wildcard &= other.is_wildcard;
        self.names.retain(|name| other.may_contain(name));
    }

    pub(super) fn has_names(&self) -> bool {
        !self.names.is_empty()
    }

    pub(super) fn contains_all(&self, other: &Self) -> bool {
        !other.is_wildcard && other.names.iter().all(|name| self.contains(name))
    }

    fn contains(&self, name: &[u8]) -> bool {
        self.names.iter().any(|known| **known == *name)
    }
}

impl SequenceState {
    /// Whether the client may have values that have not been read.
    pub fn needs_probe(&self) -> bool {
        self.is_stale || !self.unread.is_empty()
    }

    /// The statement that reads the values which may be new. It is a block of PL/pgSQL because
    /// `currval` fails for a sequence that the session has not used, and a failed statement would
    /// go to the server's log. It commits as it goes, since it locks each sequence.
    ///
    /// The first pass reads the sequences that are named or have a saved value. If any other may
    /// have advanced, it includes `stored_currvals`, and a second pass reads the rest, the busiest
    /// first.
    pub fn probe(&self, stored_currvals: &SequenceSet) -> String {
        let stored_currvals = stored_currvals.names.iter().filter(|_| self.unread.is_wildcard);
        let names: Vec<_> =
            self.unread.names.iter().chain(stored_currvals).map(|name| literal(name)).collect();
        let saved: Vec<_> = self.current.keys().map(u32::to_string).collect();
        let is_named = format!(
            "(relname = ANY (ARRAY[{}]::pg_catalog.name[]) OR oid = ANY ('{{{}}}'::pg_catalog.oid[]))",
            names.join(", "),
            saved.join(",")
        );
        let passes = if self.unread.is_wildcard { 2 } else { 1 };
        format!(
            "DO $$DECLARE s record; n int := 0; latest int8; drawn int8; has_drawn bool := true; is_large bool := false; BEGIN \
             PERFORM pg_catalog.set_config('lock_timeout', '100ms', true); \
             BEGIN latest := pg_catalog.lastval(); RAISE INFO SQLSTATE '{REPORT}' USING MESSAGE = '{LAST} ' || latest || ' '; \
             EXCEPTION WHEN object_not_in_prerequisite_state THEN has_drawn := false; \
             WHEN insufficient_privilege OR lock_not_available THEN RAISE INFO SQLSTATE '{REPORT}' USING MESSAGE = '{LAST} ? '; END; \
             FOR pass IN 1..{passes} LOOP \
             IF pass = 2 THEN is_large := EXISTS (SELECT FROM pg_catalog.pg_sequence OFFSET {MAX_SCANNED}); \
             EXIT WHEN NOT has_drawn OR is_large AND latest IS NULL; END IF; \
             FOR s IN SELECT oid, relname FROM pg_catalog.pg_class \
             WHERE relkind = 'S' AND CASE pass WHEN 1 THEN {is_named} ELSE NOT {is_named} END \
             AND NOT pg_catalog.pg_is_other_temp_schema(relnamespace) \
             ORDER BY CASE WHEN is_large THEN pg_catalog.pg_stat_get_blocks_fetched(oid) END DESC LOOP \
             BEGIN drawn := pg_catalog.currval(s.oid); latest := NULLIF(latest, drawn); \
             RAISE INFO SQLSTATE '{REPORT}' USING MESSAGE = s.oid || ' ' || drawn || ' ' || s.relname; \
             EXCEPTION WHEN insufficient_privilege OR lock_not_available THEN \
             IF pass = 1 THEN RAISE INFO SQLSTATE '{REPORT}' USING MESSAGE = s.oid || ' ? ' || s.relname; END IF; \
             WHEN object_not_in_prerequisite_state OR internal_error THEN NULL; END; \
             EXIT WHEN is_large AND latest IS NULL; \
             n := n + 1; \
             IF n % 64 = 0 THEN COMMIT; PERFORM pg_catalog.set_config('lock_timeout', '100ms', true); END IF; \
             END LOOP; END LOOP; END$$"
        )
    }

    /// Reads the notices of a probe that has succeeded.
    pub fn read_probe(&mut self, notices: &[ErrorResponse]) {
        self.unread = SequenceSet::default();
        self.is_stale = false;
        for notice in notices.iter().filter(|notice| notice.code == REPORT) {
            let mut words = notice.message.splitn(3, ' ');
            let Some(oid) = words.next().and_then(|oid| oid.parse().ok()) else { continue };
            let number = words.next().and_then(|number| number.parse().ok());
            let value = SequenceValue { number, is_moved: false };
            let name = words.next().unwrap_or_default().as_bytes();
            if oid == LAST {
                self.last = Some(value);
            } else if let Some(Sequence { value: previous, .. }) =
                self.current.insert(oid, Sequence { name: name.into(), value })
                && let Some(last) = self.last.as_mut().filter(|last| **last == previous)
                && previous.is_moved
            {
                // `setval` changes `lastval` only for the last sequence, which may be this.
                last.number = None;
            }
        }
    }

    /// Whether the client must keep its backend for these values. Stored code may read those of
    /// `stored_currvals`, and the pool cannot rewrite stored code.
    pub fn needs_pin(&self, stored_currvals: &SequenceSet) -> bool {
        let is_needed = |Sequence { name, value }: &Sequence| {
            !value.is_moved && stored_currvals.may_contain(name)
        };
        self.needs_probe()
            || self.current.len() > MAX_VALUES
            || self.current.values().any(is_needed)
            || stored_currvals.is_wildcard && self.last.is_some_and(|last| !last.is_moved)
    }

    /// Whether the client's backend has any of the values, or may have.
    pub fn is_on_backend(&self) -> bool {
        self.needs_probe() || self.values().any(|value| !value.is_moved)
    }

    pub(super) fn has_moved(&self) -> bool {
        self.values().any(|value| value.is_moved)
    }

    /// A transaction has ended, in a turn that has had these `effects`.
    pub(super) fn on_transaction_end(&mut self, effects: &Effects) {
        self.unread.add(&effects.nextvals);
        self.is_stale |= effects.may_nextval() && self.values().next().is_some();
    }

    /// The client has moved to a backend that lacks its values.
    pub(super) fn on_move(&mut self) {
        if self.backend_tag.take().is_some() {
            let current = self.current.values_mut().map(|sequence| &mut sequence.value);
            current.chain(&mut self.last).for_each(|value| value.is_moved = true);
        }
    }

    pub(super) fn clear(&mut self) {
        self.current.clear();
        self.last = None;
    }

    fn values(&self) -> impl Iterator<Item = &SequenceValue> {
        self.current.values().map(|sequence| &sequence.value).chain(&self.last)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// The values of a client that has had 5 from the sequence `s`, whose OID is 77.
    pub fn with_one_value() -> SequenceState {
        let mut sequences = SequenceState { backend_tag: Some(1), ..SequenceState::default() };
        sequences.read_probe(&[
            ErrorResponse::new(REPORT, "0 5 "),
            ErrorResponse::new(REPORT, "77 5 s"),
        ]);
        sequences
    }

    #[test]
    fn a_client_is_pinned_only_for_a_value_that_is_unread_or_that_stored_code_may_read() {
        let mut sequences = with_one_value();
        assert!(!sequences.needs_pin(&SequenceSet::of(b"other")));
        assert!(sequences.needs_pin(&SequenceSet::of(b"s")));
        assert!(sequences.needs_pin(&SequenceSet::ANY));
        sequences.on_move();
        assert!(!sequences.needs_pin(&SequenceSet::ANY));
        sequences.unread = SequenceSet::of(b"other");
        assert!(sequences.needs_pin(&SequenceSet::default()));
    }

    #[test]
    fn setval_on_what_may_be_the_last_sequence_makes_lastval_unknown() {
        let mut sequences = with_one_value();
        sequences.on_move();
        sequences.read_probe(&[ErrorResponse::new(REPORT, "77 9 s")]);
        assert_eq!(sequences.last.map(|last| last.number), Some(None));
    }
}

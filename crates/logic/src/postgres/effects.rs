//! What statements may do beyond their results.

use farspan_wire::postgres::Footprint;

/// Of one client. Past it, the client is pinned.
const MAX_CUSTOM_SETTINGS: usize = 256;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Effects {
    pub residue: Residue,
    /// Settings with a dot in their name, which the server lists nowhere.
    pub custom_settings: Vec<Vec<u8>>,
    pub writes: Footprint,
    pub changes_catalog: bool,
    /// It runs code that was not seen to leave anything, and yet might.
    pub is_doubtful: bool,
    /// It may take a setting back to its default.
    pub resets: bool,
    pub calls_nextval: bool,
    /// It asks for what a sequence last gave to the session.
    pub reads_sequences: bool,
    /// It uses a name that the catalog lacks, so that may be out of date.
    pub is_puzzling: bool,
}

/// What a transaction may leave on its backend.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Residue {
    #[default]
    None,
    /// Settings that end with it.
    Local,
    /// Whatever it is, the backend can be asked.
    Possible,
    /// The backend cannot be asked, nor cleaned.
    Hidden,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Verdict {
    pub effects: Effects,
    /// The tables that its result depends on, if it is proven to depend on nothing else.
    pub reads: Option<Footprint>,
    /// How the messages after it are to be treated depends on its outcome.
    pub is_serial: bool,
    /// The statements that it names in DEALLOCATE.
    pub deallocates: Vec<Vec<u8>>,
    /// The numbers of the parameters that name a setting to change.
    pub naming: Vec<usize>,
}

impl Effects {
    /// Those of something that cannot be read.
    pub fn unknown() -> Self {
        Self {
            residue: Residue::Possible,
            writes: Footprint::ALL,
            is_doubtful: true,
            resets: true,
            ..Self::default()
        }
    }

    pub fn may_draw_from_sequences(&self) -> bool {
        self.calls_nextval || self.writes != Footprint::NONE
    }

    pub fn add(&mut self, other: &Self) {
        self.leave(other.residue);
        other.custom_settings.iter().for_each(|name| self.set(name));
        self.writes |= other.writes;
        self.changes_catalog |= other.changes_catalog;
        self.is_doubtful |= other.is_doubtful;
        self.resets |= other.resets;
        self.calls_nextval |= other.calls_nextval;
        self.reads_sequences |= other.reads_sequences;
        self.is_puzzling |= other.is_puzzling;
    }

    pub(super) fn leave(&mut self, residue: Residue) {
        self.residue = self.residue.max(residue);
    }

    /// Notes a change to the setting `name`, in lower case, that outlasts the transaction.
    pub(super) fn set(&mut self, name: &[u8]) {
        let is_new = name.contains(&b'.') && !self.custom_settings.iter().any(|own| own == name);
        let has_room = self.custom_settings.len() < MAX_CUSTOM_SETTINGS;
        self.leave(if name == b"seed" || is_new && !has_room {
            Residue::Hidden
        } else {
            Residue::Possible
        });
        self.custom_settings.extend((is_new && has_room).then(|| name.into()));
    }
}

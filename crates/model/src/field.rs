//! The fields of a stored record: what filters name, queries group by, and Parquet files have as columns.

use crate::words::words;
use crate::{CloseCode, ParseError, Party, Protocol};

words! {
    Field {
        Id = "id",
        Start = "start",
        EndedAt = "ended_at",
        DurationMs = "duration_ms",
        Node = "node",
        Service = "service",
        Protocol = "protocol",
        Client = "client",
        ClientPort = "client_port",
        User = "user",
        Sni = "sni",
        Method = "method",
        Host = "host",
        UrlPath = "url_path",
        Status = "status",
        Target = "target",
        Address = "address",
        Path = "path",
        BytesUp = "bytes_up",
        BytesDown = "bytes_down",
        Dropped = "dropped",
        ConnectMs = "connect_ms",
        WouldRefuse = "would_refuse",
        End = "end",
        EndedBy = "ended_by",
        Error = "error",
        Weight = "weight",
    }
}

/// All but text are kept as whole numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FieldKind {
    Text,
    Id,
    /// In milliseconds since 1970.
    Time,
    /// In microseconds, and shown in milliseconds.
    Duration,
    Count,
    Flag,
}

words! {
    /// How much of a client's address is recorded.
    ClientDetail {
        Full = "full",
        Prefix = "prefix",
        None = "none",
    }
}

impl Field {
    pub const fn kind(self) -> FieldKind {
        match self {
            Self::Id => FieldKind::Id,
            Self::Start | Self::EndedAt => FieldKind::Time,
            Self::DurationMs | Self::ConnectMs => FieldKind::Duration,
            Self::ClientPort
            | Self::Status
            | Self::BytesUp
            | Self::BytesDown
            | Self::Dropped
            | Self::Weight => FieldKind::Count,
            Self::WouldRefuse => FieldKind::Flag,
            Self::Node
            | Self::Service
            | Self::Protocol
            | Self::Client
            | Self::User
            | Self::Sni
            | Self::Method
            | Self::Host
            | Self::UrlPath
            | Self::Target
            | Self::Address
            | Self::Path
            | Self::End
            | Self::EndedBy
            | Self::Error => FieldKind::Text,
        }
    }

    /// Every value that it can have, if there are only so many.
    pub fn allowed_values(self) -> Option<Vec<&'static str>> {
        match self {
            Self::Protocol => Some(Protocol::ALL.iter().map(|it| it.word()).collect()),
            Self::End => Some(CloseCode::ALL.iter().map(|it| it.word()).collect()),
            Self::EndedBy => Some(Party::ALL.iter().map(|it| it.word()).collect()),
            _ => None,
        }
    }
}

impl std::str::FromStr for Field {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let words: Vec<_> = Self::ALL.iter().map(|field| field.word()).collect();
        Self::from_word(text.trim()).ok_or_else(|| {
            ParseError::with_suggestion(format!("a record has no field {text:?}"), text, &words)
        })
    }
}

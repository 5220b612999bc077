//! Why a connection has ended, whether it ran over QUIC or over TLS on a byte stream.

use std::io;

use farspan_model::printable;
use noq_proto::{ConnectionError, TransportErrorCode};
use rustls::AlertDescription;

const CLOCK_HINT: &str =
    "; unless that certificate is really out of date, the clock of one of the two nodes is wrong";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Disconnect {
    /// The peer never answered, or the idle timeout has passed.
    #[error("it does not answer")]
    TimedOut,
    /// One side did not accept the other's certificate or protocol.
    #[error("{reason}{}", if *.is_expired { CLOCK_HINT } else { "" })]
    Refused {
        reason: String,
        /// The certificate has expired or is not valid yet, which share one TLS alert.
        is_expired: bool,
    },
    #[error("{0}")]
    Other(String),
}

impl Disconnect {
    pub fn other(reason: impl ToString) -> Self {
        Self::Other(reason.to_string())
    }

    fn refused(alert: AlertDescription, reason: &str) -> Self {
        let is_expired = alert == AlertDescription::CertificateExpired;
        Self::Refused { reason: printable(reason), is_expired }
    }
}

impl From<io::Error> for Disconnect {
    fn from(error: io::Error) -> Self {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::AlertReceived(alert)) => {
                Self::refused(*alert, &format!("it does not accept this node: {alert:?}"))
            }
            Some(refusal @ rustls::Error::InvalidCertificate(cause)) => {
                Self::refused(cause.clone().into(), &refusal.to_string())
            }
            _ if error.kind() == io::ErrorKind::UnexpectedEof => Self::other("it has hung up"),
            _ => Self::Other(printable(&error.to_string())),
        }
    }
}

impl From<&ConnectionError> for Disconnect {
    fn from(error: &ConnectionError) -> Self {
        let refused = match error {
            ConnectionError::TimedOut => return Self::TimedOut,
            ConnectionError::Reset => return Self::other("it has restarted"),
            ConnectionError::ApplicationClosed(close) => {
                return Self::Other(printable(&String::from_utf8_lossy(&close.reason)));
            }
            ConnectionError::TransportError(error) => {
                tls_alert(error.code).map(|alert| Self::refused(alert, &error.reason))
            }
            ConnectionError::ConnectionClosed(close) => tls_alert(close.error_code).map(|alert| {
                let reason = String::from_utf8_lossy(&close.reason);
                Self::refused(alert, &format!("it does not accept this node: {reason}"))
            }),
            _ => None,
        };
        refused.unwrap_or_else(|| Self::Other(printable(&error.to_string())))
    }
}

/// The codes from 0x100 to 0x1ff carry a TLS alert (RFC 9000 §20.1).
fn tls_alert(code: TransportErrorCode) -> Option<AlertDescription> {
    u8::try_from(u64::from(code).checked_sub(0x100)?).ok().map(Into::into)
}

#[cfg(test)]
mod tests {
    use noq_proto::TransportError;
    use rustls::CertificateError;

    use super::*;

    #[test]
    fn only_the_alert_for_an_expired_certificate_points_to_the_clocks() {
        for (cause, expected) in [
            (CertificateError::Expired, true),
            (CertificateError::NotValidYet, true),
            (CertificateError::UnknownIssuer, false),
        ] {
            let alert = AlertDescription::from(cause.clone());
            let quic =
                TransportError::new(TransportErrorCode::crypto(alert.into()), "expired".into());
            for disconnect in [
                Disconnect::from(io::Error::other(rustls::Error::InvalidCertificate(cause))),
                Disconnect::from(io::Error::other(rustls::Error::AlertReceived(alert))),
                Disconnect::from(&ConnectionError::TransportError(quic)),
            ] {
                assert_eq!(disconnect.to_string().ends_with(CLOCK_HINT), expected, "{disconnect}");
            }
        }
    }
}

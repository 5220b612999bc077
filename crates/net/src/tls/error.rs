//! Describes TLS failures for an operator. The messages of `rustls` are only the names of its
//! types.

use std::sync::Arc;
use std::{fmt, io};

use rustls::{AlertDescription, CertificateError, Error, OtherError};

use super::CertificateNames;

/// Why a server's certificate is refused.
#[derive(Debug)]
pub(super) enum VerifyError {
    OutsideValidity(String),
    SelfSigned,
    UnknownIssuer(String),
    NotForServers,
    NameMismatch { expected: String, names: CertificateNames, has_own_ca: bool },
    BadChain(Error),
}

/// Describes an error of a TLS stream, which may also come from the socket.
pub fn describe_io(error: &io::Error) -> String {
    let inner = error.get_ref().and_then(|inner| inner.downcast_ref());
    inner.map_or_else(|| error.to_string(), describe)
}

fn describe(error: &Error) -> String {
    match error {
        Error::Other(OtherError(cause)) => cause.to_string(),
        Error::InvalidCertificate(error) => describe_certificate(error).into(),
        Error::AlertReceived(alert) => match describe_alert(*alert) {
            Some(text) => format!("it {text}"),
            None => format!("it has sent alert {}", u8::from(*alert)),
        },
        Error::InvalidMessage(_) => "it does not speak TLS, or has sent a damaged record".into(),
        Error::PeerIncompatible(_) => {
            "it has no version, cipher or signature in common with this node, which needs \
             TLS 1.2 or 1.3 with ECDHE, and AES-GCM or ChaCha20"
                .into()
        }
        other => other.to_string(),
    }
}

fn describe_certificate(error: &CertificateError) -> &'static str {
    use CertificateError::*;
    match error {
        BadEncoding => "its certificate is damaged",
        Expired | ExpiredContext { .. } => "a certificate in its chain has expired",
        NotValidYet | NotValidYetContext { .. } => "a certificate in its chain is not valid yet",
        InvalidPurpose | InvalidPurposeContext { .. } => "its CA may not vouch for servers",
        BadSignature => "it has not proved to hold its key, or that is RSA of under 2,048 bits",
        UnsupportedSignatureAlgorithmContext { .. }
        | UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            "its chain is signed by an algorithm that is not accepted, such as SHA-1; \
             to trust the certificate itself, put it in `ca`"
        }
        _ => "its chain breaks a rule of X.509; to trust the certificate itself, put it in `ca`",
    }
}

/// Describes an alert of RFC 8446 §6.2, as a predicate whose subject is the peer.
fn describe_alert(alert: AlertDescription) -> Option<&'static str> {
    use AlertDescription::*;
    Some(match alert {
        HandshakeFailure | InsufficientSecurity => {
            "has refused the handshake; it may want another cipher, or a client's certificate"
        }
        ProtocolVersion => "speaks neither TLS 1.2 nor 1.3",
        UnknownCA => "does not trust the CA of this node's certificate",
        BadCertificate | UnsupportedCertificate | CertificateUnknown | CertificateRevoked => {
            "does not accept this node's certificate"
        }
        CertificateExpired => "takes this node's certificate to have expired",
        CertificateRequired => "wants a client's certificate",
        UnrecognisedName => "does not know the server name",
        NoApplicationProtocol => "speaks none of the protocols offered by ALPN",
        AccessDenied => "has denied access",
        InternalError => "has failed with an internal error",
        _ => return None,
    })
}

impl fmt::Display for VerifyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutsideValidity(why) => write!(f, "its certificate {why}"),
            Self::SelfSigned => {
                f.write_str("its certificate is self-signed; to trust it, put it in `ca`")
            }
            Self::UnknownIssuer(issuer) => write!(
                f,
                "its certificate is from a CA that is not trusted ({issuer}); \
                 put that CA's certificate in `ca`"
            ),
            Self::NotForServers => f.write_str("its certificate is not meant for a server"),
            Self::NameMismatch { expected, names, has_own_ca } => {
                write!(f, "its certificate is not valid for name {expected}, only for {names}")?;
                if *has_own_ca {
                    f.write_str("; to trust the CA under any name, set `verify = \"ca\"`")?;
                }
                Ok(())
            }
            Self::BadChain(error) => f.write_str(&describe(error)),
        }
    }
}

impl std::error::Error for VerifyError {}

/// `rustls` prints this variant's own message, so the message also survives a QUIC handshake.
impl From<VerifyError> for Error {
    fn from(error: VerifyError) -> Self {
        Self::Other(OtherError(Arc::new(error)))
    }
}

//! A CA that lives for one test or measurement.

use std::fs;
use std::path::PathBuf;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};

pub struct Ca {
    issuer: CertifiedIssuer<'static, KeyPair>,
    /// The CA's own certificate.
    pub file: PathBuf,
}

/// The files of a certificate and its key, which is ECDSA on P-256.
pub struct Issued {
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl Ca {
    /// Creates a CA, whose files go into the current folder.
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(params, new_key()).unwrap();
        Self { file: save(&format!("{name}.ca"), &issuer.pem()), issuer }
    }

    /// Issues a certificate for the host name or address `name`, in place of any earlier one.
    pub fn issue(&self, name: &str) -> Issued {
        self.issue_until(name, 2200)
    }

    pub fn issue_until(&self, name: &str, year: i32) -> Issued {
        let mut params = CertificateParams::new([name.into()]).unwrap();
        let key = new_key();
        params.not_after = date_time_ymd(year, 1, 1);
        let cert = params.signed_by(&key, &self.issuer).unwrap().pem();
        Issued {
            cert: save(&format!("{name}.pem"), &cert),
            key: save(&format!("{name}.key"), &key.serialize_pem()),
        }
    }
}

impl Issued {
    /// The line with which a service uses it.
    pub fn setting(&self) -> String {
        format!("tls = {{ cert = {:?}, key = {:?} }}", self.cert, self.key)
    }

    /// One file with both, as HAProxy takes it.
    pub fn bundle(&self) -> PathBuf {
        let both = [&self.cert, &self.key].map(|path| fs::read_to_string(path).unwrap());
        save(&format!("{}.bundle", self.cert.display()), &both.concat())
    }
}

fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

fn save(name: &str, text: &str) -> PathBuf {
    fs::write(name, text).unwrap();
    std::path::absolute(name).unwrap()
}

//! The features of a set of flows, as numbers that do not depend on how many flows there are.

use std::collections::HashMap;
use std::net::IpAddr;

use farspan_model::{CloseCode, Field, Party};
use farspan_records::RecordBatch;

use super::anomaly::FeatureVector;

/// A bucket with fewer records is too noisy to use.
const MIN_RECORDS: f64 = 30.0;
/// The networks that one bucket tracks. Any further network counts as seen once.
const MAX_NETWORKS: usize = 4096;

pub struct Feature {
    /// The name is public.
    pub name: &'static str,
    /// The least standard deviation that the feature is assumed to have.
    pub noise: f64,
}

pub const FEATURES: [Feature; 14] = [
    Feature { name: "udp_share", noise: 0.02 },
    Feature { name: "ipv6_share", noise: 0.02 },
    Feature { name: "sni_share", noise: 0.02 },
    Feature { name: "finished_share", noise: 0.02 },
    Feature { name: "reset_share", noise: 0.02 },
    Feature { name: "idle_share", noise: 0.02 },
    Feature { name: "refused_share", noise: 0.02 },
    Feature { name: "fault_share", noise: 0.02 },
    Feature { name: "silent_client_share", noise: 0.02 },
    Feature { name: "silent_target_share", noise: 0.02 },
    Feature { name: "log10_bytes_up", noise: 0.1 },
    Feature { name: "log10_bytes_down", noise: 0.1 },
    Feature { name: "log10_duration_ms", noise: 0.25 },
    Feature { name: "same_network_share", noise: 0.02 },
];
pub const FEATURE_COUNT: usize = FEATURES.len();

/// The fields that the features are computed from.
pub const FIELDS: &[Field] = &[
    Field::EndedAt,
    Field::Service,
    Field::Protocol,
    Field::Client,
    Field::Sni,
    Field::End,
    Field::EndedBy,
    Field::BytesUp,
    Field::BytesDown,
    Field::DurationMs,
    Field::Weight,
];

#[derive(Default)]
pub struct FeatureSums {
    sums: [f64; FEATURE_COUNT],
    weight: f64,
    /// The sum of the squares of the weights.
    squares: f64,
    networks: HashMap<u64, f64>,
    /// The total weight of the pairs of records that come from the same network.
    pairs: f64,
}

impl FeatureSums {
    /// Skips blocked flows, since the lists stop scanners all the time.
    pub fn add(&mut self, batch: &RecordBatch, row: usize) {
        let text = |field| batch.text(field, row).and_then(|text| str::from_utf8(text).ok());
        let number = |field| batch.number(field, row).max(0) as f64;
        let code = text(Field::End).and_then(CloseCode::from_word).unwrap_or(CloseCode::IoError);
        if code == CloseCode::Blocked {
            return;
        }
        let party = text(Field::EndedBy).and_then(Party::from_word).unwrap_or(Party::Node);
        let is_fault = code.by(party).is_fault();
        let client = text(Field::Client).and_then(|ip| ip.parse::<IpAddr>().ok());
        let weight = number(Field::Weight).max(1.0);
        let shares = [
            text(Field::Protocol) == Some("udp"),
            client.is_some_and(|ip| ip.is_ipv6()),
            text(Field::Sni).is_some(),
            code.is_delivered(),
            code == CloseCode::Reset,
            code == CloseCode::IdleTimeout,
            !code.is_normal() && !is_fault,
            is_fault,
            number(Field::BytesUp) == 0.0,
            number(Field::BytesDown) == 0.0,
        ];
        let sizes =
            [number(Field::BytesUp), number(Field::BytesDown), number(Field::DurationMs) / 1e3]
                .map(|size| (1.0 + size).log10());
        self.sums
            .iter_mut()
            .zip(shares.map(f64::from).into_iter().chain(sizes))
            .for_each(|(sum, value)| *sum += weight * value);
        self.weight += weight;
        self.squares += weight * weight;
        if let Some(network) = client.map(network).filter(|network| {
            self.networks.len() < MAX_NETWORKS || self.networks.contains_key(network)
        }) {
            let previous = self.networks.entry(network).or_default();
            self.pairs += *previous * weight;
            *previous += weight;
        }
    }

    /// Returns `None` if there are too few records.
    pub fn bucket(&self) -> Option<FeatureVector<FEATURE_COUNT>> {
        // Kish's effective sample size.
        let records =
            Some(self.weight.powi(2) / self.squares).filter(|&records| records >= MIN_RECORDS)?;
        let mut features = self.sums.map(|sum| sum / self.weight);
        // The probability that two flows share a network. Unlike a count of networks, it does not
        // grow with the sample.
        features[FEATURE_COUNT - 1] = 2.0 * self.pairs / (self.weight.powi(2) - self.squares);
        Some(FeatureVector { features, records })
    }
}

/// Returns a key for the /24 or /48 of `ip`, which `clients = "prefix"` preserves.
fn network(ip: IpAddr) -> u64 {
    match ip {
        IpAddr::V4(ip) => u64::from(ip.to_bits() >> 8) | 1 << 63,
        IpAddr::V6(ip) => (ip.to_bits() >> 80) as u64,
    }
}

//! What a run of flows looks like, in numbers that do not depend on how many there were.

use std::collections::HashMap;
use std::net::IpAddr;

use farspan_model::{CloseCode, CloseReason, Field, Party};
use farspan_records::RecordBatch;

use crate::proto::anomaly::FeatureVector;

/// Fewer tell too little.
const MIN_RECORDS: f64 = 30.0;
/// The networks of one bucket that are told apart. Any further one counts as seen once.
const MAX_NETWORKS: usize = 4096;

/// Their names are public. Beside each stands the least that it is taken to vary by.
pub(super) const FEATURES: [(&str, f64); 14] = [
    ("udp_share", 0.02),
    ("ipv6_share", 0.02),
    ("sni_share", 0.02),
    ("finished_share", 0.02),
    ("reset_share", 0.02),
    ("idle_share", 0.02),
    ("refused_share", 0.02),
    ("fault_share", 0.02),
    ("silent_client_share", 0.02),
    ("silent_target_share", 0.02),
    ("log10_bytes_up", 0.1),
    ("log10_bytes_down", 0.1),
    ("log10_duration_ms", 0.25),
    ("same_network_share", 0.02),
];
pub(super) const FEATURE_COUNT: usize = FEATURES.len();

pub(super) const FIELDS: &[Field] = &[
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
pub(super) struct FeatureSums {
    sums: [f64; FEATURE_COUNT],
    weight: f64,
    /// The sum of the squares of the weights.
    squares: f64,
    networks: HashMap<u64, f64>,
    /// The weight of the pairs of records that are from one network.
    pairs: f64,
}

impl FeatureSums {
    /// What the shield has blocked is left out, as lists stop strangers all day long.
    pub fn add(&mut self, block: &RecordBatch, row: usize) {
        let text = |field| block.text(field, row).and_then(|text| str::from_utf8(text).ok());
        let number = |field| block.number(field, row).max(0) as f64;
        let reason = text(Field::End).and_then(CloseCode::from_word).unwrap_or(CloseCode::IoError);
        if reason == CloseCode::Blocked {
            return;
        }
        let is_fault = CloseReason::new(
            reason,
            text(Field::EndedBy).and_then(Party::from_word).unwrap_or(Party::Node),
        )
        .is_fault();
        let client = text(Field::Client).and_then(|ip| ip.parse::<IpAddr>().ok());
        let weight = number(Field::Weight).max(1.0);
        let shares = [
            text(Field::Protocol) == Some("udp"),
            client.is_some_and(|ip| ip.is_ipv6()),
            text(Field::Sni).is_some(),
            reason.is_delivered(),
            reason == CloseCode::Reset,
            reason == CloseCode::IdleTimeout,
            !reason.is_normal() && !is_fault,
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
        (self.weight, self.squares) = (self.weight + weight, self.squares + weight * weight);
        if let Some(network) = client
            .map(network)
            .filter(|it| self.networks.len() < MAX_NETWORKS || self.networks.contains_key(it))
        {
            let previous = self.networks.entry(network).or_default();
            self.pairs += *previous * weight;
            *previous += weight;
        }
    }

    /// Nothing if it has too few records.
    pub fn bucket(&self) -> Option<FeatureVector<FEATURE_COUNT>> {
        // As many even records as these weighted ones are worth (Kish).
        let records =
            Some(self.weight.powi(2) / self.squares).filter(|&records| records >= MIN_RECORDS)?;
        let mut features = self.sums.map(|sum| sum / self.weight);
        // The chance that two flows are from one network. Unlike a count of networks, it does not grow with the sample.
        features[FEATURE_COUNT - 1] = 2.0 * self.pairs / (self.weight.powi(2) - self.squares);
        Some(FeatureVector { features, records })
    }
}

/// A /24 or a /48, which `clients = "prefix"` leaves as it is.
fn network(ip: IpAddr) -> u64 {
    match ip {
        IpAddr::V4(ip) => u64::from(ip.to_bits() >> 8) | 1 << 63,
        IpAddr::V6(ip) => (ip.to_bits() >> 80) as u64,
    }
}

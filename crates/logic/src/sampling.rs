//! Thinning at random, and what can still be said afterwards. Each item has a weight, the
//! reciprocal of its chance of having been kept, so a weighted sum is right on average.

use std::collections::HashMap;
use std::hash::Hash;

use fastrand::Rng;

/// Past this many, further streams count as one.
const MAX_STREAMS: usize = 1024;
/// Standard deviations for 95%, and for the 97.5% of each half of a mean.
pub const Z_95: f64 = 1.96;
const Z_97_5: f64 = 2.2414;

/// A buffer that keeps every item until it is full, and then thins its longest stream, so that a
/// quiet one loses nothing.
pub struct Thinner<K, T> {
    capacity: usize,
    length: usize,
    streams: HashMap<Option<K>, Stream<T>>,
    rng: Rng,
}

struct Stream<T> {
    items: Vec<T>,
    /// Of each of them, and of each newcomer that is kept.
    weight: u64,
}

/// A weighted sum.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Total {
    pub sum: f64,
    pub variance: f64,
}

/// The bounds are those of a 95% interval. They equal the estimate when nothing was sampled.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Estimate {
    pub estimate: f64,
    pub lower: f64,
    pub upper: f64,
}

impl<K: Hash + Eq, T> Thinner<K, T> {
    pub fn new(capacity: usize, rng: Rng) -> Self {
        Self { capacity, length: 0, streams: HashMap::new(), rng }
    }

    pub fn len(&self) -> usize {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Returns how many items that has cost, `item` included.
    pub fn push(&mut self, stream: K, item: T) -> usize {
        let key = Some(stream);
        let key = if self.streams.len() < MAX_STREAMS || self.streams.contains_key(&key) {
            key
        } else {
            None
        };
        let (before, stream) = (
            self.length,
            self.streams.entry(key).or_insert(Stream { items: Vec::new(), weight: 1 }),
        );
        // A coin for each, since taking every Nth would be biased by periodic traffic.
        if self.rng.u64(..stream.weight) == 0 {
            stream.items.push(item);
            self.length += 1;
        }
        while self.length > self.capacity
            && let Some(longest) = self.streams.values_mut().max_by_key(|stream| stream.items.len())
        {
            self.length -= longest.items.len();
            longest.items.retain(|_| self.rng.bool());
            longest.items.shrink_to(2 * longest.items.len());
            (self.length, longest.weight) =
                (self.length + longest.items.len(), longest.weight.saturating_mul(2));
        }
        before + 1 - self.length
    }

    /// Empties it. Each item comes with its weight.
    pub fn take(&mut self) -> impl Iterator<Item = (T, u64)> + use<K, T> {
        self.length = 0;
        std::mem::take(&mut self.streams)
            .into_values()
            .flat_map(|Stream { items, weight }| items.into_iter().map(move |item| (item, weight)))
    }
}

impl Total {
    pub fn add(&mut self, value: f64, weight: f64) {
        self.sum += value * weight;
        self.variance += value * value * weight * (weight - 1.0);
    }

    pub fn merge(&mut self, other: Self) {
        (self.sum, self.variance) = (self.sum + other.sum, self.variance + other.variance);
    }

    pub fn estimate(self) -> Estimate {
        self.within(Z_95)
    }

    /// The mean of this sum over `count`. Its upper bound is infinite if the count may be zero.
    pub fn mean(self, count: Self) -> Estimate {
        let (sum, count) = (self.within(Z_97_5), count.within(Z_97_5));
        Estimate {
            estimate: sum.estimate / count.estimate,
            lower: sum.lower / count.upper,
            upper: sum.upper / count.lower,
        }
    }

    fn within(self, deviations: f64) -> Estimate {
        let margin = deviations * self.variance.sqrt();
        Estimate {
            estimate: self.sum,
            lower: (self.sum - margin).max(0.0),
            upper: self.sum + margin,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quiet_stream_loses_nothing_beside_a_flood() {
        let (mut thinner, mut lost) = (Thinner::new(1000, Rng::with_seed(1)), 0);
        for number in 0..1_000_000 {
            lost += thinner.push(number % 5000 == 0, number % 5000 == 0);
            assert!(thinner.len() <= 1000);
        }
        assert_eq!(lost + thinner.len(), 1_000_000);
        assert_eq!(
            thinner.take().filter(|&(is_quiet, _)| is_quiet).collect::<Vec<_>>(),
            [(true, 1); 200]
        );
    }

    #[test]
    fn intervals_cover_the_truth_95_times_in_100() {
        const TRIALS: u64 = 1000;
        const LENGTH: u64 = 24_000;
        let periodic = |number: u64| if number.is_multiple_of(6) { 10.0 } else { 1.0 };
        let varied = |number: u64| (number * number % 1009) as f64;
        for (value, second_thinning) in
            [(&periodic as &dyn Fn(u64) -> f64, 1), (&periodic, 10), (&varied, 1), (&varied, 10)]
        {
            let (truth, mut covered) = ((0..LENGTH).map(value).sum::<f64>(), [0; 3]);
            for seed in 0..TRIALS {
                let (mut thinner, mut coin) =
                    (Thinner::new(4000, Rng::with_seed(seed)), Rng::with_seed(!seed));
                (0..LENGTH).for_each(|number| _ = thinner.push((), value(number)));
                let (mut count, mut sum) = (Total::default(), Total::default());
                for (value, weight) in thinner.take().filter(|_| coin.u64(..second_thinning) == 0) {
                    count.add(1.0, (weight * second_thinning) as f64);
                    sum.add(value, (weight * second_thinning) as f64);
                }
                let claims = [
                    (count.estimate(), LENGTH as f64),
                    (sum.estimate(), truth),
                    (sum.mean(count), truth / LENGTH as f64),
                ];
                covered.iter_mut().zip(claims).for_each(|(hits, (it, truth))| {
                    *hits += u64::from((it.lower..=it.upper).contains(&truth))
                });
            }
            let [counts, sums, means] = covered;
            assert!(
                (930..=970).contains(&counts) && (930..=970).contains(&sums) && means >= 950,
                "{covered:?}"
            );
        }
    }
}

//! Weighted random sampling, and estimates from the samples. An item's weight is the reciprocal of
//! its probability of being kept, so a weighted sum is unbiased (Horvitz and Thompson). Large items
//! have a higher probability, so that no sum depends on a single random choice.

use std::collections::HashMap;
use std::hash::Hash;

use fastrand::Rng;

/// Any further keys share one stratum.
const MAX_STRATA: usize = 1024;
/// The z-score of a 95% interval.
pub const Z_95: f64 = 1.96;
/// The z-score of a 97.5% interval. A mean divides two of those, which hold together 95% of the
/// time.
const Z_97_5: f64 = 2.2414;

/// When a stratum is halved, about this share of it is kept for its size, for each measure.
const LARGE_SHARE: f64 = 1.0 / 32.0;
/// The search for a threshold converges in a few passes. Stopping early only keeps fewer items.
const MAX_PASSES: usize = 8;

/// A bounded buffer that keeps every item until it is full. It then halves its largest stratum, so
/// a quiet key loses nothing. Each item has `N` measures, whose sums are to be estimated.
pub struct SamplingBuffer<K, T, const N: usize> {
    capacity: usize,
    length: usize,
    strata: HashMap<Option<K>, Stratum<T, N>>,
    measure: fn(&T) -> [f64; N],
    rng: Rng,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Weighted<T> {
    pub item: T,
    /// How many items this one stands for.
    pub weight: u64,
}

/// The items of one key.
struct Stratum<T, const N: usize> {
    items: Vec<Weighted<T>>,
    /// A new item of ordinary size is kept once in this many times, and gets this weight.
    weight: u64,
    thresholds: Thresholds<N>,
}

/// For each measure, the most that one sampled item may add to a sum. An item above a threshold is
/// always kept. This is the threshold sampling of Duffield, Lund and Thorup.
#[derive(Debug, Clone, Copy)]
pub struct Thresholds<const N: usize>([f64; N]);

/// An estimate of a sum from weighted samples.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct WeightedSum {
    pub sum: f64,
    pub variance: f64,
}

/// An estimate with its 95% confidence interval. The bounds equal it if nothing was sampled.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Estimate {
    pub estimate: f64,
    pub lower: f64,
    pub upper: f64,
}

impl<K: Hash + Eq, T, const N: usize> SamplingBuffer<K, T, N> {
    pub fn new(capacity: usize, measure: fn(&T) -> [f64; N], rng: Rng) -> Self {
        // Up to twice each measure's share is kept for its size, and halving must still free room.
        const { assert!(2.0 * N as f64 * LARGE_SHARE < 0.5) };
        Self { capacity, length: 0, strata: HashMap::new(), measure, rng }
    }

    pub fn len(&self) -> usize {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Returns how many items were dropped, which may include `item`.
    pub fn push(&mut self, key: K, item: T) -> usize {
        let mut key = Some(key);
        if self.strata.len() >= MAX_STRATA && !self.strata.contains_key(&key) {
            key = None;
        }
        let before = self.length;
        let stratum = self.strata.entry(key).or_insert(Stratum {
            items: Vec::new(),
            weight: 1,
            thresholds: Thresholds([f64::INFINITY; N]),
        });
        let weight = match stratum.weight {
            1 => 1,
            max_ratio => stratum.thresholds.sample_ratio((self.measure)(&item), max_ratio),
        };
        // Each choice is random, since keeping every Nth item would be biased by periodic traffic.
        if self.rng.u64(..weight) == 0 {
            stratum.items.push(Weighted { item, weight });
            self.length += 1;
        }
        while self.length > self.capacity
            && let Some(largest) =
                self.strata.values_mut().max_by_key(|stratum| stratum.items.len())
        {
            self.length -= largest.items.len();
            largest.halve(self.measure, &mut self.rng);
            self.length += largest.items.len();
        }
        before + 1 - self.length
    }

    /// Empties the buffer.
    pub fn take(&mut self) -> impl Iterator<Item = Weighted<T>> + use<K, T, N> {
        self.length = 0;
        std::mem::take(&mut self.strata).into_values().flat_map(|stratum| stratum.items)
    }
}

impl<T, const N: usize> Stratum<T, N> {
    /// Drops a random half of the items that are not large, and doubles the weights of the other
    /// half.
    fn halve(&mut self, measure: fn(&T) -> [f64; N], rng: &mut Rng) {
        let weighted = |Weighted { item, weight }: &Weighted<T>| {
            measure(item).map(|size| size * *weight as f64)
        };
        let sizes: Vec<_> = self.items.iter().map(weighted).collect();
        self.thresholds = Thresholds::new(&sizes, sizes.len() as f64 * LARGE_SHARE);
        self.weight = self.weight.saturating_mul(2);
        let mut ratios = sizes.into_iter().map(|sizes| self.thresholds.sample_ratio(sizes, 2));
        self.items.retain_mut(|Weighted { weight, .. }| {
            let ratio = ratios.next().unwrap_or(1);
            *weight = weight.saturating_mul(ratio);
            rng.u64(..ratio) == 0
        });
        self.items.shrink_to(2 * self.items.len());
    }
}

impl<const N: usize> Thresholds<N> {
    /// Returns the thresholds at which each measure alone would keep about `budget` of these items.
    pub fn new(sizes: &[[f64; N]], budget: f64) -> Self {
        Self(std::array::from_fn(|measure| {
            threshold(sizes.iter().map(|item| item[measure]), budget)
        }))
    }

    /// An item with these `sizes` is kept once in the returned number of times, at most
    /// `max_ratio`.
    pub fn sample_ratio(&self, sizes: [f64; N], max_ratio: u64) -> u64 {
        let ratios = self.0.iter().zip(sizes).map(|(threshold, size)| threshold / size);
        (ratios.fold(f64::INFINITY, f64::min) as u64).clamp(1, max_ratio)
    }
}

/// Returns the positive value at which the probabilities `min(1, size / value)` add up to `budget`.
/// If all sizes are zero, the value is so low that any later nonzero size counts as large.
pub fn threshold(sizes: impl Iterator<Item = f64> + Clone, budget: f64) -> f64 {
    if sizes.clone().all(|size| size == 0.0) {
        return f64::MIN_POSITIVE;
    }
    let mut threshold = f64::INFINITY;
    for _ in 0..MAX_PASSES {
        // The items that are certain to be kept must not hide the next largest.
        let mut budget_left = budget;
        let mut sum_of_rest = 0.0;
        for size in sizes.clone() {
            if size < threshold { sum_of_rest += size } else { budget_left -= 1.0 }
        }
        let next = sum_of_rest / budget_left;
        if next > 0.0 && next < threshold { threshold = next } else { break }
    }
    threshold
}

impl WeightedSum {
    pub fn add(&mut self, value: f64, weight: f64) {
        self.sum += value * weight;
        self.variance += value * value * weight * (weight - 1.0);
    }

    pub fn merge(&mut self, other: Self) {
        self.sum += other.sum;
        self.variance += other.variance;
    }

    pub fn estimate(self) -> Estimate {
        self.interval(Z_95)
    }

    /// Divides this sum by `count`. The upper bound is infinite if the count may be zero.
    pub fn mean(self, count: Self) -> Estimate {
        let sum = self.interval(Z_97_5);
        let count = count.interval(Z_97_5);
        Estimate {
            estimate: sum.estimate / count.estimate,
            lower: sum.lower / count.upper,
            upper: sum.upper / count.lower,
        }
    }

    fn interval(self, deviations: f64) -> Estimate {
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
        let mut buffer = SamplingBuffer::new(1000, |_| [1.0], Rng::with_seed(1));
        let mut lost = 0;
        for number in 0..1_000_000 {
            lost += buffer.push(number % 5000 == 0, number % 5000 == 0);
            assert!(buffer.len() <= 1000);
        }
        assert_eq!(lost + buffer.len(), 1_000_000);
        let quiet: Vec<_> =
            buffer.take().filter(|kept| kept.item).map(|kept| kept.weight).collect();
        assert_eq!(quiet, [1; 200]);
    }

    #[test]
    fn huge_items_are_kept_whether_they_come_before_or_during_a_flood() {
        let huge = [(0, [1e9, 0.0]), (500, [1e7, 0.0]), (60_000, [5.0, 1.0]), (99_999, [1e7, 0.0])];
        for seed in 0..20 {
            let mut buffer = SamplingBuffer::new(1000, |&(_, sizes)| sizes, Rng::with_seed(seed));
            for number in 0..100_000 {
                let item = huge.iter().find(|(position, _)| *position == number).copied();
                buffer.push((), item.unwrap_or((number, [20.0, 0.0])));
            }
            let kept: Vec<_> = buffer.take().collect();
            assert!(
                huge.iter().all(|&item| kept.contains(&Weighted { item, weight: 1 })),
                "seed {seed}"
            );
        }
    }

    #[test]
    fn intervals_hold_for_sizes_with_a_heavy_tail() {
        let mut rng = Rng::with_seed(1);
        let sizes: Vec<_> = (0..20_000).map(|_| (1.0 - rng.f64()).powi(-2)).collect();
        let truth: f64 = sizes.iter().sum();
        let covers = |&seed: &u64| {
            let mut buffer = SamplingBuffer::new(2000, |&size| [size], Rng::with_seed(seed));
            sizes.iter().for_each(|&size| _ = buffer.push((), size));
            let mut sum = WeightedSum::default();
            buffer.take().for_each(|kept| sum.add(kept.item, kept.weight as f64));
            (sum.estimate().lower..=sum.estimate().upper).contains(&truth)
        };
        let covered = (0..400).filter(covers).count();
        assert!(covered >= 368, "{covered}");
    }

    #[test]
    fn intervals_cover_the_truth_95_times_in_100() {
        const TRIALS: u64 = 1000;
        const LENGTH: u64 = 24_000;
        let periodic = |number: u64| if number.is_multiple_of(6) { 10.0 } else { 1.0 };
        let varied = |number: u64| (number * number % 1009) as f64;
        let check = |value: fn(u64) -> f64, second_ratio: u64| {
            let truth = (0..LENGTH).map(value).sum::<f64>();
            let mut covered = [0; 3];
            for seed in 0..TRIALS {
                let mut buffer = SamplingBuffer::new(4000, |&value| [value], Rng::with_seed(seed));
                let mut rng = Rng::with_seed(!seed);
                (0..LENGTH).for_each(|number| _ = buffer.push((), value(number)));
                let mut count = WeightedSum::default();
                let mut sum = WeightedSum::default();
                for Weighted { item: value, weight } in
                    buffer.take().filter(|_| rng.u64(..second_ratio) == 0)
                {
                    count.add(1.0, (weight * second_ratio) as f64);
                    sum.add(value, (weight * second_ratio) as f64);
                }
                let claims = [
                    (count.estimate(), LENGTH as f64),
                    (sum.estimate(), truth),
                    (sum.mean(count), truth / LENGTH as f64),
                ];
                covered.iter_mut().zip(claims).for_each(|(hits, (interval, truth))| {
                    *hits += u64::from((interval.lower..=interval.upper).contains(&truth))
                });
            }
            let [counts, sums, means] = covered;
            assert!(
                (930..=970).contains(&counts) && (930..=970).contains(&sums) && means >= 950,
                "{covered:?}"
            );
        };
        std::thread::scope(|scope| {
            for value in [periodic, varied] {
                scope.spawn(move || check(value, 1));
                scope.spawn(move || check(value, 10));
            }
        });
    }
}

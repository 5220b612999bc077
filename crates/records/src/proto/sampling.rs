//! Thinning at random, and what can still be said afterwards. Each item has a weight, the
//! reciprocal of its chance of having been kept, so a weighted sum is right on average. A large
//! item has a higher chance than the rest, so that no sum depends on one toss of a coin.

use std::collections::HashMap;
use std::hash::Hash;

use fastrand::Rng;

/// Past this many, further streams count as one.
const MAX_STRATA: usize = 1024;
/// Standard deviations for 95%, and for the 97.5% of each half of a mean.
pub const Z_95: f64 = 1.96;
const Z_97_5: f64 = 2.2414;

/// When a stream is halved, about this share of it is spared for its size, for each measure.
const LARGE_SHARE: f64 = 1.0 / 32.0;
/// Each pass lowers a threshold, and few are needed. To stop early only keeps fewer items.
const MAX_PASSES: usize = 8;

/// A buffer that keeps every item until it is full, and then thins its longest stream, so that a
/// quiet one loses nothing. Its items have `N` measures that may be added up.
pub struct SamplingBuffer<K, T, const N: usize> {
    capacity: usize,
    length: usize,
    strata: HashMap<Option<K>, Stratum<T, N>>,
    measure: fn(&T) -> [f64; N],
    rng: Rng,
}

struct Stratum<T, const N: usize> {
    /// Each with its weight.
    items: Vec<(T, u64)>,
    /// Of each newcomer of ordinary size that is kept.
    weight: u64,
    thresholds: Thresholds<N>,
}

/// For each measure, the most that one sampled item may add to a sum. An item that is larger by
/// itself is always kept. This is the threshold sampling of Duffield, Lund and Thorup.
#[derive(Debug, Clone, Copy)]
pub struct Thresholds<const N: usize>([f64; N]);

/// A weighted sum.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct WeightedSum {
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

impl<K: Hash + Eq, T, const N: usize> SamplingBuffer<K, T, N> {
    pub fn new(capacity: usize, measure: fn(&T) -> [f64; N], rng: Rng) -> Self {
        // Items are spared for up to twice each measure's share, and halving must still make room.
        const { assert!(2.0 * N as f64 * LARGE_SHARE < 0.5) };
        Self { capacity, length: 0, strata: HashMap::new(), measure, rng }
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
        let key = if self.strata.len() < MAX_STRATA || self.strata.contains_key(&key) {
            key
        } else {
            None
        };
        let before = self.length;
        let stream = self.strata.entry(key).or_insert(Stratum {
            items: Vec::new(),
            weight: 1,
            thresholds: Thresholds([f64::INFINITY; N]),
        });
        let weight = match stream.weight {
            1 => 1,
            most => stream.thresholds.sample_ratio((self.measure)(&item), most),
        };
        // A coin for each, since taking every Nth would be biased by periodic traffic.
        if self.rng.u64(..weight) == 0 {
            stream.items.push((item, weight));
            self.length += 1;
        }
        while self.length > self.capacity
            && let Some(longest) = self.strata.values_mut().max_by_key(|stream| stream.items.len())
        {
            self.length -= longest.items.len();
            longest.halve(self.measure, &mut self.rng);
            self.length += longest.items.len();
        }
        before + 1 - self.length
    }

    /// Empties it. Each item comes with its weight.
    pub fn take(&mut self) -> impl Iterator<Item = (T, u64)> + use<K, T, N> {
        self.length = 0;
        std::mem::take(&mut self.strata).into_values().flat_map(|stream| stream.items)
    }
}

impl<T, const N: usize> Stratum<T, N> {
    /// Drops a random half of the items that are not large, and doubles the weights of the other half.
    fn halve(&mut self, measure: fn(&T) -> [f64; N], rng: &mut Rng) {
        let weighted = |(item, weight): &(T, u64)| measure(item).map(|size| size * *weight as f64);
        let sizes: Vec<_> = self.items.iter().map(weighted).collect();
        self.thresholds = Thresholds::new(&sizes, sizes.len() as f64 * LARGE_SHARE);
        self.weight = self.weight.saturating_mul(2);
        let mut steps = sizes.into_iter().map(|sizes| self.thresholds.sample_ratio(sizes, 2));
        self.items.retain_mut(|(_, weight)| {
            let step = steps.next().unwrap_or(1);
            *weight = weight.saturating_mul(step);
            rng.u64(..step) == 0
        });
        self.items.shrink_to(2 * self.items.len());
    }
}

impl<const N: usize> Thresholds<N> {
    /// The thresholds at which each measure alone would keep about `room` of these items.
    pub fn new(sizes: &[[f64; N]], room: f64) -> Self {
        Self(std::array::from_fn(|measure| threshold(sizes.iter().map(|it| it[measure]), room)))
    }

    /// An item of these `sizes` is to be kept once in so many times, which are from 1 to `most`.
    pub fn sample_ratio(&self, sizes: [f64; N], most: u64) -> u64 {
        let steps = self.0.iter().zip(sizes).map(|(threshold, size)| threshold / size);
        (steps.fold(f64::INFINITY, f64::min) as u64).clamp(1, most)
    }
}

/// The value at which the chances `min(1, size / value)` add up to `room`. It is never zero. Where
/// all sizes are, it is so low that a later item of any size counts as large.
pub fn threshold(sizes: impl Iterator<Item = f64> + Clone, room: f64) -> f64 {
    if sizes.clone().all(|size| size == 0.0) {
        return f64::MIN_POSITIVE;
    }
    let mut threshold = f64::INFINITY;
    for _ in 0..MAX_PASSES {
        // The items that are certain to be kept must not hide the next largest.
        let mut room_left = room;
        let mut sum_of_rest = 0.0;
        for size in sizes.clone() {
            if size < threshold { sum_of_rest += size } else { room_left -= 1.0 }
        }
        let next = sum_of_rest / room_left;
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
        (self.sum, self.variance) = (self.sum + other.sum, self.variance + other.variance);
    }

    pub fn estimate(self) -> Estimate {
        self.interval(Z_95)
    }

    /// The mean of this sum over `count`. Its upper bound is infinite if the count may be zero.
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
        let mut thinner = SamplingBuffer::new(1000, |_| [1.0], Rng::with_seed(1));
        let mut lost = 0;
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
    fn huge_items_are_kept_whether_they_come_before_or_during_a_flood() {
        let huge = [(0, [1e9, 0.0]), (500, [1e7, 0.0]), (60_000, [5.0, 1.0]), (99_999, [1e7, 0.0])];
        for seed in 0..20 {
            let mut thinner = SamplingBuffer::new(1000, |&(_, sizes)| sizes, Rng::with_seed(seed));
            for number in 0..100_000 {
                let item = huge.iter().find(|it| it.0 == number).copied();
                thinner.push((), item.unwrap_or((number, [20.0, 0.0])));
            }
            let kept: Vec<_> = thinner.take().collect();
            assert!(huge.iter().all(|&item| kept.contains(&(item, 1))), "seed {seed}");
        }
    }

    #[test]
    fn intervals_hold_for_sizes_with_a_heavy_tail() {
        let mut rng = Rng::with_seed(1);
        let sizes: Vec<_> = (0..20_000).map(|_| (1.0 - rng.f64()).powi(-2)).collect();
        let truth: f64 = sizes.iter().sum();
        let covers = |&seed: &u64| {
            let mut thinner = SamplingBuffer::new(2000, |&size| [size], Rng::with_seed(seed));
            sizes.iter().for_each(|&size| _ = thinner.push((), size));
            let mut sum = WeightedSum::default();
            thinner.take().for_each(|(size, weight)| sum.add(size, weight as f64));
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
        for (value, second_thinning) in
            [(&periodic as &dyn Fn(u64) -> f64, 1), (&periodic, 10), (&varied, 1), (&varied, 10)]
        {
            let truth = (0..LENGTH).map(value).sum::<f64>();
            let mut covered = [0; 3];
            for seed in 0..TRIALS {
                let mut thinner = SamplingBuffer::new(4000, |&value| [value], Rng::with_seed(seed));
                let mut coin = Rng::with_seed(!seed);
                (0..LENGTH).for_each(|number| _ = thinner.push((), value(number)));
                let mut count = WeightedSum::default();
                let mut sum = WeightedSum::default();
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

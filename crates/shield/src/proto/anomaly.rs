//! Scores how unusual a service's traffic is, as a Mahalanobis distance. Features are normalised
//! and whitened along their principal components. Components with very little variance are dropped,
//! since they only show that two features repeat each other, and would magnify noise.

/// Training needs four hours of five-minute buckets.
const MIN_BUCKETS: usize = 48;
/// A component is dropped below this fraction of the variance of one normalised feature.
const MIN_VARIANCE: f64 = 0.01;
/// With 16 normal dimensions, chance exceeds this distance about once in a million buckets.
const MIN_THRESHOLD: f64 = 7.7;
/// The threshold is this multiple of the 99th percentile of the training scores.
const MARGIN: f64 = 1.5;
/// Up to this share of the training buckets may be attacks that nobody has marked.
const OUTLIER_FRACTION: f64 = 0.1;

#[derive(Debug, Clone, Copy)]
pub struct FeatureVector<const N: usize> {
    pub features: [f64; N],
    /// The number of records that the features come from.
    pub records: f64,
}

#[derive(Debug, Clone)]
pub struct AnomalyModel<const N: usize> {
    pub mean: [f64; N],
    /// A score above it is an anomaly.
    pub threshold: f64,
    std_dev: [f64; N],
    /// The principal components, each divided by its standard deviation.
    axes: Vec<[f64; N]>,
    median_records: f64,
}

impl<const N: usize> AnomalyModel<N> {
    /// `noise` is the least standard deviation of each feature, so that one which has never moved
    /// still has a scale. Returns `None` if there are too few buckets.
    pub fn train(buckets: &[FeatureVector<N>], noise: [f64; N]) -> Option<Self> {
        if buckets.len() < MIN_BUCKETS {
            return None;
        }
        let ranked = |model: &Self| {
            let mut ranked = buckets.to_vec();
            ranked.sort_by_cached_key(|bucket| model.score(bucket).to_bits());
            ranked
        };
        // Outliers widen a model enough to hide in it, so they are scored by a model without them.
        let core = (buckets.len() as f64 * (1.0 - OUTLIER_FRACTION)) as usize;
        let strict = Self::fit(&ranked(&Self::fit(buckets, noise))[..core], noise);
        let mut usual = ranked(&strict);
        usual.truncate(
            usual.partition_point(|bucket| strict.score(bucket) < MARGIN * MIN_THRESHOLD).max(core),
        );
        let model = Self::fit(&usual, noise);
        let edge = model.score(&ranked(&model)[usual.len() * 99 / 100]);
        Some(Self { threshold: MIN_THRESHOLD.max(MARGIN * edge), ..model })
    }

    /// A bucket with fewer records than usual is noisier, so its score is scaled down.
    pub fn score(&self, bucket: &FeatureVector<N>) -> f64 {
        let shifts = self.z_scores(bucket);
        let squares = self
            .axes
            .iter()
            .map(|axis| axis.iter().zip(shifts).map(|(a, b)| a * b).sum::<f64>().powi(2));
        (squares.sum::<f64>() * (bucket.records / self.median_records).min(1.0)).sqrt()
    }

    /// Returns the features that moved at least a third as far as any other, furthest first.
    pub fn shifted_features(&self, bucket: &FeatureVector<N>) -> Vec<usize> {
        let shifts = self.z_scores(bucket).map(f64::abs);
        let largest = shifts.into_iter().fold(0.0, f64::max);
        let mut moved: Vec<_> = (0..N).filter(|&index| shifts[index] >= largest / 3.0).collect();
        moved.sort_by(|&one, &other| shifts[other].total_cmp(&shifts[one]));
        moved
    }

    fn z_scores(&self, bucket: &FeatureVector<N>) -> [f64; N] {
        std::array::from_fn(|index| {
            (bucket.features[index] - self.mean[index]) / self.std_dev[index]
        })
    }

    fn fit(buckets: &[FeatureVector<N>], noise: [f64; N]) -> Self {
        use std::array::from_fn;
        let average = |of: &dyn Fn(&[f64; N]) -> f64| {
            buckets.iter().map(|bucket| of(&bucket.features)).sum::<f64>() / buckets.len() as f64
        };
        let mean: [f64; N] = from_fn(|index| average(&|features| features[index]));
        let mut covariance: [[f64; N]; N] = from_fn(|i| {
            from_fn(|j| average(&|values| (values[i] - mean[i]) * (values[j] - mean[j])))
        });
        (0..N).for_each(|index| covariance[index][index] += noise[index].powi(2));
        let std_dev: [f64; N] = from_fn(|index| covariance[index][index].sqrt());
        let components =
            eigen::<N>(from_fn(|i| from_fn(|j| covariance[i][j] / std_dev[i] / std_dev[j])));
        let axes = components.into_iter().filter(|(variance, _)| *variance >= MIN_VARIANCE);
        let mut records: Vec<_> = buckets.iter().map(|bucket| bucket.records).collect();
        records.sort_by(f64::total_cmp);
        Self {
            mean,
            threshold: MIN_THRESHOLD,
            std_dev,
            axes: axes.map(|(variance, axis)| axis.map(|part| part / variance.sqrt())).collect(),
            median_records: records[records.len() / 2],
        }
    }
}

/// Returns each eigenvalue of a symmetric matrix with its eigenvector, by Jacobi's method.
fn eigen<const N: usize>(mut matrix: [[f64; N]; N]) -> [(f64, [f64; N]); N] {
    /// The method converges quadratically, and needs under ten sweeps for a matrix of this size.
    const SWEEPS: usize = 16;
    let mut vectors: [[f64; N]; N] =
        std::array::from_fn(|i| std::array::from_fn(|j| f64::from(i == j)));
    let pairs = (0..N).flat_map(|p| (p + 1..N).map(move |q| (p, q)));
    for (p, q) in std::iter::repeat_n(pairs, SWEEPS).flatten() {
        if matrix[p][q].abs() < 1e-12 {
            continue;
        }
        let (sin, cos) =
            ((2.0 * matrix[p][q] / (matrix[q][q] - matrix[p][p])).atan() / 2.0).sin_cos();
        let rotate = |one: f64, other: f64| (cos * one - sin * other, sin * one + cos * other);
        matrix.iter_mut().for_each(|row| (row[p], row[q]) = rotate(row[p], row[q]));
        for rows in [&mut matrix, &mut vectors] {
            (0..N).for_each(|index| {
                (rows[p][index], rows[q][index]) = rotate(rows[p][index], rows[q][index])
            });
        }
    }
    std::array::from_fn(|index| (matrix[index][index], vectors[index]))
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    const NOISE: [f64; 5] = [0.001; 5];

    /// The second feature follows the first, the third repeats it, and the last never moves.
    fn usual(rng: &mut Rng, records: f64) -> FeatureVector<5> {
        let mut normal =
            || ((0..12).map(|_| rng.f64()).sum::<f64>() - 6.0) * (100.0 / records).sqrt();
        let first = normal();
        FeatureVector { features: [first, first + 0.3 * normal(), -first, normal(), 0.0], records }
    }

    fn history(rng: &mut Rng) -> Vec<FeatureVector<5>> {
        (0..500).map(|_| usual(rng, 100.0)).collect()
    }

    #[test]
    fn eigenvectors_are_only_scaled_by_their_matrix() {
        let mut rng = Rng::with_seed(1);
        let half: [[f64; 12]; 12] = std::array::from_fn(|_| std::array::from_fn(|_| rng.f64()));
        let matrix: [[f64; 12]; 12] = std::array::from_fn(|i| {
            std::array::from_fn(|j| if i == j { 1.0 } else { half[i][j] + half[j][i] })
        });
        for (value, vector) in eigen(matrix) {
            let dot = |row: &[f64; 12]| row.iter().zip(vector).map(|(a, b)| a * b).sum::<f64>();
            assert!((dot(&vector) - 1.0).abs() < 1e-9);
            assert!(
                matrix.iter().zip(vector).all(|(row, part)| (dot(row) - value * part).abs() < 1e-9)
            );
        }
    }

    #[test]
    fn the_usual_mix_raises_no_alert_at_any_volume() {
        let mut rng = Rng::with_seed(1);
        let model = AnomalyModel::train(&history(&mut rng), NOISE).unwrap();
        assert_eq!(model.axes.len(), 4);
        for records in [5.0, 100.0, 2000.0] {
            assert!((0..2000).all(|_| model.score(&usual(&mut rng, records)) < model.threshold));
        }
    }

    #[test]
    fn a_broken_correlation_and_a_feature_that_never_moved_both_show() {
        let model = AnomalyModel::train(&history(&mut Rng::with_seed(1)), NOISE).unwrap();
        let [apart, woken] = [[1.5, -1.5, -1.5, 0.0, 0.0], [0.0, 0.0, 0.0, 0.0, 0.5]]
            .map(|features| FeatureVector { features, records: 100.0 });
        assert!(model.score(&apart) > model.threshold && model.score(&woken) > model.threshold);
        assert_eq!(model.shifted_features(&woken), [4]);
    }

    #[test]
    fn attacks_in_the_history_do_not_become_usual() {
        let attack = FeatureVector { features: [0.0, 0.0, 0.0, 20.0, 0.0], records: 100.0 };
        let mut buckets = history(&mut Rng::with_seed(1));
        buckets.extend([attack; 25]);
        let model = AnomalyModel::train(&buckets, NOISE).unwrap();
        assert!(model.score(&attack) > model.threshold);
        assert!(AnomalyModel::train(&buckets[..MIN_BUCKETS - 1], NOISE).is_none());
    }
}

//! The measurements of one round, and statistics over several rounds.

use std::time::Duration;

/// The measurements of one contender in one round, or of one task in that round.
#[derive(Debug, Default)]
pub(crate) struct Sample {
    pub(crate) cycle_count: usize,
    pub(crate) elapsed: Duration,
    /// The times from each request to its grant or timeout.
    pub(crate) wait_times: Vec<Duration>,
    /// The times from the start of one task's release to another task's grant.
    pub(crate) hand_off_times: Vec<Duration>,
}

impl Sample {
    pub(crate) fn merge(&mut self, other: Self) {
        self.cycle_count += other.cycle_count;
        self.elapsed += other.elapsed;
        self.wait_times.extend(other.wait_times);
        self.hand_off_times.extend(other.hand_off_times);
    }
}

/// The samples of all rounds of one contender.
#[derive(Debug, Default)]
pub(crate) struct Series {
    rates: Vec<f64>,
    combined: Sample,
}

impl Series {
    pub(crate) fn push(&mut self, sample: Sample) {
        self.rates
            .push(sample.cycle_count as f64 / sample.elapsed.as_secs_f64());
        self.combined.merge(sample);
        self.combined.wait_times.sort();
        self.combined.hand_off_times.sort();
    }

    /// Returns the median over all rounds of the cycles per second.
    pub(crate) fn median_rate(&self) -> f64 {
        compute_median(self.rates.clone())
    }

    /// Returns the median of the per-round ratios of this rate to `other`'s, so that noise that
    /// affects a whole round cancels out.
    pub(crate) fn compute_rate_ratio(&self, other: &Self) -> f64 {
        let rate_pairs = self.rates.iter().zip(&other.rates);
        compute_median(
            rate_pairs
                .map(|(rate, other_rate)| rate / other_rate)
                .collect(),
        )
    }

    /// Returns the nearest-rank quantile of the wait times at `fraction`, from 0 to 1.
    pub(crate) fn wait_quantile(&self, fraction: f64) -> Option<Duration> {
        compute_quantile(&self.combined.wait_times, fraction)
    }

    pub(crate) fn median_hand_off(&self) -> Option<Duration> {
        compute_quantile(&self.combined.hand_off_times, 0.5)
    }
}

fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

fn compute_quantile(sorted_values: &[Duration], fraction: f64) -> Option<Duration> {
    let rank = (fraction * sorted_values.len() as f64).ceil() as usize;
    sorted_values.get(rank.checked_sub(1)?).copied()
}

#[cfg(test)]
impl Series {
    /// Builds a one-second round for each of `cycle_counts`, with one wait and one hand-off of
    /// `millis`.
    pub(crate) fn from_counts(cycle_counts: &[usize], millis: u64) -> Self {
        let mut series = Self::default();
        for &cycle_count in cycle_counts {
            series.push(Sample {
                cycle_count,
                elapsed: Duration::from_secs(1),
                wait_times: vec![Duration::from_millis(millis)],
                hand_off_times: vec![Duration::from_millis(millis)],
            });
        }
        series
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rate_ratio_is_the_median_of_per_round_ratios() {
        let (series, peer_series) = (
            Series::from_counts(&[20, 200, 90], 1),
            Series::from_counts(&[10, 100, 10], 1),
        );
        assert_eq!(
            (series.median_rate(), peer_series.median_rate()),
            (90.0, 10.0)
        );
        assert_eq!(series.compute_rate_ratio(&peer_series), 2.0);
    }

    #[test]
    fn quantiles_use_the_nearest_rank() {
        let wait_times = Vec::from_iter((1..=200).map(Duration::from_secs));
        let get_seconds =
            |fraction| compute_quantile(&wait_times, fraction).map(|wait| wait.as_secs());
        assert_eq!([0.5, 0.99, 1.0].map(get_seconds), [100, 198, 200].map(Some));
        assert_eq!(compute_quantile(&[], 0.5), None);
    }
}

//! A forward's targets. A new flow tries the one with the fewest flows first, then the rest in turn.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use farspan_model::Target;

pub(super) struct Pool {
    members: Vec<Member>,
    /// Breaks ties, so that short flows also spread.
    rotation: AtomicUsize,
}

pub(super) struct Member {
    pub target: Arc<Target>,
    flows: AtomicUsize,
}

/// Counts as one flow of its target while it exists.
pub(super) struct Lease<'a>(pub &'a Member);

impl Pool {
    pub fn new(targets: &[Arc<Target>]) -> Self {
        let members =
            targets.iter().map(|target| Member { target: target.clone(), flows: 0.into() });
        Self { members: members.collect(), rotation: 0.into() }
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// Every target once, in the order to try them.
    pub fn leases(&self) -> impl Iterator<Item = Lease<'_>> + Send {
        let count = self.members.len();
        let from = move |start: usize| (0..count).map(move |step| (start % count + step) % count);
        let least = from(self.rotation.fetch_add(1, Relaxed))
            .min_by_key(|&index| self.members[index].flows());
        from(least.unwrap_or(0)).map(|index| {
            self.members[index].flows.fetch_add(1, Relaxed);
            Lease(&self.members[index])
        })
    }
}

impl Member {
    pub fn flows(&self) -> usize {
        self.flows.load(Relaxed)
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        self.0.flows.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_busy_target_comes_first_and_the_others_follow() {
        let pool =
            Pool::new(&["a:1", "a:2", "a:3"].map(|target| Arc::new(target.parse().unwrap())));
        let mut held: Vec<_> = (0..6).map(|_| pool.leases().next().unwrap()).collect();
        assert!(pool.members().iter().all(|member| member.flows() == 2));
        held.retain(|lease| lease.0.target.authority.port != 2);
        let order: Vec<_> = pool.leases().map(|lease| lease.0.target.authority.port).collect();
        assert_eq!(order, [2, 3, 1]);
    }
}

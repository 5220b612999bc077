//! The `allow` and `limits` of one user, which hold beside those of the service.

use std::sync::Arc;

use farspan_model::{ClientAcl, Limits};
use parking_lot::Mutex;

use crate::admission::Admission;
use crate::throttle::Throttle;

#[derive(Default)]
pub struct UserQuota {
    pub(crate) admission: Mutex<Admission>,
    /// Up and down.
    pub(crate) throttles: [Throttle; 2],
}

impl UserQuota {
    pub fn set_rules(&self, clients: Arc<ClientAcl>, limits: Limits) {
        self.throttles.iter().for_each(|throttle| throttle.set_rate(limits.bandwidth));
        let mut admission = self.admission.lock();
        (admission.acl, admission.limits) = (clients, limits);
    }
}

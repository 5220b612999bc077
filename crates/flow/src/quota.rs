//! The `allow` and `limits` of one user, which apply in addition to those of the service.

use std::sync::Arc;

use farspan_model::{ClientAcl, Limits};
use parking_lot::Mutex;

use crate::admission::Admission;
use crate::throttle::Throttles;

#[derive(Default)]
pub struct UserQuota {
    pub(crate) admission: Mutex<Admission>,
    pub(crate) throttles: Throttles,
}

impl UserQuota {
    pub fn set_rules(&self, acl: Arc<ClientAcl>, limits: Limits) {
        self.throttles.set_rate(limits.bandwidth);
        self.admission.lock().set_rules(acl, limits);
    }
}

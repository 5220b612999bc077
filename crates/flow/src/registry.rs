//! What all the flows of a node share, and the index of its services' states.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use farspan_model::{NodeName, Record};
use parking_lot::Mutex;

use crate::shedding::LoadShedder;
use crate::{Budget, ServiceState};

pub struct FlowRegistry {
    pub node: NodeName,
    pub budget: Budget,
    pub(crate) recorder: Box<dyn Fn(Record) + Send + Sync>,
    pub(crate) shedder: LoadShedder,
    services: Mutex<HashMap<Arc<str>, Weak<ServiceState>>>,
}

impl FlowRegistry {
    /// `recorder` receives each flow's record. It is called on the data path, so it must not block.
    pub fn new(
        node: NodeName,
        budget: Budget,
        recorder: impl Fn(Record) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            node,
            budget,
            recorder: Box::new(recorder),
            shedder: LoadShedder::default(),
            services: Mutex::default(),
        })
    }

    /// Returns the state of the service called `name`, and creates it if there is none.
    pub fn service_state(self: &Arc<Self>, name: &Arc<str>) -> Arc<ServiceState> {
        let mut services = self.services.lock();
        if let Some(service) = services.get(name).and_then(Weak::upgrade) {
            return service;
        }
        // Dead entries are removed only when the map would otherwise grow.
        if services.len() == services.capacity() {
            services.retain(|_, service| service.strong_count() > 0);
        }
        let service = Arc::new(ServiceState::new(self.clone(), name.clone()));
        services.insert(name.clone(), Arc::downgrade(&service));
        service
    }

    pub fn services(&self) -> Vec<Arc<ServiceState>> {
        self.services.lock().values().filter_map(Weak::upgrade).collect()
    }
}

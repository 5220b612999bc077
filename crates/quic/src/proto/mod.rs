//! Congestion control, and the model of a link that tests it, with no I/O and no clock.

pub mod congestion;
pub mod link_model;
pub mod receive_limit;

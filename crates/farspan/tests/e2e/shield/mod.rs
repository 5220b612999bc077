//! Block lists, bans and the rules that the shield derives.

mod anomaly;
mod bans;
mod floods;
mod lists;
mod xdp;

//! Wording that messages share.

use std::fmt::Display;

pub fn join(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// The ending of a noun that follows `count`.
pub fn plural(count: u64) -> &'static str {
    if count == 1 { "" } else { "s" }
}

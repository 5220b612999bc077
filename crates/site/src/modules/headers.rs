//! `request_headers` and `response_headers`.

use std::sync::Arc;

use http::HeaderMap;

use super::Module;
use crate::config::HeaderEdits;
use crate::proto::forwarded;

pub(super) struct HeadersModule(pub Arc<HeaderEdits>);

impl Module for HeadersModule {
    type Input<'a> = ();
    type Output = Arc<HeaderEdits>;

    fn run(&self, (): ()) -> Self::Output {
        self.0.clone()
    }
}

pub(super) fn apply(HeaderEdits { remove, set, add }: &HeaderEdits, headers: &mut HeaderMap) {
    remove
        .iter()
        .chain(set.iter().map(|(name, _)| name))
        .for_each(|name| forwarded::remove(headers, name));
    set.iter().for_each(|(name, value)| _ = headers.try_insert(name, value.clone()));
    add.iter().for_each(|(name, value)| _ = headers.try_append(name, value.clone()));
}

//! Dates in fields (RFC 9110 §5.6.7).

use std::cell::RefCell;
use std::time::{Duration, SystemTime};

use http::HeaderValue;

/// Returns the value of `Date`, which each thread formats at most once a second.
pub fn current_date() -> HeaderValue {
    thread_local! {
        static CACHED: RefCell<(u64, HeaderValue)> = const { RefCell::new((0, HeaderValue::from_static(""))) };
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    CACHED.with_borrow_mut(|(second, value)| {
        if std::mem::replace(second, now) != now {
            *value = http_date(SystemTime::UNIX_EPOCH + Duration::from_secs(now));
        }
        value.clone()
    })
}

pub fn http_date(time: SystemTime) -> HeaderValue {
    httpdate::fmt_http_date(time).parse().unwrap_or(HeaderValue::from_static(""))
}

//! `error_page`: a body for the errors that the site answers with itself. An origin's pass as they are.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{HeaderValue, StatusCode};

use super::Module;
use super::inputs::ResponseStatus;
use crate::files::media_type;

const MAX_PAGE: u64 = 1 << 20;

pub(super) struct ErrorPage {
    /// Every error when empty.
    statuses: Vec<StatusCode>,
    page: ErrorBody,
}

#[derive(Clone)]
pub(crate) struct ErrorBody {
    pub media_type: HeaderValue,
    pub body: Bytes,
}

impl ErrorPage {
    pub fn load(statuses: &[StatusCode], path: &Path) -> Result<Self> {
        let mut body = Vec::new();
        farspan_sandbox::open(path)
            .and_then(|file| file.take(MAX_PAGE + 1).read_to_end(&mut body))
            .with_context(|| format!("cannot read the error page {}", path.display()))?;
        ensure!(
            body.len() as u64 <= MAX_PAGE,
            "the error page {} is larger than 1 MiB",
            path.display()
        );
        Ok(Self {
            statuses: statuses.into(),
            page: ErrorBody {
                media_type: HeaderValue::from_static(media_type(path)),
                body: body.into(),
            },
        })
    }
}

impl Module for ErrorPage {
    type Input<'a> = ResponseStatus;
    type Output = Option<ErrorBody>;

    fn run(&self, ResponseStatus(status): ResponseStatus) -> Option<ErrorBody> {
        let status = status.filter(|status| status.as_u16() >= 400)?;
        (self.statuses.is_empty() || self.statuses.contains(&status)).then(|| self.page.clone())
    }
}

//! The handler that answers from a folder. Whatever would wait for a disk runs on another thread.

mod lookup;
mod precompressed;

use std::ffi::OsStr;
use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use farspan_flow::{close_reason_for, descriptors};
use farspan_http::proto::path::PathPrefix;
use farspan_http::server::http_date;
use farspan_http::{Body, DiskReadCounter, FileBody, Handler, HandlerResult};
use farspan_model::Party;
use farspan_sys::file::IoMode;
use http::header::*;
use http::{Method, Request, Response, StatusCode};
use lookup::{FileLookup, FoundFile, is_not_found};
use percent_encoding::percent_decode_str;
use precompressed::{ContentCoding, OpenedFile, PrecompressedCache};

use crate::config::FilesConfig;
use crate::counts::{SiteCounter, SiteCounters};
use crate::modules::RequestInfo;
use crate::proto::preconditions::{self, Precondition, Validators};
use crate::request::{Context, RequestMeta};
use crate::{Site, local_reply};

/// The start of 1990. An earlier modification time is one that a build tool has made up.
const MIN_REAL_MTIME: i64 = 631_152_000;

/// The folder of a route with `files`.
pub(super) struct StaticDir {
    config: Arc<FilesConfig>,
    /// The configuration's secret files that are inside the folder, each as `./NAME`.
    secrets: Vec<PathBuf>,
    precompressed: PrecompressedCache,
}

pub(crate) struct FileHandler<'a> {
    pub site: &'a Site,
    pub dir: &'a Arc<StaticDir>,
    /// The route's path.
    pub prefix: &'a PathPrefix,
    /// The rest of the request's path.
    pub path: String,
}

impl StaticDir {
    pub fn new(config: &Arc<FilesConfig>) -> Self {
        let roots = path_aliases(&config.root);
        let mut secrets = Vec::new();
        for secret in config.secrets.iter().flat_map(|path| path_aliases(path)) {
            let inside = roots.iter().filter_map(|root| secret.strip_prefix(root).ok());
            secrets.extend(inside.map(|name| Path::new(".").join(name)));
        }
        secrets.sort();
        secrets.dedup();
        Self { config: config.clone(), secrets, precompressed: PrecompressedCache::default() }
    }

    /// False once a link has changed so that other names in the folder lead to secrets.
    pub fn hides_current_secrets(&self) -> bool {
        Self::new(&self.config).secrets == self.secrets
    }
}

/// Returns `path` as it is written, with its folder resolved, and wholly resolved.
fn path_aliases(path: &Path) -> Vec<PathBuf> {
    let in_real_folder = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    [Some(path.into()), in_real_folder(), path.canonicalize().ok()].into_iter().flatten().collect()
}

impl Handler<RequestMeta> for FileHandler<'_> {
    async fn handle(&self, request: Request<Body>, context: &mut Context) -> HandlerResult {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            let mut reply = local_reply::status(StatusCode::METHOD_NOT_ALLOWED);
            reply.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return Ok(reply);
        }
        let Some(lookup) = self.lookup(request.headers(), &context.meta) else {
            return Ok(local_reply::status(StatusCode::NOT_FOUND));
        };
        let found = match find(lookup).await {
            Ok(found) => found,
            Err(error) => {
                return Ok(error_reply(&error, || context.meta.location("/", request.uri())));
            }
        };
        let site = self.site;
        if site.modules.auth.is_enabled() {
            // An index, a fallback or a compressed copy must not get around the login of the file.
            let path = self.prefix.join(found.uncompressed_name());
            let info =
                RequestInfo { path: Some(&path), rewritten_path: None, ..context.meta.info() };
            if let Err(refusal) =
                site.modules.auth.authenticate(info, request.headers(), context).await
            {
                return Ok(*refusal);
            }
        }
        // A file is always ready, so only a client that has stopped reading is idle.
        context.idle_timeout = site.service.common.idle_timeout.or(Some(site.config.timeout));
        Ok(respond(&request, found, site.counters.clone()))
    }
}

impl FileHandler<'_> {
    /// Returns `None` for a path that is hidden or secret.
    fn lookup(&self, headers: &HeaderMap, meta: &RequestMeta) -> Option<FileLookup> {
        let mut path = PathBuf::from(".");
        for (depth, segment) in
            self.path.split('/').filter(|segment| !segment.is_empty()).enumerate()
        {
            let name: Vec<_> = percent_decode_str(segment).collect();
            let is_well_known = depth == 0 && segment == ".well-known";
            let is_hidden =
                name.starts_with(b".") && !self.dir.config.shows_dotfiles && !is_well_known;
            if is_hidden || name.contains(&b'/') {
                return None;
            }
            path.push(OsStr::from_bytes(&name));
        }
        if self.dir.secrets.contains(&path) {
            return None;
        }
        let has_slash = meta.path.as_ref().is_some_and(|path| path.as_str().ends_with('/'));
        let is_dir = self.path.ends_with('/') || self.path.is_empty() && has_slash;
        let codings = ContentCoding::ALL
            .map(|coding| preconditions::accepts_encoding(headers, coding.name()));
        Some(FileLookup { dir: self.dir.clone(), path, is_dir, codings })
    }
}

impl DiskReadCounter for SiteCounters {
    fn count_disk_read(&self) {
        self.add(SiteCounter::ColdReads, 1);
    }
}

pub(super) fn media_type(name: &Path) -> &'static str {
    match mime_guess::from_path(name).first_raw().unwrap_or("application/octet-stream") {
        "text/html" => "text/html; charset=utf-8",
        "text/css" => "text/css; charset=utf-8",
        "text/plain" => "text/plain; charset=utf-8",
        "text/markdown" => "text/markdown; charset=utf-8",
        "text/javascript" | "application/javascript" => "text/javascript; charset=utf-8",
        // In a folder that is served, this is a piece of a video.
        "video/vnd.dlna.mpeg-tts" => "video/mp2t",
        other => other,
    }
}

async fn find(lookup: FileLookup) -> io::Result<FoundFile> {
    let found = match lookup.find(IoMode::NonBlocking) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            tokio::task::spawn_blocking(move || lookup.find(IoMode::Blocking)).await??
        }
        outcome => outcome?,
    };
    descriptors::admit(&found.opened.file)?;
    Ok(found)
}

/// `with_slash` returns the request's location as that of a folder.
fn error_reply(error: &io::Error, with_slash: impl FnOnce() -> String) -> Response<Body> {
    match error.kind() {
        ErrorKind::IsADirectory => {
            local_reply::redirect(StatusCode::PERMANENT_REDIRECT, &with_slash())
        }
        ErrorKind::PermissionDenied => local_reply::status(StatusCode::FORBIDDEN),
        _ if is_not_found(error) => local_reply::status(StatusCode::NOT_FOUND),
        _ => local_reply::failure(
            close_reason_for(error, Party::Node)
                .with_detail(format_args!("cannot open the file: {error}")),
        ),
    }
}

/// Evaluates the request's preconditions and range against the file.
fn respond(
    request: &Request<Body>,
    found: FoundFile,
    counters: Arc<SiteCounters>,
) -> Response<Body> {
    let FoundFile { opened: OpenedFile { file, metadata }, media_type, varies, encoding, .. } =
        found;
    let (seconds, nanoseconds) = modified_at(&metadata);
    // `Last-Modified` must not be in the future (RFC 9110 §8.8.2.1).
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let modified = SystemTime::UNIX_EPOCH + Duration::from_secs((seconds.max(0) as u64).min(now));
    let length = metadata.len();
    let etag =
        format!("\"{seconds:x}.{nanoseconds:x}-{length:x}{}\"", encoding.unwrap_or_default());
    let mut headers = HeaderMap::with_capacity(10);
    headers.extend(etag.parse().map(|etag| (ETAG, etag)));
    if varies {
        headers.insert(VARY, HeaderValue::from_static("Accept-Encoding"));
    }
    // A range means nothing to a HEAD (RFC 9110 §14.2).
    let is_get = request.method() == Method::GET;
    let mut status = StatusCode::OK;
    let range = match preconditions::evaluate(
        request.headers(),
        &Validators { etag: &etag, modified, length },
    ) {
        Precondition::NotModified => {
            let mut reply = local_reply::status(StatusCode::NOT_MODIFIED);
            *reply.headers_mut() = headers;
            return reply;
        }
        Precondition::Failed => return local_reply::status(StatusCode::PRECONDITION_FAILED),
        Precondition::Unsatisfiable if is_get => {
            let mut reply = local_reply::status(StatusCode::RANGE_NOT_SATISFIABLE);
            reply
                .headers_mut()
                .extend(format!("bytes */{length}").parse().map(|value| (CONTENT_RANGE, value)));
            return reply;
        }
        Precondition::Partial(range) if is_get => {
            let content_range = format!("bytes {}-{}/{length}", range.start, range.end - 1);
            headers.extend(content_range.parse().map(|value| (CONTENT_RANGE, value)));
            status = StatusCode::PARTIAL_CONTENT;
            range
        }
        _ => 0..length,
    };
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    headers.insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    if let Some(encoding) = encoding {
        headers.insert(CONTENT_ENCODING, HeaderValue::from_static(encoding));
    }
    headers.insert(LAST_MODIFIED, http_date(modified));
    let file = FileBody { file: file.into(), range, disk_reads: Some(counters) };
    let mut response = Response::new(Body::File(file));
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}

/// Returns the second and nanosecond at which a file got its content. Nix, Bazel and npm give every
/// file the same old modification time, with which a new version of equal length would keep its `ETag`.
fn modified_at(metadata: &Metadata) -> (i64, i64) {
    match metadata.mtime() {
        ..MIN_REAL_MTIME => (metadata.ctime(), metadata.ctime_nsec()),
        seconds => (seconds, metadata.mtime_nsec()),
    }
}

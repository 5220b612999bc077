//! Answering from a folder. Whatever would wait for a disk is done on another thread.

mod body;
mod lookup;
mod precompressed;

use std::ffi::OsStr;
use std::fs::Metadata;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use body::FileBody;
use farspan_flow::{End, PumpOptions, close_reason_for, descriptors, pump_stream};
use farspan_http::proto::location::PathPrefix;
use farspan_http::{NoBody, ServerStream};
use farspan_model::{CloseCode, CloseReason, Party};
use farspan_sys::file::IoMode;
use http::header::*;
use http::{Method, Response, StatusCode};
use lookup::{FileLookup, FoundFile, is_not_found};
use percent_encoding::percent_decode_str;
use precompressed::{ContentCoding, OpenedFile, PrecompressedCache};

use super::answer::{LocalReply, http_date};
use super::request::RequestContext;
use crate::config::FilesConfig;
use crate::proto::preconditions;
use crate::proto::preconditions::{Precondition, Validators};

/// The start of 1990. A time of modification before it is one that a build tool has made up.
const MIN_REAL_MTIME: i64 = 631_152_000;

/// A route with `files`.
pub(super) struct StaticDir {
    config: Arc<FilesConfig>,
    /// The plan's secrets that are inside the folder, each as `./NAME`.
    secrets: Vec<PathBuf>,
    precompressed: PrecompressedCache,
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

/// `path` as it is written, with the links and `..` of its folder resolved, and wholly resolved.
fn path_aliases(path: &Path) -> Vec<PathBuf> {
    let in_real_folder = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    [Some(path.into()), in_real_folder(), path.canonicalize().ok()].into_iter().flatten().collect()
}

/// `path` is the request's, below that of the route.
pub(super) async fn serve(
    visit: &RequestContext,
    reply: ServerStream,
    folder: &Arc<StaticDir>,
    (route, path): (&PathPrefix, &str),
) {
    let found = async {
        let found = find(visit, parse_lookup(visit, folder, path)?).await?;
        visit.authenticate_as(|| route.join(found.uncompressed_name())).await?;
        respond(visit, found)
    };
    let (mut head, body) = match found.await {
        Ok(response) => response,
        Err(answer) => return visit.send_local_reply(reply.split(), answer).await,
    };
    let (client, mut responder) = reply.into_trusted();
    visit.finish_response(&mut head);
    responder.send(head);
    let site = &visit.meta.site;
    // A file is always ready, so only a client that has stopped reading is idle.
    let mut terms = PumpOptions {
        idle_timeout: site.service.common.idle_timeout.or(Some(site.config.timeout)),
        ends_with_target: true,
        ..PumpOptions::default()
    };
    // A file refuses nobody.
    let _ = pump_stream(&visit.permit, [&client, &End::Boxed(Box::new(body))], &mut terms, &|| {})
        .await;
    if let Some(CloseReason { code: CloseCode::Finished, by, .. }) =
        &mut visit.permit.record().close_reason
    {
        *by = Party::Node;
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

fn parse_lookup(
    visit: &RequestContext,
    folder: &Arc<StaticDir>,
    path: &str,
) -> Result<FileLookup, Box<LocalReply>> {
    if ![Method::GET, Method::HEAD].contains(visit.head.method()) {
        return Err(LocalReply::new(StatusCode::METHOD_NOT_ALLOWED)
            .with_header(ALLOW, HeaderValue::from_static("GET, HEAD")));
    }
    let mut inside = PathBuf::from(".");
    for (depth, segment) in path.split('/').filter(|segment| !segment.is_empty()).enumerate() {
        let name: Vec<_> = percent_decode_str(segment).collect();
        let is_hidden = name.starts_with(b".")
            && !folder.config.shows_dotfiles
            && (depth, segment) != (0, ".well-known");
        if is_hidden || name.contains(&b'/') {
            return Err(LocalReply::new(StatusCode::NOT_FOUND));
        }
        inside.push(OsStr::from_bytes(&name));
    }
    if folder.secrets.contains(&inside) {
        return Err(LocalReply::new(StatusCode::NOT_FOUND));
    }
    let codings = ContentCoding::ALL
        .map(|it| preconditions::accepts_encoding(visit.head.headers(), it.name()));
    Ok(FileLookup {
        dir: folder.clone(),
        path: inside,
        is_dir: path.ends_with('/') || path.is_empty() && visit.has_trailing_slash(),
        codings,
    })
}

async fn find(visit: &RequestContext, wanted: FileLookup) -> Result<FoundFile, Box<LocalReply>> {
    let outcome = match wanted.find(IoMode::NonBlocking) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            tokio::task::spawn_blocking(move || wanted.find(IoMode::Blocking))
                .await
                .unwrap_or_else(|error| Err(error.into()))
        }
        outcome => outcome,
    };
    let outcome = outcome.and_then(|found| descriptors::admit(&found.opened.file).map(|()| found));
    outcome.map_err(|error| match error.kind() {
        ErrorKind::IsADirectory => {
            LocalReply::redirect(StatusCode::PERMANENT_REDIRECT, &visit.location("/"))
        }
        ErrorKind::PermissionDenied => LocalReply::new(StatusCode::FORBIDDEN),
        _ if is_not_found(&error) => LocalReply::new(StatusCode::NOT_FOUND),
        _ => CloseReason::with_detail(
            close_reason_for(&error, Party::Node),
            format_args!("cannot open the file: {error}"),
        )
        .into(),
    })
}

fn respond(
    visit: &RequestContext,
    FoundFile { opened: OpenedFile { file, metadata }, media_type, varies, encoding, .. }: FoundFile,
) -> Result<(Response<()>, FileBody), Box<LocalReply>> {
    // A time to come is not one that the file was changed at (RFC 9110 §8.8.2.1).
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let (seconds, nanoseconds) = modified_at(&metadata);
    let modified = SystemTime::UNIX_EPOCH + Duration::from_secs((seconds.max(0) as u64).min(now));
    let length = metadata.len();
    let tag = format!("\"{seconds:x}.{nanoseconds:x}-{length:x}{}\"", encoding.unwrap_or_default());
    let mut headers = HeaderMap::with_capacity(10);
    let mut status = StatusCode::OK;
    headers.extend(tag.parse().map(|tag| (ETAG, tag)));
    headers.extend(varies.then_some((VARY, HeaderValue::from_static("Accept-Encoding"))));
    let range = match preconditions::evaluate(
        visit.head.headers(),
        &Validators { etag: &tag, modified, length },
    ) {
        Precondition::Partial(range) if visit.head.method() == Method::GET => {
            headers.extend(
                format!("bytes {}-{}/{length}", range.start, range.end - 1)
                    .parse()
                    .map(|it| (CONTENT_RANGE, it)),
            );
            status = StatusCode::PARTIAL_CONTENT;
            range
        }
        // A range means nothing to a HEAD (RFC 9110 §14.2).
        Precondition::Unsatisfiable if visit.head.method() == Method::HEAD => 0..length,
        Precondition::Full | Precondition::Partial(_) => 0..length,
        Precondition::NotModified => {
            let mut answer = LocalReply::new(StatusCode::NOT_MODIFIED);
            *answer.head.headers_mut() = headers;
            return Err(answer);
        }
        Precondition::Failed => return Err(LocalReply::new(StatusCode::PRECONDITION_FAILED)),
        Precondition::Unsatisfiable => {
            let mut answer = LocalReply::new(StatusCode::RANGE_NOT_SATISFIABLE);
            answer
                .head
                .headers_mut()
                .extend(format!("bytes */{length}").parse().map(|it| (CONTENT_RANGE, it)));
            return Err(answer);
        }
    };
    let fixed =
        [(CONTENT_TYPE, media_type), (ACCEPT_RANGES, "bytes"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    headers.extend(
        fixed
            .into_iter()
            .chain(encoding.map(|coding| (CONTENT_ENCODING, coding)))
            .map(|(name, value)| (name, HeaderValue::from_static(value))),
    );
    headers.extend([
        (LAST_MODIFIED, http_date(modified)),
        (CONTENT_LENGTH, (range.end - range.start).into()),
    ]);
    let mut head = Response::new(());
    let range = if visit.head.method() == Method::HEAD { 0..0 } else { range };
    (*head.status_mut(), *head.headers_mut()) = (status, headers);
    range.is_empty().then(|| head.extensions_mut().insert(NoBody));
    Ok((head, FileBody::new(file, range, visit.permit.budget(), &visit.meta.site.counters)))
}

/// The second and nanosecond at which a file got its content. Nix, Bazel and npm give every file
/// one time long ago, with which a new version of the same length would have the old one's `ETag`.
fn modified_at(metadata: &Metadata) -> (i64, i64) {
    match metadata.mtime() {
        ..MIN_REAL_MTIME => (metadata.ctime(), metadata.ctime_nsec()),
        seconds => (seconds, metadata.mtime_nsec()),
    }
}

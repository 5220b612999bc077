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

use body::Body;
use farspan_config::Files;
use farspan_flow::{End, Terms, carry_stream, descriptors, ending_for};
use farspan_model::{Ending, Party, Reason};
use farspan_sys::file::Disk;
use farspan_transport::http::{Bodiless, Reply};
use farspan_wire::location::Prefix;
use farspan_wire::preconditions::{self, Outcome, Validators};
use http::header::*;
use http::{Method, Response, StatusCode};
use lookup::{Found, Wanted, is_absent};
use percent_encoding::percent_decode_str;
use precompressed::{Coding, Comparisons, Opened};

use super::answer::{Answer, http_date};
use super::request::Visit;

/// The start of 1990. A time of modification before it is one that a build tool has made up.
const PLACEHOLDER_TIMES: i64 = 631_152_000;

/// A route with `files`.
pub(super) struct Folder {
    plan: Arc<Files>,
    /// The plan's secrets that are inside the folder, each as `./NAME`.
    secrets: Vec<PathBuf>,
    comparisons: Comparisons,
}

impl Folder {
    pub fn new(plan: &Arc<Files>) -> Self {
        let roots = spellings(&plan.root);
        let mut secrets = Vec::new();
        for secret in plan.secrets.iter().flat_map(|path| spellings(path)) {
            let inside = roots.iter().filter_map(|root| secret.strip_prefix(root).ok());
            secrets.extend(inside.map(|name| Path::new(".").join(name)));
        }
        secrets.sort();
        secrets.dedup();
        Self { plan: plan.clone(), secrets, comparisons: Comparisons::default() }
    }
}

/// `path` as it is written, with the links and `..` of its folder resolved, and wholly resolved.
fn spellings(path: &Path) -> Vec<PathBuf> {
    let in_real_folder = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    [Some(path.into()), in_real_folder(), path.canonicalize().ok()].into_iter().flatten().collect()
}

/// `path` is the request's, below that of the route.
pub(super) async fn serve(
    visit: &Visit,
    reply: Reply,
    folder: &Arc<Folder>,
    (route, path): (&Prefix, &str),
) {
    let found = async {
        let found = find(visit, wanted(visit, folder, path)?).await?;
        visit.authenticate_as(|| route.join(found.plain_name())).await?;
        respond(visit, found)
    };
    let (mut head, body) = match found.await {
        Ok(response) => response,
        Err(answer) => return visit.answer(reply.split(), answer).await,
    };
    let (client, mut responder) = reply.into_message();
    visit.finish(&mut head);
    responder.send(head);
    let site = &visit.arrival.site;
    // A file is always ready, so only a client that has stopped reading is idle.
    let mut terms = Terms {
        idle_timeout: site.service.common.idle_timeout.or(Some(site.plan.timeout)),
        ends_with_target: true,
        ..Terms::default()
    };
    // A file refuses nobody.
    let _ = carry_stream(&visit.permit, [&client, &End::Boxed(Box::new(body))], &mut terms, &|| {})
        .await;
    if let Some(Ending { reason: Reason::Finished, by, .. }) = &mut visit.permit.record().ending {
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

fn wanted(visit: &Visit, folder: &Arc<Folder>, path: &str) -> Result<Wanted, Box<Answer>> {
    if ![Method::GET, Method::HEAD].contains(visit.head.method()) {
        return Err(Answer::new(StatusCode::METHOD_NOT_ALLOWED)
            .with(ALLOW, HeaderValue::from_static("GET, HEAD")));
    }
    let mut inside = PathBuf::from(".");
    for (depth, segment) in path.split('/').filter(|segment| !segment.is_empty()).enumerate() {
        let name: Vec<_> = percent_decode_str(segment).collect();
        let is_hidden = name.starts_with(b".")
            && !folder.plan.shows_dotfiles
            && (depth, segment) != (0, ".well-known");
        if is_hidden || name.contains(&b'/') {
            return Err(Answer::new(StatusCode::NOT_FOUND));
        }
        inside.push(OsStr::from_bytes(&name));
    }
    if folder.secrets.contains(&inside) {
        return Err(Answer::new(StatusCode::NOT_FOUND));
    }
    let codings = Coding::ALL.map(|it| preconditions::accepts(visit.head.headers(), it.name()));
    Ok(Wanted {
        folder: folder.clone(),
        path: inside,
        is_folder: path.ends_with('/') || path.is_empty() && visit.asks_for_folder(),
        codings,
    })
}

async fn find(visit: &Visit, wanted: Wanted) -> Result<Found, Box<Answer>> {
    let outcome = match wanted.find(Disk::Avoid) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            tokio::task::spawn_blocking(move || wanted.find(Disk::Await))
                .await
                .unwrap_or_else(|error| Err(error.into()))
        }
        outcome => outcome,
    };
    let outcome = outcome.and_then(|found| descriptors::admit(&found.opened.file).map(|()| found));
    outcome.map_err(|error| match error.kind() {
        ErrorKind::IsADirectory => {
            Answer::redirect(StatusCode::PERMANENT_REDIRECT, &visit.location("/"))
        }
        ErrorKind::PermissionDenied => Answer::new(StatusCode::FORBIDDEN),
        _ if is_absent(&error) => Answer::new(StatusCode::NOT_FOUND),
        _ => Ending::because(
            ending_for(&error, Party::Node),
            format_args!("cannot open the file: {error}"),
        )
        .into(),
    })
}

fn respond(
    visit: &Visit,
    Found { opened: Opened { file, metadata }, media_type, varies, coding, .. }: Found,
) -> Result<(Response<()>, Body), Box<Answer>> {
    // A time to come is not one that the file was changed at (RFC 9110 §8.8.2.1).
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let (seconds, nanoseconds) = modified_at(&metadata);
    let modified = SystemTime::UNIX_EPOCH + Duration::from_secs((seconds.max(0) as u64).min(now));
    let length = metadata.len();
    let tag = format!("\"{seconds:x}.{nanoseconds:x}-{length:x}{}\"", coding.unwrap_or_default());
    let (mut headers, mut status) = (HeaderMap::with_capacity(10), StatusCode::OK);
    headers.extend(tag.parse().map(|tag| (ETAG, tag)));
    headers.extend(varies.then_some((VARY, HeaderValue::from_static("Accept-Encoding"))));
    let range = match preconditions::judge(
        visit.head.headers(),
        &Validators { tag: &tag, modified, length },
    ) {
        Outcome::Part(range) if visit.head.method() == Method::GET => {
            headers.extend(
                format!("bytes {}-{}/{length}", range.start, range.end - 1)
                    .parse()
                    .map(|it| (CONTENT_RANGE, it)),
            );
            status = StatusCode::PARTIAL_CONTENT;
            range
        }
        // A range means nothing to a HEAD (RFC 9110 §14.2).
        Outcome::Unsatisfiable if visit.head.method() == Method::HEAD => 0..length,
        Outcome::Whole | Outcome::Part(_) => 0..length,
        Outcome::NotModified => {
            let mut answer = Answer::new(StatusCode::NOT_MODIFIED);
            *answer.head.headers_mut() = headers;
            return Err(answer);
        }
        Outcome::Failed => return Err(Answer::new(StatusCode::PRECONDITION_FAILED)),
        Outcome::Unsatisfiable => {
            let mut answer = Answer::new(StatusCode::RANGE_NOT_SATISFIABLE);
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
            .chain(coding.map(|coding| (CONTENT_ENCODING, coding)))
            .map(|(name, value)| (name, HeaderValue::from_static(value))),
    );
    headers.extend([
        (LAST_MODIFIED, http_date(modified)),
        (CONTENT_LENGTH, (range.end - range.start).into()),
    ]);
    let (mut head, range) =
        (Response::new(()), if visit.head.method() == Method::HEAD { 0..0 } else { range });
    (*head.status_mut(), *head.headers_mut()) = (status, headers);
    range.is_empty().then(|| head.extensions_mut().insert(Bodiless));
    Ok((head, Body::new(file, range, visit.permit.budget(), &visit.arrival.site.counters)))
}

/// The second and nanosecond at which a file got its content. Nix, Bazel and npm give every file
/// one time long ago, with which a new version of the same length would have the old one's `ETag`.
fn modified_at(metadata: &Metadata) -> (i64, i64) {
    match metadata.mtime() {
        ..PLACEHOLDER_TIMES => (metadata.ctime(), metadata.ctime_nsec()),
        seconds => (seconds, metadata.mtime_nsec()),
    }
}

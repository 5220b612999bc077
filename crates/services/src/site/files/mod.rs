//! Answering from a folder. The kernel keeps every lookup beneath it, and whatever would wait for a
//! disk is done on another thread.

mod body;

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use body::Body;
use farspan_config::Files;
use farspan_flow::{End, Terms, carry_stream, ending_for};
use farspan_model::{Ending, Party, Reason};
use farspan_sys::Errno;
use farspan_sys::file::{Disk, Root};
use farspan_transport::http::{Bodiless, Reply};
use farspan_wire::location::Prefix;
use farspan_wire::preconditions::{self, Outcome, Validators};
use http::header::*;
use http::{Method, Response, StatusCode};
use percent_encoding::percent_decode_str;

use super::answer::{Answer, http_date};
use super::request::Visit;

/// In order of preference, each with the ending of its files.
const CODINGS: [(&str, &str); 3] = [("br", ".br"), ("zstd", ".zst"), ("gzip", ".gz")];

/// A sibling that is older than its file by more seconds than this was made from an earlier one.
const SAME_BUILD: i64 = 10;

/// What a request asks of a folder.
struct Wanted {
    files: Arc<Files>,
    path: PathBuf,
    is_folder: bool,
    /// Whether the client takes each of [`CODINGS`].
    codings: [bool; CODINGS.len()],
}

struct Found {
    path: PathBuf,
    file: File,
    metadata: Metadata,
    media_type: &'static str,
    /// Whether there may be other codings of it, and the one that this is.
    varies: bool,
    coding: Option<&'static str>,
}

/// `path` is the request's, below that of the route.
pub(super) async fn serve(
    visit: &Visit,
    reply: Reply,
    files: &Arc<Files>,
    (route, path): (&Prefix, &str),
) {
    let found = async {
        let found = find(visit, wanted(visit, files, path)?).await?;
        visit.authenticate_as(|| route.join(found.plain_name()))?;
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

fn wanted(visit: &Visit, files: &Arc<Files>, path: &str) -> Result<Wanted, Box<Answer>> {
    if ![Method::GET, Method::HEAD].contains(visit.head.method()) {
        return Err(Answer::new(StatusCode::METHOD_NOT_ALLOWED)
            .with(ALLOW, HeaderValue::from_static("GET, HEAD")));
    }
    let mut inside = PathBuf::from(".");
    for (depth, segment) in path.split('/').filter(|segment| !segment.is_empty()).enumerate() {
        let name: Vec<_> = percent_decode_str(segment).collect();
        let is_hidden = name.starts_with(b".")
            && !files.shows_dotfiles
            && (depth, segment) != (0, ".well-known");
        if is_hidden || name.contains(&b'/') {
            return Err(Answer::new(StatusCode::NOT_FOUND));
        }
        inside.push(OsStr::from_bytes(&name));
    }
    let codings = CODINGS.map(|(coding, _)| preconditions::accepts(visit.head.headers(), coding));
    Ok(Wanted {
        files: files.clone(),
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
    Found { file, metadata, media_type, varies, coding, .. }: Found,
) -> Result<(Response<()>, Body), Box<Answer>> {
    // A time to come is not one that the file was changed at (RFC 9110 §8.8.2.1).
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let (length, modified) = (
        metadata.len(),
        SystemTime::UNIX_EPOCH + Duration::from_secs((metadata.mtime().max(0) as u64).min(now)),
    );
    let tag = format!(
        "\"{:x}.{:x}-{length:x}{}\"",
        metadata.mtime(),
        metadata.mtime_nsec(),
        coding.unwrap_or_default()
    );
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

impl Found {
    /// Its path in the folder, or that of the file which it is a compressed sibling of.
    fn plain_name(&self) -> &[u8] {
        let name = self.path.strip_prefix(".").unwrap_or(&self.path).as_os_str().as_bytes();
        CODINGS.iter().find_map(|(_, ending)| name.strip_suffix(ending.as_bytes())).unwrap_or(name)
    }
}

impl Wanted {
    /// A folder that was asked for without its slash is an error of that kind.
    fn find(&self, disk: Disk) -> io::Result<Found> {
        // For each request, since a deployment may swap the folder or a link to it.
        let root = Root::open(&self.files.root, disk)?;
        let index =
            self.files.index.iter().filter(|_| self.is_folder).map(|name| self.path.join(name));
        // A script or a picture that is missing must not be answered with a page.
        let fallback = self
            .files
            .fallback
            .clone()
            .filter(|_| self.is_folder || self.path.extension().is_none());
        for path in
            (!self.is_folder).then(|| self.path.clone()).into_iter().chain(index).chain(fallback)
        {
            match open(&root, &path)? {
                Some((_, metadata)) if metadata.is_dir() && path == self.path => {
                    return Err(ErrorKind::IsADirectory.into());
                }
                Some((file, metadata)) if metadata.is_file() => {
                    return self.choose_coding(&root, path, file, metadata);
                }
                _ => {}
            }
        }
        Err(ErrorKind::NotFound.into())
    }

    fn choose_coding(
        &self,
        root: &Root<'_>,
        path: PathBuf,
        file: File,
        metadata: Metadata,
    ) -> io::Result<Found> {
        let media_type = media_type(&path);
        let is_packed =
            ["video/", "audio/", "image/"].iter().any(|kind| media_type.starts_with(kind))
                && media_type != "image/svg+xml";
        let found = Found {
            path,
            file,
            metadata,
            media_type,
            varies: self.files.is_precompressed && !is_packed,
            coding: None,
        };
        for ((coding, ending), _) in
            CODINGS.into_iter().zip(self.codings).filter(|it| it.1 && found.varies)
        {
            let sibling = OsString::from_iter([found.path.as_os_str(), ending.as_ref()]);
            match open(root, sibling.as_ref()) {
                Ok(Some((file, metadata)))
                    if metadata.is_file()
                        && metadata.mtime().saturating_add(SAME_BUILD)
                            >= found.metadata.mtime() =>
                {
                    return Ok(Found { file, metadata, coding: Some(coding), ..found });
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(error),
                _ => {}
            }
        }
        Ok(found)
    }
}

fn open(root: &Root<'_>, path: &Path) -> io::Result<Option<(File, Metadata)>> {
    match root.file(path).and_then(|file| Ok((file.metadata()?, file))) {
        Err(error) if is_absent(&error) => Ok(None),
        outcome => outcome.map(|(metadata, file)| Some((file, metadata))),
    }
}

/// A link that leads out of the folder counts as that too.
fn is_absent(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound
        || matches!(
            Errno::from_io_error(error),
            Some(Errno::NOTDIR | Errno::XDEV | Errno::LOOP | Errno::NAMETOOLONG | Errno::NXIO)
        )
}

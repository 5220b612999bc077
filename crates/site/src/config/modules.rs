//! Parses a site's `modules`. Each has the keys of a filter, and one key that says what it does.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use farspan_config::keys::{secret, user_name};
use farspan_config::reader::{Result, Table, Value};
use farspan_http::proto::h1::CONNECTION_HEADERS;
use farspan_http::proto::path::RequestPath;
use farspan_model::ParseError;
use farspan_model::units::parse_rate;
use http::{HeaderName, HeaderValue, Method, StatusCode, Uri};

use super::{HeaderEdits, ModuleConfig, ModuleKind, RequestFilter, site};

const FILTER_KEYS: [&str; 3] = ["path", "hosts", "methods"];
const KINDS: [&str; 7] = [
    "redirect",
    "rewrite",
    "rate_limit",
    "auth",
    "request_headers",
    "response_headers",
    "error_page",
];
const REDIRECTS: [u16; 5] = [301, 302, 303, 307, 308];
const COMMON_METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

pub(super) fn module(value: Value<'_>, folder: &Path) -> Result<ModuleConfig> {
    let table = value.table("a module", &[&FILTER_KEYS[..], &KINDS, &["status"]].concat())?;
    let kinds: Vec<_> =
        KINDS.into_iter().filter_map(|kind| Some((kind, table.get(kind)?))).collect();
    let [(kind, setting)] = kinds[..] else {
        return Err(value.error(
            "a module does exactly one thing",
            format!("give it one of {}", KINDS.join(", ")),
        ));
    };
    if !["redirect", "error_page"].contains(&kind) {
        table.forbid("status", "is for `redirect` and `error_page`", "remove it")?;
    }
    let kind = match kind {
        "redirect" => ModuleKind::Redirect {
            to: setting.parse_with(destination)?,
            status: table
                .optional("status", |value| {
                    status(value, |code| REDIRECTS.contains(&code), "301, 302, 303, 307 or 308")
                })?
                .unwrap_or(StatusCode::TEMPORARY_REDIRECT),
        },
        "rewrite" => ModuleKind::Rewrite {
            to: site::path(setting).and_then(|_| setting.text())?.trim().into(),
        },
        "rate_limit" => ModuleKind::RateLimit(setting.parse_with(parse_rate)?),
        "auth" => auth(setting, folder)?,
        "request_headers" => ModuleKind::RequestHeaders(edits(setting, "`request_headers`")?),
        "response_headers" => ModuleKind::ResponseHeaders(edits(setting, "`response_headers`")?),
        _ => ModuleKind::ErrorPage {
            statuses: table.nonempty_list("status", |value| {
                status(value, |code| code >= 400, "one from 400 to 599")
            })?,
            file: setting.path(folder)?,
        },
    };
    let filter = filter(&table)?;
    let is_for_responses =
        matches!(kind, ModuleKind::ResponseHeaders(_) | ModuleKind::ErrorPage { .. });
    if filter.methods == [Method::TRACE] && !is_for_responses {
        table.forbid(
            "methods",
            "has only TRACE, which a site refuses first",
            "remove the module",
        )?;
    }
    Ok(ModuleConfig { filter, kind })
}

fn filter(table: &Table<'_>) -> Result<RequestFilter> {
    let mut methods = table.nonempty_list("methods", |value| value.parse_with(method))?;
    // A HEAD would otherwise bypass a module for GET, and reveal the same headers.
    methods.extend(methods.contains(&Method::GET).then_some(Method::HEAD));
    Ok(RequestFilter {
        path: table.optional("path", site::path)?.unwrap_or_default(),
        hosts: table.nonempty_list("hosts", Value::parse)?,
        methods,
    })
}

/// An application may have methods of its own, so only what looks like a slip is refused.
fn method(text: &str) -> std::result::Result<Method, ParseError> {
    let name = text.to_ascii_uppercase();
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    let meant = COMMON_METHODS.into_iter().find(|common| {
        name.starts_with(&common[..1]) && strsim::damerau_levenshtein(common, &name) == 1
    });
    let hint = match (&*name, meant) {
        ("*" | "ALL" | "ANY", _) => "leave `methods` out to match every method".into(),
        ("CONNECT", _) => "a site has no tunnels, and a WebSocket counts as \"GET\"".into(),
        (_, Some(meant)) => format!("did you mean \"{meant}\"?"),
        _ => match name.parse() {
            Ok(method) if is_plain => return Ok(method),
            _ => "write it like \"POST\", or [\"GET\", \"POST\"] for several".into(),
        },
    };
    Err(ParseError::new(format!("{text:?} is not a method of a site's requests"), hint))
}

fn status(value: Value<'_>, is_valid: fn(u16) -> bool, expected: &str) -> Result<StatusCode> {
    let code = Some(value.count(599)? as u16).filter(|&code| is_valid(code));
    code.and_then(|code| code.try_into().ok()).ok_or_else(|| {
        value.error("this status does not suit the module", format!("write {expected}"))
    })
}

fn destination(text: &str) -> std::result::Result<String, ParseError> {
    let is_url = ["http://", "https://"].iter().any(|scheme| text.starts_with(scheme));
    match text.is_ascii()
        && text.parse::<Uri>().is_ok()
        && (is_url || RequestPath::new(text).is_ok() && !text.starts_with("//"))
    {
        true => Ok(text.into()),
        false => Err(ParseError::new(
            format!("{text:?} is neither a path nor a URL"),
            "write it like \"/new\" or \"https://example.com/new\", in ASCII",
        )),
    }
}

fn auth(value: Value<'_>, folder: &Path) -> Result<ModuleKind> {
    let table = value.table("`auth`", &["users", "realm"])?;
    let mut names = HashSet::new();
    let users = table.nonempty_list("users", |value| {
        let table = value.table("a user", &["name", "secret"])?;
        Ok((
            user_name(table.require("name", "ops")?, &mut names)?,
            secret(table.require("secret", "a long random text")?, folder)?,
        ))
    })?;
    if users.is_empty() {
        return Err(value.error(
            "`auth` needs `users`",
            "add users = [{ name = \"ops\", secret = { file = \"ops.secret\" } }]",
        ));
    }
    let realm = table.optional("realm", Value::text)?.unwrap_or("farspan".into());
    match format!("Basic realm=\"{realm}\", charset=\"UTF-8\"").parse() {
        Ok(challenge) if !realm.contains(['"', '\\']) => Ok(ModuleKind::Auth { challenge, users }),
        _ => Err(value.error(
            "the `realm` is not plain text",
            "leave out quotes, backslashes and line breaks",
        )),
    }
}

fn edits(value: Value<'_>, name: &str) -> Result<Arc<HeaderEdits>> {
    let table = value.table(name, &["remove", "set", "add"])?;
    let field = |name: &str, value: Value<'_>| {
        let name = header(name).map_err(|error| value.error(error.problem, error.hint))?;
        let text = HeaderValue::from_bytes(value.text()?.trim().as_bytes());
        let hint = "leave out line breaks and other control characters";
        Ok((name, text.map_err(|_| value.error("a header cannot have this value", hint))?))
    };
    let fields = |key| {
        Ok(table
            .optional(key, |all| all.pairs("{ Cache-Control = \"no-store\" }", field))?
            .unwrap_or_default())
    };
    Ok(Arc::new(HeaderEdits {
        remove: table.list("remove", |value| value.parse_with(header))?,
        set: fields("set")?,
        add: fields("add")?,
    }))
}

fn header(name: &str) -> std::result::Result<HeaderName, ParseError> {
    let Ok(name) = name.parse::<HeaderName>() else {
        let hint = "write it like Cache-Control, with no colon";
        return Err(ParseError::new("this is not the name of a header", hint));
    };
    if CONNECTION_HEADERS.contains(&name.as_str()) || name == "content-length" || name == "te" {
        let problem = format!("{name} says how a message is carried");
        return Err(ParseError::new(problem, "leave it to the site"));
    }
    Ok(name)
}

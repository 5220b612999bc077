//! The `Domain` attribute of `Set-Cookie`, read as a browser reads it (RFC 6265 §5.2).

/// Removes each `Domain` that is not among `allowed`, or returns `None` if there is no such
/// attribute. A cookie with no `Domain` goes back only to the host that has set it.
pub fn restrict_domain(set_cookie: &[u8], allowed: &[impl AsRef<str>]) -> Option<Vec<u8>> {
    let is_allowed = |domain: &[u8]| {
        allowed.iter().any(|name| domain.eq_ignore_ascii_case(name.as_ref().as_bytes()))
    };
    let is_kept = |attribute: &&[u8]| domain(attribute).is_none_or(is_allowed);
    let mut attributes = set_cookie.split(|&byte| byte == b';');
    let name_and_value = attributes.next()?;
    if attributes.clone().all(|attribute| is_kept(&attribute)) {
        return None;
    }
    let kept: Vec<_> = [name_and_value].into_iter().chain(attributes.filter(is_kept)).collect();
    Some(kept.join(&b';'))
}

fn domain(attribute: &[u8]) -> Option<&[u8]> {
    let (name, value) = attribute.split_at(attribute.iter().position(|&byte| byte == b'=')?);
    let value = value[1..].trim_ascii();
    let is_domain = name.trim_ascii().eq_ignore_ascii_case(b"domain");
    is_domain.then_some(value.strip_prefix(b".").unwrap_or(value))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn each_spelling_of_another_domain_is_removed_and_the_rest_stays() {
        for (sent, restricted) in [
            ("a=b; Domain=test; Path=/", Some("a=b; Path=/")),
            ("a=b;\tdOMAIN = .test ", Some("a=b")),
            ("a=b; Domain=a.test; Domain=test", Some("a=b; Domain=a.test")),
            ("a=b; Domain=..a.test", Some("a=b")),
            ("a=b; Domain=.A.test; Secure", None),
            ("domain=test; Path=/domain=test", None),
        ] {
            let outcome = restrict_domain(sent.as_bytes(), &["a.test"]);
            assert_eq!(outcome.as_deref(), restricted.map(str::as_bytes), "{sent}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn removing_a_domain_never_forms_another(sent in "a=b(;| |=|[dD]omain|; Domain=|test){0,12}") {
            let restricted = restrict_domain(sent.as_bytes(), &["a.test"]).unwrap_or(sent.into());
            prop_assert!(restricted.starts_with(b"a=b"));
            prop_assert!(!String::from_utf8_lossy(&restricted).replace(' ', "").to_lowercase().contains(";domain=t"));
        }
    }
}

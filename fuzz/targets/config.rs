//! Any text loads or is refused, as a file or as a secret, and no error can steer a terminal.

#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| {
    let path = "/nowhere/farspan.toml".as_ref();
    farspan_node::config::revision::RevisionSummary::of(text);
    let secret = farspan_config::Secret::Inline(text.into());
    let errors = [
        farspan_node::config::parse(text, path).err(),
        farspan_node::config::revision::check(text, path).err(),
        secret.reveal("it", str::parse::<String>).err(),
        secret.reveal_for_user("ana", str::to_owned, str::parse).err(),
    ];
    for error in errors.into_iter().flatten() {
        assert!(!error.to_string().contains('\u{1b}'));
    }
});

//! `docs/architecture.md` stays true as the code moves.

use std::path::Path;

#[test]
fn every_file_and_function_that_the_architecture_names_exists() {
    let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let page = std::fs::read_to_string(crates.join("../docs/architecture.md")).unwrap();
    // Code and prose alternate between backticks. A function follows its file after one space.
    let pieces: Vec<_> = page.split('`').collect();
    let mut checked = 0;
    for window in pieces[1..].windows(3).step_by(2) {
        let Some((name, file)) = window[0].split_once('/') else { continue };
        if file.ends_with(".rs") && name != "crates" {
            let source = std::fs::read_to_string(crates.join(name).join("src").join(file));
            let source = source.expect(window[0]);
            let function = format!("fn {}", window[2]);
            assert!(window[1] != " " || source.contains(&function), "{window:?}");
            checked += 1;
        }
    }
    assert!(checked > 30);
}

//! Each version of the stored formats opens whole. `tests/fixtures` has a node's folder for each.

use std::path::Path;

use crate::support::*;

#[lab::test]
fn a_folder_of_version_1_opens_whole() {
    assert_opens_whole(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/version-1"));
}

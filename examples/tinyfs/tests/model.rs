//! tinyfs against the reference model.
#![cfg(test)]

use wappa_testkit::model::Rig;

#[test]
fn behaves_like_the_model() {
    Rig::new(&tinyfs::FILE_SYSTEM).test(10);
}

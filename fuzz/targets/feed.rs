//! A block list reads the same in any pieces, and no line of it blocks every address.

#![no_main]

use farspan_shield::proto::feed::FeedParser;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [whole, pieces] = [usize::MAX, 3].map(|size| {
        let mut feed = FeedParser::default();
        let mut all = Vec::new();
        input.chunks(size).for_each(|bytes| feed.push(bytes, &mut |item| all.push(item)));
        feed.finish(&mut |item| all.push(item));
        all
    });
    assert_eq!(whole, pieces);
    for item in whole {
        match item {
            Ok(prefix) => assert!(prefix.prefix_len() > 0 && prefix == prefix.trunc()),
            Err(bad) => assert!(!bad.to_string().contains(char::is_control)),
        }
    }
});

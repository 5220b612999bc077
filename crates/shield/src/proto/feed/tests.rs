use super::*;

fn read(text: &[u8], piece: usize) -> String {
    let mut feed = FeedParser::default();
    let mut all = Vec::new();
    let mut take = |item: Result<IpNet, BadLine>| {
        all.push(item.map_or_else(|bad| format!("!{}", bad.number), |prefix| prefix.to_string()))
    };
    text.chunks(piece).for_each(|bytes| feed.push(bytes, &mut take));
    feed.finish(&mut take);
    all.join(" ")
}

#[test]
fn each_form_of_line_gives_its_prefixes() {
    for (line, expected) in [
        ("192.0.2.1", "192.0.2.1/32"),
        ("  192.0.2.0/24 ; SBL1", "192.0.2.0/24"),
        ("192.0.2.9/24# sloppy", "192.0.2.0/24"),
        ("192.0.2.0/255.255.255.128", "192.0.2.0/25"),
        ("192.000.002.010\t7", "192.0.2.10/32"),
        ("192.0.2.1:8080", "192.0.2.1/32"),
        ("192.0.2.1 - scanner", "192.0.2.1/32"),
        ("192.0.2.1-192.0.2.3", "192.0.2.1/32 192.0.2.2/31"),
        ("192.0.2.0 – 192.0.2.3 , 000 , name", "192.0.2.0/30"),
        ("192.0.2.0\t192.0.3.255\t23", "192.0.2.0/23"),
        ("192.0.2.0,255.255.255.0", "192.0.2.0/24"),
        ("192.0.2.16,192.0.2.31,NL", "192.0.2.16/28"),
        ("192.0.2.0 192.0.3.255 192.0.2.7", "192.0.2.0/32 192.0.3.255/32 192.0.2.7/32"),
        ("192.0.2.7, 192.0.2.0, 192.0.3.255", "192.0.2.7/32 192.0.2.0/32 192.0.3.255/32"),
        ("[\"192.0.2.0\", \"192.0.3.255\"]", "192.0.2.0/32 192.0.3.255/32"),
        ("2001:db8:: 2001:db8::ffff", "2001:db8::/112"),
        ("192.0.2.0 255.255.255.0", "192.0.2.0/24"),
        ("192.0.2.0 / 24", "192.0.2.0/24"),
        ("192.0.2.0 to 192.0.2.7", "192.0.2.0/29"),
        ("bot;192.0.2.1;7", "192.0.2.1/32"),
        ("; 192.0.2.1", ""),
        ("{\"cidr\":\"192.0.2.0/24\",\"sblid\":\"SBL1\"}", "192.0.2.0/24"),
        ("ExitNode 00AB\nExitAddress 192.0.2.1 2026-01-31 09:30:00", "192.0.2.1/32"),
        ("\"2026-01-31 09:30:00\",\"192.0.2.1\",\"443\"", "192.0.2.1/32"),
        ("2001:DB8::/32", "2001:db8::/32"),
        ("[2001:db8::1]:443", "2001:db8::1/128"),
        ("2001:db8::-2001:db8::ff", "2001:db8::/120"),
        ("::ffff:192.0.2.0/120", "192.0.2.0/24"),
    ] {
        assert_eq!(read(line.as_bytes(), 100), expected, "{line}");
    }
}

#[test]
fn every_entry_of_a_line_counts() {
    for gap in [",", ", ", " ", "\t", ";", "; ", " | ", "\",\"", "\u{a0}"] {
        for (entries, expected) in [
            (["192.0.2.0/24", "198.51.100.0/24"], "192.0.2.0/24 198.51.100.0/24"),
            (["192.0.2.1", "198.51.100.1"], "192.0.2.1/32 198.51.100.1/32"),
            (["192.0.2.0", "192.0.2.255/32"], "192.0.2.0/32 192.0.2.255/32"),
            (["[2001:db8::1]:443", "192.0.2.4-192.0.2.5"], "2001:db8::1/128 192.0.2.4/31"),
        ] {
            for remark in ["", ",", " # 203.0.113.1", " ; SBL1", " - scanners"] {
                let line = entries.join(gap) + remark;
                assert_eq!(read(line.as_bytes(), 100), expected, "{line}");
            }
        }
    }
    for (line, expected) in [
        ("[\"192.0.2.0/24\", \"2001:db8::/32\"]", "192.0.2.0/24 2001:db8::/32"),
        ("[\n  \"192.0.2.1\",\n  \"192.0.2.2\"\n]", "192.0.2.1/32 192.0.2.2/32"),
        ("192.0.2.1, 192.0.2.300, 192.0.2.3", "192.0.2.1/32 !1 192.0.2.3/32"),
        ("bots,\"192.0.2.0/24, 198.51.100.0/24\",7", "192.0.2.0/24 198.51.100.0/24"),
    ] {
        assert_eq!(read(line.as_bytes(), 100), expected, "{line}");
    }
}

#[test]
fn an_address_that_does_not_count_is_reported() {
    for line in [
        "source,victim\n192.0.2.1,198.51.100.1",
        "\n2026-01-31,192.0.2.1,198.51.100.1",
        "\n192.0.2.1,198.51.100.1,443",
        "\n192.0.2.1,NL,198.51.100.0/24",
        "\n192.0.2.1 and 198.51.100.1",
        "\n192.0.2.1 ; 198.51.100.1",
        "\ndeny 198.51.100.1, 192.0.2.1",
    ] {
        assert_eq!(read(line.as_bytes(), 100), "192.0.2.1/32 !2", "{line}");
    }
}

#[test]
fn a_table_is_known_by_its_header_under_a_title_too() {
    let text = "Attacks\n,\nsrc.ip,dst.ip\n192.0.2.1,198.51.100.1";
    assert_eq!(read(text.as_bytes(), 100), "!3 192.0.2.1/32 !4");
}

#[test]
fn a_long_line_counts_whole_or_not_at_all() {
    let prefixes: Vec<_> =
        (0..5000).map(|index| format!("10.{}.{}.0/24", index / 256, index % 256)).collect();
    assert_eq!(read(prefixes.join(",").as_bytes(), 4096), prefixes.join(" "));
    let too_long = "192.0.2.1,".repeat(MAX_LINE / 10 + 1) + "\n192.0.2.2";
    assert_eq!(read(too_long.as_bytes(), 4096), "!1 192.0.2.2/32");
}

#[test]
fn doubtful_lines_are_reported_and_block_nothing() {
    for line in [
        "192.0.2",
        "192.0.2.256,192.0.2.1",
        "192.0.2.0/33",
        "192.0.2.0/12",
        "192.0.0.0/2",
        "0.0.0.0/0",
        "::/0",
        "0.0.0.0-255.255.255.255",
        "192.0.2.9-192.0.2.1",
        "192.0.2.1-",
        "192.0.2.1-9",
        "192.0.2.1-::1",
        "too many requests from 192.0.2.1",
        "<html>",
    ] {
        assert_eq!(read(format!("#\n\n{line}").as_bytes(), 100), "!3", "{line}");
    }
}

#[test]
fn encodings_line_ends_and_pieces_make_no_difference() {
    for end in ["\n", "\r\n", "\r"] {
        let text = ["\u{feff}ip,remark", "192.0.2.1,café", "", "what", "2001:db8::1"].join(end);
        let [little, big] = [u16::to_le_bytes, u16::to_be_bytes]
            .map(|bytes| text.encode_utf16().flat_map(bytes).collect());
        for bytes in [text.into_bytes(), little, big] {
            (1..9).for_each(|piece| {
                assert_eq!(read(&bytes, piece), "192.0.2.1/32 !4 2001:db8::1/128")
            });
        }
    }
}

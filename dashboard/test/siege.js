// What /api/shield answers on a node that is under attack and has all the bans that it may.

/** `text` stands wherever a client, a file or another node chooses the words. */
export function siege(text) {
  const rule = (id, seconds, rest) => ({
    id: id.toString(16).padStart(8, "0"),
    node: "ams",
    enforced: true,
    matched: 0,
    expires: new Date(Date.now() + seconds * 1000).toISOString(),
    ...rest,
  });
  const ban = (_, index) =>
    rule(index, 3600, {
      service: null,
      stage: null,
      signature: { client: `2001:db8:${index.toString(16)}::/48` },
      why: "banned by command on ams",
    });
  const rules = [
    rule(0x5c1f09a2, 58, {
      service: "web",
      stage: "hello",
      signature: { ja4: "t13d1516h2_8daaf6152771_e5627efa2ab1", sni: text },
      matched: 48_211,
      why: "2140 TLS handshakes a second, where 35.2 are usual; it matched 98% of them, and 0.0% in peacetime",
    }),
    rule(0xd47be380, 41, {
      node: "fra",
      service: "game",
      stage: "first_datagram",
      signature: { size: 512, lead: "17 00 ?? 2a" },
      enforced: false,
      why: text,
    }),
    ...Array.from({ length: 10_000 }, ban),
  ];
  const service = (name, rest) => ({
    name,
    overloaded: false,
    enforced_rules: 0,
    watched_rules: 0,
    anomaly: null,
    ...rest,
  });
  const list = (file, rest) => ({ file, bad_lines: 0, warnings: [], error: null, ...rest });
  const moved = [
    { feature: "silent_target_share", usual: 0.02, now: 0.91 },
    { feature: "log10_bytes_down", usual: 4.3, now: 0.4 },
  ];
  const status = {
    mode: "enforce",
    listed: 5120,
    lists: [
      list("/etc/farspan/drop.txt", { prefixes: 1_250_000, error: "it does not exist" }),
      list("/etc/farspan/own.csv", { prefixes: 1, bad_lines: 12, warnings: [`line 3: ${text}`] }),
    ],
    services: [
      service("game", {
        overloaded: true,
        watched_rules: 1,
        anomaly: { score: 31.42, threshold: 8.2, alert: true, moved },
      }),
      service("ssh"),
      service("web", {
        enforced_rules: 1,
        anomaly: { score: 2.08, threshold: 7.7, alert: false, moved: [] },
      }),
    ],
    xdp: {
      interfaces: [
        { name: "eth0", attached: true, error: null },
        { name: "eth1", attached: false, error: "there is no such interface" },
      ],
      dropped: { list: 1_200_000, rule: 90_312, syn_limit: 1 },
    },
    unheard: { syd: text },
  };
  return { status, rules };
}

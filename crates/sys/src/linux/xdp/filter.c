// Drops packets for farspan's own ports before the kernel's stack sees them. A packet that this
// cannot parse with certainty passes, and is checked against the same lists in user space.
//
// `scripts/bpf` builds filter.o from this file. mod.rs fills the maps.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))

// From linux/bpf.h.
enum { XDP_DROP = 1, XDP_PASS = 2 };
enum { HASH = 1, ARRAY = 2, PERCPU_ARRAY = 6, LRU_HASH = 9, LPM_TRIE = 11 };
enum { NO_PREALLOC = 1 };
struct xdp_md { u32 data, data_end; };
struct map { u32 type, key_size, value_size, max_entries, flags; };
static void *(*const lookup)(void *map, const void *key) = (void *)1;
static long (*const update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static u64 (*const nanoseconds)(void) = (void *)5;

enum { TCP = 6, UDP = 17, SYN = 0x02, ACK = 0x10 };
// The scopes of prefixes. Each service has a further scope of its own.
enum { NEVER_BLOCK, BANNED };
enum { BY_LIST, BY_RULE, BY_SYN_LIMIT, CAUSES };

// An IPv4 address takes the first four bytes, and the rest are zero.
struct address { u32 is_v6, words[4]; };
// A wildcard has an address of all zeros.
struct port { struct address address; u16 number; u8 protocol, unused; };
struct prefix { u32 length, scope; struct address address; };
// See TrieNode in crates/shield/src/proto/prefixes.rs.
struct node { u64 first, second, link; };
struct settings { u64 root_bits[2], syn_interval, syn_burst; };

// The loader sets the sizes of the first two maps.
struct map list4 SECTION("maps") = { ARRAY, 4, sizeof(struct node), 1 };
struct map list6 SECTION("maps") = { ARRAY, 4, sizeof(struct node), 1 };
struct map settings SECTION("maps") = { ARRAY, 4, sizeof(struct settings), 1 };
// Maps a port to the scope of its service.
struct map ports SECTION("maps") = { HASH, sizeof(struct port), 4, 1 << 17, NO_PREALLOC };
struct map own_addresses SECTION("maps") = { HASH, sizeof(struct address), 4, 1 << 16, NO_PREALLOC };
// Maps a prefix to the count of packets that it has dropped.
struct map prefixes SECTION("maps") = { LPM_TRIE, sizeof(struct prefix), 8, 1 << 22, NO_PREALLOC };
// Maps a client to the time at which its allowance of SYNs is full again.
struct map syn_clocks SECTION("maps") = { LRU_HASH, sizeof(struct address), 8, 1 << 16 };
struct map drops SECTION("maps") = { PERCPU_ARRAY, 4, 8, CAUSES };

char terms[] SECTION("license") = "Dual MIT/GPL";

INLINE u64 count_ones(u64 bits) {
    bits -= bits >> 1 & 0x5555555555555555;
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
    return ((bits + (bits >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56;
}

INLINE u64 half(const u32 *words) {
    return (u64)__builtin_bswap32(words[0]) << 32 | __builtin_bswap32(words[1]);
}

// Mirrors Trie::walk. A path has at most 21 branches, with a skip before each and after the last.
INLINE int is_listed(const struct address *client, const struct settings *config) {
    void *list = client->is_v6 ? &list6 : &list4;
    u64 high = half(client->words), low = half(client->words + 2);
    u64 depth = client->is_v6 ? config->root_bits[1] : config->root_bits[0];
    u32 at = high >> (64 - depth);
#pragma clang loop unroll(disable)
    for (int step = 0; step < 43; step++) {
        const struct node *node = lookup(list, &at);
        if (!node)
            return 0;
        at = node->link;
        if (node->link >> 63) {
            depth = node->link >> 32 & 0xff;
            u64 above = high ^ node->first, below = low ^ node->second;
            if (depth <= 64 ? above >> (64 - depth) : above | below >> (128 - depth))
                return 0;
            if (!at)
                return 1;
        } else {
            u64 slot = (depth < 64 ? high << depth | low >> (64 - depth) : low << (depth - 64)) >> 58;
            if (!(node->first >> slot & 1))
                return node->second >> slot & 1;
            at += count_ones(node->first & ((1ull << slot) - 1));
            depth += 6;
        }
    }
    return 0;
}

INLINE u64 *covering(struct prefix *key, u32 scope) {
    key->scope = scope;
    return lookup(&prefixes, key);
}

// An IPv6 client is a /64. Two cores may race on a clock, which only lets one more packet through.
INLINE int is_over_syn_limit(struct address client, const struct settings *config) {
    client.words[2] = client.words[3] = 0;
    u64 time = nanoseconds(), *clock = lookup(&syn_clocks, &client);
    u64 next = (clock && *clock > time ? *clock : time) + config->syn_interval;
    if (next > time + config->syn_burst)
        return 1;
    if (clock)
        *clock = next;
    else
        update(&syn_clocks, &client, &next, 0);
    return 0;
}

INLINE const u32 *scope_of(struct port *port) {
    const u32 *scope = lookup(&ports, port);
    if (scope || !lookup(&own_addresses, &port->address))
        return scope;
    __builtin_memset(port->address.words, 0, 16);
    return lookup(&ports, port);
}

#define WORD(at) (*(const u32 *)(at))
#define SHORT(at) __builtin_bswap16(*(const u16 *)(at))

SECTION("xdp") int filter(struct xdp_md *context) {
    const u8 *packet = (void *)(long)context->data + 12, *end = (void *)(long)context->data_end;
#pragma clang loop unroll(full)
    for (int tag = 0; tag < 2; tag++)
        if (packet + 2 <= end && (SHORT(packet) == 0x8100 || SHORT(packet) == 0x88a8))
            packet += 4;
    const u8 *ip = packet + 2, *transport;
    if (ip + 20 > end)
        return XDP_PASS;

    struct port port = {};
    struct prefix client = { 8 * (4 + sizeof(struct address)) };
    if (SHORT(packet) == 0x0800 && (ip[0] & 15) >= 5 && !(SHORT(ip + 6) & 0x1fff)) {
        client.address.words[0] = WORD(ip + 12);
        port.address.words[0] = WORD(ip + 16);
        port.protocol = ip[9];
        transport = ip + 4 * (ip[0] & 15);
    } else if (SHORT(packet) == 0x86dd && ip + 40 <= end) {
        client.address.is_v6 = port.address.is_v6 = 1;
#pragma clang loop unroll(full)
        for (int word = 0; word < 4; word++) {
            client.address.words[word] = WORD(ip + 8 + 4 * word);
            port.address.words[word] = WORD(ip + 24 + 4 * word);
        }
        port.protocol = ip[6];
        transport = ip + 40;
    } else {
        return XDP_PASS;
    }
    if (transport + 4 > end || (port.protocol != TCP && port.protocol != UDP))
        return XDP_PASS;
    port.number = SHORT(transport + 2);
    int is_syn = port.protocol == TCP && transport + 14 <= end && (transport[13] & (SYN | ACK)) == SYN;

    u32 cause = 0;
    const u32 *scope = scope_of(&port);
    const struct settings *config = lookup(&settings, &cause);
    if (!scope || !config || covering(&client, NEVER_BLOCK))
        return XDP_PASS;
    u64 *count;
    if (is_listed(&client.address, config)) {
        cause = BY_LIST;
    } else if ((count = covering(&client, BANNED)) || (is_syn && (count = covering(&client, *scope)))) {
        __sync_fetch_and_add(count, 1);
        cause = BY_RULE;
    } else if (is_syn && is_over_syn_limit(client.address, config)) {
        cause = BY_SYN_LIMIT;
    } else {
        return XDP_PASS;
    }
    if ((count = lookup(&drops, &cause)))
        *count += 1;
    return XDP_DROP;
}

// The peer of the shield's trie: lookups of random IPv4 addresses in the kernel's LPM trie, in a
// loop inside the kernel, so that no system call is counted. It returns how many were found.

typedef unsigned int u32;

#define SECTION(name) __attribute__((section(name), used))

struct map { u32 type, key_size, value_size, max_entries, flags; };
static void *(*const lookup)(void *map, const void *key) = (void *)1;
static u32 (*const random)(void) = (void *)7;

// An LPM trie, which cannot be allocated ahead.
struct map trie SECTION("maps") = { 11, 8, 1, 1 << 20, 1 };

char terms[] SECTION("license") = "Dual MIT/GPL";

SECTION("xdp") int lookups(void *context) {
    u32 key[2] = { 32, random() }, found = 0;
#pragma clang loop unroll(disable)
    for (int turn = 0; turn < 100; turn++) {
        key[1] = key[1] * 1664525 + 1013904223;
        if (lookup(&trie, key))
            found++;
    }
    return found;
}

// Masque is the HTTP/3 peer of farspan's tests and benchmarks. It shares no code with farspan, so the
// two cannot agree on a misreading of an RFC by accident.
//
// Results go to stdout. A failure exits 1 with its cause on stderr.
package main

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
)

var commands = map[string]func(*flag.FlagSet) error{
	"app":       runApp,
	"proxy":     runProxy,
	"origin":    runOrigin,
	"fetch":     runFetch,
	"echo":      runEcho,
	"connect":   runConnect,
	"race":      runRace,
	"get":       runGet,
	"malformed": runMalformed,
	"crowd":     runCrowd,
	"ip-client": runIPClient,
	"ip-proxy":  runIPProxy,
	"wireguard": runWireGuard,
}

func main() {
	// Tests read stderr, and a tunnel has no socket buffer for quic-go to enlarge.
	os.Setenv("QUIC_GO_DISABLE_RECEIVE_BUFFER_WARNING", "true")
	if err := run(); err != nil {
		// A refusal is printed bare, since tests match the whole line.
		if refused, ok := errors.AsType[refusal](err); ok {
			err = refused
		}
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run() error {
	if len(os.Args) < 2 || commands[os.Args[1]] == nil {
		return fmt.Errorf("usage: masque %s [flags]", strings.Join(slices.Sorted(maps.Keys(commands)), "|"))
	}
	return commands[os.Args[1]](flag.NewFlagSet(os.Args[1], flag.ContinueOnError))
}

// parse reads the subcommand's flags and insists on the required ones.
func parse(flags *flag.FlagSet, required ...string) error {
	if err := flags.Parse(os.Args[2:]); err != nil {
		return err
	}
	if flags.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q", flags.Arg(0))
	}
	for _, name := range required {
		if flags.Lookup(name).Value.String() == "" {
			return fmt.Errorf("%s needs -%s", flags.Name(), name)
		}
	}
	return nil
}

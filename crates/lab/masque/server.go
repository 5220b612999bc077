// What the two servers share, and the simpler of them: the origin.

package main

import (
	"crypto/tls"
	"flag"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/quic-go/quic-go"
	"github.com/quic-go/quic-go/http3"
)

func serve(flags *flag.FlagSet, config *quic.Config, handler http.HandlerFunc) error {
	address := flags.String("listen", "", "`host:port` to listen on")
	cert := flags.String("cert", "", "PEM `file` of the certificate chain")
	key := flags.String("key", "", "PEM `file` of the private key")
	if err := parse(flags, "listen", "cert", "key"); err != nil {
		return err
	}
	pair, err := tls.LoadX509KeyPair(*cert, *key)
	if err != nil {
		return err
	}
	config.MaxIncomingStreams = 4096
	config.MaxIdleTimeout = 2 * time.Minute // RFC 9298 §3.1
	identity := &tls.Config{Certificates: []tls.Certificate{pair}, NextProtos: []string{http3.NextProtoH3}}
	listener, err := quic.ListenAddrEarly(*address, identity, config)
	if err != nil {
		return err
	}
	fmt.Println("listening")
	server := http3.Server{Handler: handler, EnableDatagrams: true, MaxHeaderBytes: fieldSectionLimit}
	return server.ServeListener(listener)
}

func runOrigin(flags *flag.FlagSet) error {
	// The origin is the innermost layer, so its packets stay at the size that every tunnel carries.
	config := quicConfig(innerPacket)
	config.DisablePathMTUDiscovery = true
	return serve(flags, config, func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodPost {
			w.Header().Set("Allow", http.MethodPost)
			w.WriteHeader(http.StatusMethodNotAllowed)
			return
		}
		copyBody(w, r.Body)
	})
}

// copyBody resets the stream on failure, so that a cut-off body never looks complete.
func copyBody(w http.ResponseWriter, body io.Reader) {
	if _, err := io.Copy(w, body); err != nil {
		panic(http.ErrAbortHandler)
	}
}

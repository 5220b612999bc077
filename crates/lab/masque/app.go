// A web application to stand behind a site. It speaks HTTP/1.1 and 2, in the clear or with TLS.

package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net/http"
	"strconv"

	"golang.org/x/net/websocket"
)

// page holds a WebSocket, and reports each echo on it together with the protocol that it came by.
const page = `<script>
const socket = new WebSocket(location.origin.replace("http", "ws") + "/socket");
const [{ nextHopProtocol }] = performance.getEntriesByType("navigation");
socket.onopen = () => socket.send("0");
socket.onmessage = ({ data }) => {
  fetch("/report?" + nextHopProtocol + "=" + data);
  setTimeout(() => socket.send(+data + 1), 100);
};
</script>`

func runApp(flags *flag.FlagSet) error {
	listen := flags.String("listen", "", "the `host:port` to listen on")
	cert := flags.String("cert", "", "PEM `file` of the certificate, for TLS")
	key := flags.String("key", "", "PEM `file` of its key")
	if err := parse(flags, "listen"); err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("/socket", websocket.Handler(func(c *websocket.Conn) { io.Copy(c, c) }))
	mux.HandleFunc("/page", func(w http.ResponseWriter, _ *http.Request) { io.WriteString(w, page) })
	mux.HandleFunc("/report", func(_ http.ResponseWriter, r *http.Request) { fmt.Println(r.URL.RawQuery) })
	mux.HandleFunc("/zeros", func(w http.ResponseWriter, r *http.Request) {
		length, _ := strconv.ParseInt(r.URL.RawQuery, 10, 64)
		w.Header().Set("Content-Length", r.URL.RawQuery)
		io.CopyN(w, zeros{}, length)
	})
	mux.HandleFunc("/count", func(w http.ResponseWriter, r *http.Request) {
		length, _ := io.Copy(io.Discard, r.Body)
		fmt.Fprint(w, length)
	})
	mux.HandleFunc("/trailers", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Trailer", "Checksum")
		io.WriteString(w, "body")
		w.Header().Set("Checksum", "42")
	})
	route := func(w http.ResponseWriter, r *http.Request) {
		if _, pattern := mux.Handler(r); pattern == r.URL.Path {
			mux.ServeHTTP(w, r)
			return
		}
		body, _ := io.ReadAll(r.Body)
		w.Header().Set("Server", "app")
		json.NewEncoder(w).Encode(map[string]any{
			"app": *listen, "proto": r.Proto, "method": r.Method, "host": r.Host, "target": r.RequestURI,
			"headers": r.Header, "body": string(body), "from": r.RemoteAddr,
		})
	}
	server := &http.Server{Addr: *listen, Handler: http.HandlerFunc(route), Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	if *cert != "" {
		return server.ListenAndServeTLS(*cert, *key)
	}
	return server.ListenAndServe()
}

type zeros struct{}

func (zeros) Read(buffer []byte) (int, error) {
	clear(buffer)
	return len(buffer), nil
}

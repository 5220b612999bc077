// A plain request, sent to a proxy or a site over HTTP/3.

package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
)

func runGet(flags *flag.FlagSet) error {
	url := flags.String("url", "", "the http `URL` to ask for")
	method, body := http.MethodGet, io.Reader(nil)
	flags.Func("body", "`text` to post, with no content-length", func(text string) error {
		// The wrapper hides the length from NewRequest.
		method, body = http.MethodPost, io.NopCloser(strings.NewReader(text))
		return nil
	})
	c, err := parseClient(flags, "url")
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, *url, body)
	if err != nil {
		return err
	}
	request.Header = c.header()
	s, err := c.dial(true)
	if err != nil {
		return err
	}
	defer s.close()
	response, err := s.RoundTrip(request)
	if err != nil {
		return err
	}
	fmt.Println(response.StatusCode)
	if _, err := io.Copy(os.Stdout, response.Body); err != nil {
		return fmt.Errorf("reading the body: %w", err)
	}
	for name, values := range response.Trailer {
		fmt.Printf("\n%s: %s", name, values[0])
	}
	// An origin's own error status is an answer like any other.
	if r := refusalOf(response); r.status == http.StatusProxyAuthRequired || strings.Contains(r.proxyStatus, "error=") {
		return r
	}
	return nil
}

// HTTP/3 as bytes. Nothing here checks what it is given, since much of it is wrong on purpose.

package main

import (
	"bytes"

	"github.com/quic-go/qpack"
	"github.com/quic-go/quic-go/quicvarint"
)

const (
	// RFC 9114 §6.2 and RFC 9204 §4.2.
	streamControl = 0x00
	streamPush    = 0x01
	streamEncoder = 0x02

	// RFC 9114 §7.2 and RFC 9218 §7.2.
	frameData           = 0x00
	frameHeaders        = 0x01
	frameSettings       = 0x04
	frameMaxPushID      = 0x0d
	framePriorityUpdate = 0xf0700

	// RFC 9297 §2.1.1.
	settingDatagram = 0x33

	// RFC 9114 reserves 0x1f * N + 0x21 to be ignored as a stream type, a frame type or a setting.
	grease = 0x1f*1000 + 0x21

	// fieldSectionLimit is the most that a server under test may accept.
	fieldSectionLimit = 32 << 10
)

var goodSettings = settings(settingDatagram, 1)

func varints(values ...uint64) (b []byte) {
	for _, value := range values {
		b = quicvarint.Append(b, value)
	}
	return b
}

// frame also makes capsules, which have the same layout.
func frame(kind uint64, payload []byte) []byte {
	return append(varints(kind, uint64(len(payload))), payload...)
}

func settings(pairs ...uint64) []byte { return frame(frameSettings, varints(pairs...)) }

// section encodes names and values, which alternate.
func section(fields []string) []byte {
	var b bytes.Buffer
	encoder := qpack.NewEncoder(&b)
	for i := 0; i < len(fields); i += 2 {
		encoder.WriteField(qpack.HeaderField{Name: fields[i], Value: fields[i+1]})
	}
	return b.Bytes()
}

func headers(fields []string) []byte { return frame(frameHeaders, section(fields)) }

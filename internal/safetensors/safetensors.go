// Package safetensors reads and writes the header of a safetensors file: an 8-byte little-endian length, then
// JSON that places each tensor in the bytes that follow.
package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	pb "github.com/optstate/optstate/gen/optstate/v1"
	"github.com/optstate/optstate/internal/tensor"
)

const (
	maxHeader   = 100_000_000 // The format's own limit.
	metadataKey = "__metadata__"
)

var typeNames = map[pb.DType]string{
	tensor.Float32: "F32", tensor.Float64: "F64", tensor.Float16: "F16", tensor.BFloat16: "BF16",
	tensor.Int8: "I8", tensor.Int16: "I16", tensor.Int32: "I32", tensor.Int64: "I64",
	tensor.Uint8: "U8", tensor.Uint16: "U16", tensor.Uint32: "U32", tensor.Uint64: "U64", tensor.Bool: "BOOL",
	tensor.Float8E4M3FN: "F8_E4M3", tensor.Float8E4M3FNUZ: "F8_E4M3FNUZ", tensor.Float8E8M0FNU: "F8_E8M0",
	tensor.Float8E5M2: "F8_E5M2", tensor.Float8E5M2FNUZ: "F8_E5M2FNUZ", tensor.Complex64: "C64",
	tensor.Float4E2M1FN: "F4", tensor.Float6E2M3FN: "F6_E2M3", tensor.Float6E3M2FN: "F6_E3M2",
}

// Header lists a file's tensors in the order of their bytes, which have no gaps.
type Header struct {
	Metadata map[string]string
	Entries  []Entry
}

// Entry is one tensor.
type Entry struct {
	Name  string
	DType pb.DType
	Shape []uint64
	Bytes int64
}

type jsonEntry struct {
	DType   string   `json:"dtype"`
	Shape   []uint64 `json:"shape"`
	Offsets []int64  `json:"data_offsets"`
}

// FormatError says why bytes are not a safetensors header that can be used.
type FormatError string

func (e FormatError) Error() string { return string(e) }

func malformed(format string, args ...any) error { return FormatError(fmt.Sprintf(format, args...)) }

// Encode returns the bytes that precede the tensors', padded so that those begin aligned.
func (h *Header) Encode() ([]byte, error) {
	fields := map[string]any{metadataKey: h.Metadata}
	var offset int64
	for _, entry := range h.Entries {
		fields[entry.Name] = jsonEntry{
			typeNames[entry.DType], append([]uint64{}, entry.Shape...), []int64{offset, offset + entry.Bytes},
		}
		offset += entry.Bytes
	}
	text, err := json.Marshal(fields)
	if err != nil {
		return nil, err
	}
	text = append(text, strings.Repeat(" ", -len(text)&7)...)
	if len(text) > maxHeader {
		return nil, malformed("the header would take %d bytes, and the format allows %d", len(text), maxHeader)
	}
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...), nil
}

// ReadHeader reads up to the first tensor's bytes. It allocates only as much as the reader really gives.
func ReadHeader(r io.Reader) (*Header, error) {
	var prefix [9]byte
	if _, err := io.ReadFull(r, prefix[:]); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return nil, malformed("the file is empty or too short to be a safetensors file")
	} else if err != nil {
		return nil, err
	}
	length := binary.LittleEndian.Uint64(prefix[:])
	if length < 2 || length > maxHeader || !strings.ContainsRune("{ \t\r\n", rune(prefix[8])) {
		return nil, malformed("this is not a safetensors file%s", guessKind(prefix[:]))
	}
	text := bytes.NewBuffer([]byte{prefix[8]})
	if _, err := io.CopyN(text, r, int64(length-1)); errors.Is(err, io.EOF) {
		return nil, malformed("the file ends inside its header; was it copied whole?")
	} else if err != nil {
		return nil, err
	}
	return parse(text)
}

func guessKind(prefix []byte) string {
	for magic, kind := range map[string]string{
		"PK\x03\x04": "a zip archive, such as torch.save and numpy.savez write; save it with the safetensors library",
		"\x80":       "a pickle; save it with the safetensors library",
		"version h":  "a Git LFS pointer; fetch the real file with git lfs pull",
		"\x1f\x8b":   "a gzip file; unpack it first",
		"{": "JSON, such as the index of a sharded model; import that by its path, " +
			"or import the model's folder",
		"<":       "a web page; download the raw file",
		"GGUF":    "a GGUF file",
		"\x89HDF": "an HDF5 file",
	} {
		if bytes.HasPrefix(prefix, []byte(magic)) {
			return ": it looks like " + kind
		}
	}
	return ""
}

func parse(text io.Reader) (*Header, error) {
	decoder := json.NewDecoder(text)
	header, placed, seen := &Header{}, map[string]jsonEntry{}, map[string]bool{}
	// Token by token, since decoding into a map would let a repeated name hide a tensor.
	token, err := decoder.Token()
	if err == nil && token != json.Delim('{') {
		err = errors.New("it is not an object")
	}
	for err == nil && decoder.More() {
		token, err = decoder.Token()
		if err != nil {
			break
		}
		name, _ := token.(string)
		if seen[name] {
			return nil, malformed("the header has %.600q twice", name)
		}
		seen[name] = true
		if name == metadataKey {
			err = decoder.Decode(&header.Metadata)
		} else {
			var entry jsonEntry
			err = decoder.Decode(&entry)
			placed[name] = entry
		}
	}
	if err == nil {
		_, err = decoder.Token()
	}
	if err != nil {
		return nil, malformed("the header is not valid: %.300v", err)
	}
	header.Entries, err = arrange(placed)
	return header, err
}

func arrange(placed map[string]jsonEntry) ([]Entry, error) {
	types := map[string]pb.DType{}
	for dtype, name := range typeNames {
		types[name] = dtype
	}
	names := slices.SortedFunc(maps.Keys(placed), func(a, b string) int {
		return cmp.Or(slices.Compare(placed[a].Offsets, placed[b].Offsets), cmp.Compare(a, b))
	})
	entries := make([]Entry, len(names))
	var offset int64
	for i, name := range names {
		found := placed[name]
		dtype, known := types[found.DType]
		count, countable := tensor.Count(dtype, found.Shape)
		size := count * int64(tensor.Size(dtype))
		switch {
		case !known:
			return nil, malformed("tensor %.600q has the type %.20q, which is not supported", name, found.DType)
		case !countable || offset+size > 1<<60:
			return nil, malformed("tensor %.600q has an impossible size", name)
		case !slices.Equal(found.Offsets, []int64{offset, offset + size}):
			return nil, malformed("tensor %.600q should lie at bytes %d to %d, but its offsets say otherwise",
				name, offset, offset+size)
		}
		entries[i] = Entry{name, dtype, found.Shape, size}
		offset += size
	}
	return entries, nil
}
